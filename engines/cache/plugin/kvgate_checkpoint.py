"""Has the NVIDIA driver move some processes' CUDA state into their own RAM, and later back.

This script takes the ids of an engine's processes, and checkpoints those that use CUDA. It restores
them when it reads a line. Without ids, it only checks the driver. It prints each outcome as JSON.

It is a process of its own, because the driver's calls can hang. It stays alive until the restore,
since starting CUDA again would slow the engine's wake. It needs only the standard library.
"""

import ctypes
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any


class Refused(Exception):
    """The driver can't checkpoint the processes, and has left them unchanged."""


class DriverError(Exception):
    """A call has failed, and the processes may be unusable."""


class Driver:
    def __init__(self) -> None:
        try:
            self._cuda: Any = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise Refused("there is no NVIDIA driver") from None
        if not hasattr(self._cuda, "cuCheckpointProcessLock"):
            raise Refused("the NVIDIA driver is older than 570")
        if status := self._cuda.cuInit(0):
            raise Refused(f"the NVIDIA driver does not start ({self._name_of(status)})")

    def checkpoint(self, pids: Sequence[int]) -> list[int]:
        """Checkpoint those of the processes that use CUDA, and return their ids."""
        state = ctypes.byref(ctypes.c_int())
        users = [pid for pid in pids if not self._cuda.cuCheckpointProcessGetState(pid, state)]
        if not users:
            raise Refused("the NVIDIA driver finds no process of the engine that it may checkpoint")
        for count, pid in enumerate(users):
            if status := self._cuda.cuCheckpointProcessLock(pid, None):
                self._call("Unlock", users[:count])
                raise Refused(f"the NVIDIA driver refuses ({self._name_of(status)})")
        self._call("Checkpoint", users)
        return users

    def restore(self, pids: Sequence[int]) -> None:
        self._call("Restore", pids)
        self._call("Unlock", pids)

    def _call(self, step: str, pids: Iterable[int]) -> None:
        function = f"cuCheckpointProcess{step}"
        for pid in pids:
            if status := getattr(self._cuda, function)(pid, None):
                raise DriverError(f"{function} failed with {self._name_of(status)}")

    def _name_of(self, status: int) -> str:
        name = ctypes.c_char_p()
        self._cuda.cuGetErrorName(status, ctypes.byref(name))
        return name.value.decode() if name.value else f"error {status}"


def main(pids: Sequence[int]) -> None:
    try:
        driver = Driver()
        if pids:
            checkpointed = driver.checkpoint(pids)
            _say()
            if not sys.stdin.readline():
                return
            driver.restore(checkpointed)
        _say()
    except Refused as refusal:
        _say(refused=str(refusal))
    except DriverError as error:
        _say(failed=str(error))


def _say(**outcome: str) -> None:
    print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]])
