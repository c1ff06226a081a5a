"""Lets the processes of `uvicorn --workers` agree on their key, and on which one runs the engines.

They share a private folder, which is named after the socket that they all listen on. In it is one
file, and a process locks one of its bytes for each claim that it makes. The kernel frees such a
lock when the process ends, however it ends.
"""

import fcntl
import itertools
import os
import shutil
import struct
import tempfile
import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from engines.errors import SetupError
from engines.lifecycle.peers import Peers
from engines.lifecycle.worker import Worker
from engines.trust import make_private_folder
from gateway.http.uvicorn_worker import UvicornWorker

# A lock on one of these bytes means that a process is alive, runs the engines, or decides on idle
# sleep. Each process also locks the byte at the offset of its start time, so that the others can
# tell whether a newer process exists.
_PRESENCE, _ENGINES, _IDLE_SLEEP = range(3)


class Siblings(Peers):
    """One process's view of the other uvicorn workers. All kvgate apps in the process share it."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._lock_file = _enter(folder)
        # systemd-tmpfiles leaves a folder alone while it is locked.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        self._arrival = time.monotonic_ns()
        fcntl.lockf(self._lock_file, fcntl.LOCK_EX, 1, self._arrival)
        self._runs_engines = False
        self._application_numbers = itertools.count()

    @staticmethod
    def of(worker: UvicornWorker) -> "Siblings":
        name = str(os.fstat(worker.listener.fileno()).st_ino)
        if worker.has_own_backlog:
            name = f"pid{os.getppid()}-{zlib.crc32(ascii(worker.listener.getsockname()).encode())}"
        return _siblings_in(Path(tempfile.gettempdir(), f"kvgate-{os.getuid()}-{name}"))

    def next_key_file(self) -> Path:
        """Return a file for an app's generated key. Each process's Nth app gets the same file."""
        return self._folder / f"key-{next(self._application_numbers)}"

    def is_first_to_announce(self, key_file: Path) -> bool:
        with suppress(FileExistsError):
            (self._folder / f"{key_file.name}-announced").touch(exist_ok=False)
            return True
        return False

    def leave(self) -> None:
        """Remove the folder, if no other process is left."""
        fcntl.lockf(self._lock_file, fcntl.LOCK_UN, 1, _PRESENCE)
        if self._try_to_lock(_PRESENCE):
            shutil.rmtree(self._folder, ignore_errors=True)
            fcntl.lockf(self._lock_file, fcntl.LOCK_UN, 1, _PRESENCE)

    def may_serve(self, *, launches_engines: bool) -> bool:
        """Return whether this process may serve now. One that launches engines serves alone."""
        if not launches_engines:
            return not self._is_locked_by_another(_ENGINES, 1)
        # Only the newest process takes the engines, since a rolling restart will end the others.
        if not self._runs_engines and not self._is_locked_by_another(self._arrival, 0):
            self._runs_engines = self._try_to_lock(_ENGINES)
        return self._runs_engines

    def may_idle(self, worker: Worker) -> bool:
        return self._try_to_lock(_IDLE_SLEEP)

    def _try_to_lock(self, offset: int) -> bool:
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            return True
        return False

    def _is_locked_by_another(self, offset: int, length: int) -> bool:
        """Return whether another process locks any of these bytes. Length 0 means up to the end."""
        # `lockf` would need a seek, which ext4 refuses for an offset as large as a start time.
        asked = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, offset, length, 0)
        answer = fcntl.fcntl(self._lock_file, fcntl.F_GETLK, asked)
        return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)


_siblings_in = cache(Siblings)


def _enter(folder: Path) -> int:
    """Open the folder's lock file. It is never closed, as that would free all of its locks."""
    while True:
        try:
            # The folder's name can be guessed, so another user may have made the folder first.
            make_private_folder(folder)
            descriptor = os.open(folder / "locks", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            cause = f"Can't use the folder {folder}: {error.strerror}."
            raise SetupError(cause, "Set TMPDIR to a folder of your own.") from None
        fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, _PRESENCE)
        # The last process to exit may just have deleted the folder. If so, make it again.
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)
