"""Writes the gateway's own log to standard error.

If a terminal is paused or a pipe is full, log lines are dropped, and requests go on.
"""

import json
import logging
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from engines.process.recent_lines import RecentLines
from engines.text import printable
from gateway.telemetry import streams

_PACKAGES = ("gateway", "engines", "uvicorn.error", "asyncio", "opentelemetry")

history = RecentLines()


class _StderrLog(logging.Handler):
    _dropped_lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.write([self.format(record)])

    def write(self, lines: list[str]) -> None:
        history.extend(lines)
        text = "\n".join(lines) + "\n"
        if dropped := self._dropped_lines:
            notice = f"{dropped} log lines were dropped: standard error was not being read"
            record = logging.makeLogRecord({"msg": notice, "levelname": "WARNING"})
            text = f"{self.format(record)}\n{text}"
        is_written = streams.write_to_stderr(text)
        self._dropped_lines = 0 if is_written else dropped + len(lines)


class _TextFormat(logging.Formatter):
    """Escapes control characters, so that an engine or a client can't forge a log line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _line_start(record.levelname, record.created) + printable(record.message)


class _JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


_handler = _StderrLog()


def configure(level: str = "info", form: str = "text") -> None:
    _handler.setFormatter(_JsonFormat() if form == "json" else _TextFormat())
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        if package in ("gateway", "engines"):
            logger.setLevel(level.upper())
        # A program that embeds the gateway may have set up handlers of its own.
        if not logger.hasHandlers():
            logger.addHandler(_handler)


def flush() -> None:
    """Write the log so far, so that whatever is printed next comes after it."""
    streams.queue_for(2).flush()


def is_plain_text(logger: logging.Logger) -> bool:
    """Return whether only kvgate's text handler listens, so that `write_info` can be used."""
    listeners: list[object] = [*logger.filters]
    each: logging.Logger | None = logger
    while each:
        listeners += each.handlers
        each = each.parent if each.propagate else None
    return listeners == [_handler] and isinstance(_handler.formatter, _TextFormat)


def write_info(messages: Iterable[str]) -> None:
    """Write many text lines at once, which costs a fraction of a log record for each."""
    start = _line_start("INFO", time.time())
    _handler.write([start + printable(message) for message in messages])


def _line_start(level: str, unix_time: float) -> str:
    return f"{time.strftime('%H:%M:%S', time.localtime(unix_time))} {level:7} "
