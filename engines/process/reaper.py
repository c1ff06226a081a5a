"""Runs one command, and sees to it that none of its descendants outlives it or the gateway.

The gateway starts this file as a script and holds the other end of its standard input. That pipe
closes however the gateway dies, SIGKILL included. The keeper exits only when every descendant is
gone, so its exit means that the GPU is free. It runs in the engine's environment, and therefore
imports the standard library alone.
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
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def as_a_shell_reports(status: int) -> int:
    return 128 - status if status < 0 else status


def keep(command: list[str]) -> int:
    """Return the command's exit status."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, even from a new session
    try:
        # If the keeper and the gateway are killed together, the engine still shuts down.
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=die_with_parent)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return CANNOT_RUN
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    threading.Thread(target=_kill_when_gateway_leaves, args=[child], daemon=True).start()
    status = child.wait()
    _kill_descendants()
    return as_a_shell_reports(status)


def _kill_when_gateway_leaves(child: "subprocess.Popen[bytes]") -> None:
    os.read(sys.stdin.fileno(), 1)
    child.kill()


def _kill_descendants() -> None:
    """Kill our children, and then those that we inherit from them, until there are none."""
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
    sys.exit(keep(sys.argv[1:]))
