"""Appends to a child process's log file from a thread, so that a stalled disk stalls no request."""

import asyncio
import logging
import os
import threading
from pathlib import Path

from engines.tasks import now

log = logging.getLogger(__name__)

# A file that grows past this is renamed to NAME.1, which replaces any earlier NAME.1.
MAX_FILE_BYTES = 32 << 20
# While the disk is not keeping up, this much text waits in memory, and further lines are dropped.
MAX_UNWRITTEN_BYTES = 1 << 20
FLUSH_SECONDS = 1.0
_THREAD_IDLE_SECONDS = 5.0


class LogFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = threading.Condition()
        self._unwritten = bytearray()
        self._dropped_lines = 0
        self._has_thread = False
        self._has_warned = False

    def append(self, lines: list[str]) -> None:
        """Hand lines to the writer thread, without waiting for the disk."""
        with self._changed:
            if self._dropped_lines or len(self._unwritten) > MAX_UNWRITTEN_BYTES:
                self._dropped_lines += len(lines)
                self._warn_once("the disk is not keeping up, so lines are being dropped")
            else:
                self._unwritten += "".join(f"{line}\n" for line in lines).encode()
                self._changed.notify()
            if not self._has_thread:
                self._start_thread()

    async def flush(self) -> None:
        """Wait until every line is on disk, but for no longer than FLUSH_SECONDS."""
        deadline = now() + FLUSH_SECONDS
        while self._unwritten and now() < deadline:
            await asyncio.sleep(0.005)

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._keep_writing, daemon=True).start()
        except RuntimeError as error:
            # The system has no thread to spare. Log lines stay in memory, and the next append tries
            # again to start the writer thread.
            self._warn_once(str(error))
        else:
            self._has_thread = True

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._unwritten, _THREAD_IDLE_SECONDS):
                    self._has_thread = False
                    return
                content = bytes(self._unwritten)
            self._write(content)
            with self._changed:
                del self._unwritten[: len(content)]
                if self._dropped_lines:
                    self._unwritten += b"[kvgate dropped %d lines here]\n" % self._dropped_lines
                    self._dropped_lines = 0

    def _write(self, content: bytes) -> None:
        try:
            with open(self._path, "ab", opener=_open_privately) as file:
                file.write(content)
                is_full = file.tell() > MAX_FILE_BYTES
            if is_full:
                self._path.replace(f"{self._path}.1")
        except OSError as error:
            # A full disk must not stop the engine. Its last lines are still kept in memory.
            self._warn_once(str(error.strerror))

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("Can't write %s: %s", self._path, cause)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
