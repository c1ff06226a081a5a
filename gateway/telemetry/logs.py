"""Writes the gateway's own log to standard error.

A thread does the writing. If a terminal is paused or a pipe is full, log lines are dropped, and
requests go on.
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

from engines.process.recent_lines import RecentLines
from engines.text import printable
from gateway.telemetry import streams

MAX_UNWRITTEN_LINES = 20_000
WRITE_SECONDS = 0.05

_PACKAGES = ("gateway", "engines", "uvicorn.error", "asyncio", "opentelemetry")

history = RecentLines()


class _Writer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque()
        self._dropped = 0
        self._writing = threading.Lock()
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._lines) >= MAX_UNWRITTEN_LINES:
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
                    history.extend(lines)
                    # The progress display replaces sys.stderr, so it is looked up each time.
                    with suppress(OSError, ValueError):
                        print("\n".join(lines), file=sys.stderr, flush=True)
            finally:
                self._writing.release()

    def _keep_writing(self) -> None:
        while True:
            time.sleep(WRITE_SECONDS)
            if not streams.is_stderr_behind():
                self.flush()


class _Text(logging.Formatter):
    """Escapes control characters, so that an engine or a client can't forge a log line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        clock = time.strftime("%H:%M:%S", time.localtime(record.created))
        return f"{clock} {record.levelname:7} {printable(record.message)}"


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


def flush() -> None:
    """Write the log so far, so that whatever is printed next comes after it."""
    _writer.flush()
    streams.drain()


def wants_fields() -> bool:
    """Return whether the log is JSON, in which a record's `fields` are written too."""
    return isinstance(_writer.formatter, _Json)


def configure(level: str = "info", form: str = "text") -> None:
    _writer.setFormatter(_Json() if form == "json" else _Text())
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        if package in ("gateway", "engines"):
            logger.setLevel(level.upper())
        # A program that embeds the gateway may have set up handlers of its own.
        if not logger.hasHandlers():
            logger.addHandler(_writer)
