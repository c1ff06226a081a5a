"""A process's output: kept in a bounded file, less its secrets, with the tail in memory."""

import logging
import os
import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 32 << 20  # then it becomes NAME.1, and the older NAME.1 goes
MAX_LINE_BYTES = 64 << 10
TAIL_LINES = 1000
TAIL_LINE_LENGTH = 2000

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|KEY_ID|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # replacing "1" everywhere would hide nothing and garble the rest
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LogCapture:
    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._path = path
        self._partial = b""
        self._unwritable = False
        self._secrets = [
            value
            for name, value in environment.items()
            if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET
        ]

    def feed(self, chunk: bytes) -> list[str]:
        """Take bytes as they come, then b"" at the end; return the lines that they complete."""
        *whole, self._partial = re.split(rb"[\r\n]", self._partial + chunk)
        if not chunk or len(self._partial) > MAX_LINE_BYTES:
            whole.append(self._partial)
            self._partial = b""
        lines = [self._clean(line) for line in whole if line]
        self.tail.extend(line[:TAIL_LINE_LENGTH] for line in lines)
        self._append("".join(f"{line}\n" for line in lines))
        return lines

    def _clean(self, line: bytes) -> str:
        text = _TERMINAL_CODES.sub("", line.decode(errors="replace"))
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text

    def _append(self, text: str) -> None:
        try:
            with open(self._path, "a", encoding="utf-8", opener=_private) as file:
                file.write(text)
                full = file.tell() > MAX_FILE_BYTES
            if full:
                self._path.replace(f"{self._path}.1")
        except OSError as error:
            # A full disk must not stop the engine, nor hide why it failed: the tail has that.
            if not self._unwritable:
                log.warning("Can't write %s: %s", self._path, error.strerror)
            self._unwritable = True


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
