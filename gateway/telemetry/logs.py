"""The gateway's own log, on standard error."""

import logging
import re
import sys

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PACKAGES = ("gateway", "engines")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, since the progress display swaps it while it is on screen.
            print(self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


class _OneLine(logging.Formatter):
    """Text from an engine or a client can't start a line of its own, or steer the terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], super().formatMessage(record))


def configure(level: str = "info") -> None:
    handler = _Terminal()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(level.upper())
        logger.handlers = [] if logging.getLogger().handlers else [handler]
