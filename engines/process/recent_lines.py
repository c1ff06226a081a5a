"""Keeps a log's last lines, numbered so that a reader can follow it."""

import threading
from collections import deque
from collections.abc import Sequence

MAX_LINES = 1000
MAX_LINE_LENGTH = 2000


class RecentLines:
    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=MAX_LINES)
        self._count = 0
        # The lock is reentrant, as the garbage collector can run a __del__ that logs inside
        # `extend`.
        self._lock = threading.RLock()

    def extend(self, lines: Sequence[str]) -> None:
        with self._lock:
            self._lines.extend(line[:MAX_LINE_LENGTH] for line in lines[-MAX_LINES:])
            self._count += len(lines)

    def read(self, limit: int, after: int = 0) -> tuple[list[str], int]:
        """Return the last lines that follow line number `after`, and the last one's number."""
        with self._lock:
            lines, count = list(self._lines), self._count
        # An `after` beyond the last line comes from an earlier worker's log, so it is treated as 0.
        wanted = min(limit, count - after if after <= count else count)
        return lines[max(0, len(lines) - wanted) :], count
