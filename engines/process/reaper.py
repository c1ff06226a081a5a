"""Runs one command, and makes sure that none of its descendants outlives it or the gateway.

The gateway starts this file as a script, with a socket as its standard input. The reaper writes
the command's process id to that socket, and kills everything when the socket closes, which happens
however the gateway dies. The reaper exits only when every descendant is gone, so its exit means
that the GPU is free. It runs in the engine's environment, so it imports only the standard library.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CANNOT_RUN = 127
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    """Have the kernel send this process SIGTERM when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def shell_exit_status(status: int) -> int:
    """Turn Python's negative status for a killed process into 128 plus the signal's number."""
    return 128 - status if status < 0 else status


def supervise(command: list[str]) -> int:
    """Run the command, clean up after it, and return its exit status."""
    # Make this process the parent of the command's orphans, even those that start a new session.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        # If the reaper itself is killed, the kernel sends the command SIGTERM.
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=die_with_parent)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return CANNOT_RUN
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    threading.Thread(target=_kill_when_gateway_leaves, args=[child], daemon=True).start()
    status = child.wait()
    _kill_descendants()
    return shell_exit_status(status)


def _kill_when_gateway_leaves(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError):
        os.write(sys.stdin.fileno(), b"%d" % child.pid)
        os.read(sys.stdin.fileno(), 1)
    child.kill()


def _kill_descendants() -> None:
    """Kill this process's children, and then the orphans that they leave, until none is left."""
    with suppress(ChildProcessError):
        while True:
            for pid in _children():
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.01)


def _children() -> Iterator[int]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            _state, parent, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(folder.name)


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
