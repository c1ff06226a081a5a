"""Splits a child process's output into lines, removes secrets, and keeps the last lines."""

import re
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from engines.process.log_file import LogFile
from engines.process.recent_lines import MAX_LINE_LENGTH, MAX_LINES, RecentLines
from engines.text import printable

MAX_LINE_BYTES = 64 << 10

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|KEY_ID|SECRET|PASSWORD)$", re.IGNORECASE)
# Redacting a value as short as "1" would hide nothing, and would garble the rest of the log.
_MIN_SECRET_LENGTH = 8
_ANSI_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogCapture:
    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        # The last lines of the current process, and those of this and the earlier ones together.
        self.tail: deque[str] = deque(maxlen=MAX_LINES)
        self.history = RecentLines()
        self._file = LogFile(path)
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
