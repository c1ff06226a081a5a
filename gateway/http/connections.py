"""Limits how many connections clients may keep open, and for how long."""

import asyncio
import resource
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from engines.tasks import now
from gateway.config.live import LiveSettings
from gateway.http.headers import Headers
from gateway.http.loop_time import LoopTime

# A new connection has this long to show a key before it can be closed to make room for another.
GRACE_SECONDS = 0.5


class Connection(Protocol):
    """What the limits need to know of a `ClientConnection`."""

    due_at: float

    @property
    def is_idle(self) -> bool: ...
    @property
    def has_undelivered_bytes(self) -> bool: ...
    def drop(self) -> None: ...
    def time_out(self) -> None: ...
    def close_when_idle(self) -> None: ...


class Connections:
    def __init__(self, settings: LiveSettings, has_valid_key: Callable[[Headers], bool]) -> None:
        self.settings = settings
        self.has_valid_key = has_valid_key
        self.open: set[Connection] = set()
        # These connections have shown no valid API key yet. Each maps to when it was opened.
        self.keyless: OrderedDict[Connection, float] = OrderedDict()
        # A connection's task outlasts its socket while a handler is still at work.
        self.tasks: set[asyncio.Task[None]] = set()
        # Every reply's Date header has this value, which the server refreshes regularly.
        self.date = b""
        self.reading_time = LoopTime()
        self._descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)

    def remove(self, connection: Connection) -> None:
        self.open.discard(connection)
        self.keyless.pop(connection, None)

    @property
    def room(self) -> int:
        """Return how many more connections may be accepted under `max_keyless_connections`."""
        limit = min(self.settings.current.max_keyless_connections, self._descriptors // 4)
        return limit - len(self.keyless)

    def make_room(self) -> bool:
        """Return whether a new connection fits. If need be, close the oldest keyless one for it."""
        if self.room > 0:
            return True
        oldest, opened_at = next(iter(self.keyless.items()))
        if now() - opened_at < GRACE_SECONDS:
            return False
        oldest.drop()
        return True

    def enforce_limits(self) -> None:
        """Close overdue and surplus connections. A sweep costs less CPU than a timer for each."""
        time = now()
        for connection in [each for each in self.open if each.due_at <= time]:
            connection.time_out()
        # Clients may use half of the file descriptors. The connections to workers need the rest.
        if (surplus := len(self.open) - self._descriptors // 2) > 0:
            idle = [each for each in self.open if each.is_idle]
            for connection in sorted(idle, key=lambda each: each.due_at)[:surplus]:
                connection.drop()

    async def until_delivered(self) -> None:
        """Wait until every client has received all that was written to it."""
        while any(connection.has_undelivered_bytes for connection in self.open):
            await asyncio.sleep(0.05)
