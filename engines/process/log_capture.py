"""Takes secrets out of a child process's output, keeps the last lines, and writes its log file."""

import asyncio
import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from engines.process.recent_lines import MAX_LINE_LENGTH, MAX_LINES, RecentLines
from engines.tasks import now
from engines.text import printable

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 64 << 10
# A file that grows past this is renamed to NAME.1, which replaces any earlier NAME.1.
MAX_FILE_BYTES = 32 << 20
# While the disk is not keeping up, this much text waits in memory, and further lines are dropped.
MAX_UNWRITTEN_BYTES = 1 << 20
FLUSH_SECONDS = 1.0
_THREAD_IDLE_SECONDS = 5.0

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|KEY_ID|SECRET|PASSWORD)$", re.IGNORECASE)
# Redacting a value as short as "1" would hide nothing, and would garble the rest of the log.
_MIN_SECRET_LENGTH = 8
_ANSI_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogCapture:
    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        # `tail` has the last lines of the current process. `history` also has earlier processes'.
        self.tail: deque[str] = deque(maxlen=MAX_LINES)
        self.history = RecentLines()
        self._file = _LogFile(path)
        self._partial_line = b""
        self._secrets = [
            value
            for name, value in environment.items()
            if _SECRET_NAME.search(name) and len(value) >= _MIN_SECRET_LENGTH
        ]

    def begin_process(self) -> None:
        if self.tail:
            self.history.extend([f"--- kvgate started a new process at {time.strftime('%X')} ---"])
        self.tail.clear()

    def feed(self, chunk: bytes) -> list[str]:
        """Take the next output bytes, or b"" at the end, and return the lines they complete."""
        *whole, self._partial_line = re.split(rb"[\r\n]", self._partial_line + chunk)
        if not chunk or len(self._partial_line) > MAX_LINE_BYTES:
            whole.append(self._partial_line)
            self._partial_line = b""
        lines = [self._clean(line) for line in whole if line]
        self.tail.extend(line[:MAX_LINE_LENGTH] for line in lines)
        self.history.extend(lines)
        self._file.append(lines)
        return lines

    async def flush(self) -> None:
        await self._file.flush()

    def _clean(self, line: bytes) -> str:
        text = _ANSI_SEQUENCE.sub("", line.decode(errors="replace"))
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return printable(text.expandtabs())


class _LogFile:
    """Appends to a file from a thread, so that a stalled disk stalls no request."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = threading.Condition()
        self._unwritten = bytearray()
        self._dropped_lines = 0
        self._has_thread = False
        self._has_warned = False

    def append(self, lines: list[str]) -> None:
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
            with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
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
