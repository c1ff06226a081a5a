"""Lists all that a gateway's engines and cache servers listen on, and what others can open of it.

python -m loadtests.gpu.sockets MODEL --cache-dir /tmp/kv --workers 1

As root, this also tries each socket and shared file as the user `nobody`.
"""

import os
import socket
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from loadtests.gpu.harness import Gateway, require, serving, token_ids

NOBODY = 65534
# The NVIDIA driver opens this in every process that uses CUDA, and has no setting for it.
DRIVER_SOCKET = "@cuda-uvmfd-"
_ACCEPTS_CONNECTIONS = 0x10000  # a flag in /proc/net/unix


class Door(NamedTuple):
    """A way into a process. Its address is a path, "@" and an abstract name, or HOST:PORT."""

    kind: str
    address: str
    process: str


def doors_of(gateway_pid: int) -> list[Door]:
    """List the listeners of a gateway's descendants, and the temporary files that they use."""
    unix_sockets = dict(_unix_listeners())
    doors = set()
    for process in psutil.Process(gateway_pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            name = f"{process.name()} ({process.pid})"
            for one in process.net_connections("inet"):
                if not one.raddr:
                    kind = "tcp" if one.type == socket.SOCK_STREAM else "udp"
                    doors.add(Door(kind, f"{one.laddr.ip}:{one.laddr.port}", name))
            for target in {*_descriptor_targets(process.pid), *_shared_mappings(process.pid)}:
                if target in unix_sockets:
                    doors.add(Door("unix", unix_sockets[target], name))
                elif target.startswith("/dev/shm/") and Path(target).exists():
                    doors.add(Door("shm", target, name))
    return sorted(doors)


def _unix_listeners() -> Iterator[tuple[str, str]]:
    """Yield each Unix socket that strangers could send to, as its descriptor's target and name."""
    for line in Path("/proc/net/unix").read_text(errors="replace").splitlines()[1:]:
        _, _, _, flags, kind, _, inode, *name = line.split(maxsplit=7)
        if name and (int(flags, 16) & _ACCEPTS_CONNECTIONS or int(kind, 16) == socket.SOCK_DGRAM):
            yield f"socket:[{inode}]", name[0]


def _descriptor_targets(pid: int) -> Iterator[str]:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            yield str(link.readlink())


def _shared_mappings(pid: int) -> Iterator[str]:
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        _, permissions, *_, path = line.split(maxsplit=5)
        if permissions.endswith("s"):
            yield path


def open_to_others(doors: list[Door]) -> list[Door]:
    """Return the doors that another user can open. Ports and abstract sockets have no owner."""
    paths = [door.address for door in doors if door.address.startswith("/")]
    if os.getuid() == 0:
        reachable = {path for path in paths if _nobody_can_open(path)}
    else:
        reachable = {path for path in paths if _has_open_modes(Path(path))}
    return [door for door in doors if door.address in reachable or door.address not in paths]


def _nobody_can_open(path: str) -> bool:
    command = ["test", "-r", path, "-o", "-w", path]
    tried = subprocess.run(command, user=NOBODY, group=NOBODY, extra_groups=[], check=False)
    return tried.returncode == 0


def _has_open_modes(path: Path) -> bool:
    others = stat.S_IRWXG | stat.S_IRWXO
    return all(step.stat().st_mode & others for step in (path, *path.parents))


def check_doors(gateway: Gateway) -> None:
    assert gateway.pid
    doors = doors_of(gateway.pid)
    exposed = open_to_others(doors)
    for door in doors:
        print("OPEN   " if door in exposed else "private", *door)
    require(any(door.kind == "unix" for door in doors), "the engine's sockets are listed")
    unexpected = [door for door in exposed if not door.address.startswith(DRIVER_SOCKET)]
    require(not unexpected, "only the driver's own socket is open to other users")


def main() -> None:
    with serving(*sys.argv[1:]) as gateway:
        gateway.complete(token_ids(600))
        check_doors(gateway)


if __name__ == "__main__":
    main()
