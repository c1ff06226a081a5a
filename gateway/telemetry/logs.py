"""The gateway's own log, on standard error.

A thread does the writing, so that a paused terminal or a full pipe costs lines and not requests.
"""

import atexit
import json
import logging
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

from engines.text import printable

MAX_UNWRITTEN = 20_000  # lines
WRITE_SECONDS = 0.05

_PACKAGES = ("gateway", "engines", "uvicorn.error", "asyncio", "opentelemetry")


class _Writer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque()
        self._dropped = 0
        self._writing = threading.Lock()
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._lines) >= MAX_UNWRITTEN:
            self._dropped += 1
            return
        if self._dropped:
            notice = f"{self._dropped} log lines were dropped: standard error was not being read"
            self._lines.append(
                self.format(logging.makeLogRecord({"msg": notice, "levelname": "WARNING"}))
            )
            self._dropped = 0
        self._lines.append(self.format(record))
        if not self._thread:
            self._thread = threading.Thread(target=self._keep_writing, daemon=True)
            self._thread.start()
            atexit.register(self.flush)

    def flush(self) -> None:
        if self._writing.acquire(timeout=1):
            try:
                if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                    # Looked up each time, since the progress display swaps it while on screen.
                    with suppress(OSError, ValueError):
                        print("\n".join(lines), file=sys.stderr, flush=True)
            finally:
                self._writing.release()

    def _keep_writing(self) -> None:
        while True:
            time.sleep(WRITE_SECONDS)
            self.flush()


class _Text(logging.Formatter):
    """Text from an engine or a client can't start a line of its own, or steer the terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        clock, text = time.strftime("%H:%M:%S", time.localtime(record.created)), record.message
        return f"{clock} {record.levelname:7} {printable(text)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


_writer = _Writer()
flush = _writer.flush


def wants_fields() -> bool:
    return isinstance(_writer.formatter, _Json)


def configure(level: str = "info", form: str = "text") -> None:
    _writer.setFormatter(_Json() if form == "json" else _Text())
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        if package in ("gateway", "engines"):
            logger.setLevel(level.upper())
        if not logger.hasHandlers():  # or else the program around us has its own
            logger.addHandler(_writer)
