"""Counts the requests in flight, and refuses new ones while the gateway can't take them."""

import asyncio
from contextlib import suppress

from engines.tasks import now
from gateway.config.live import LiveSettings
from gateway.errors import Busy
from gateway.priority import BACKGROUND_SHARE


class Admission:
    def __init__(self, settings: LiveSettings) -> None:
        self.in_flight = 0
        # Requests are refused until the KV tiers are checked, since a bad one gives wrong answers.
        self.has_opened = False
        self.is_draining = False
        self._background_requests = 0
        self._settings = settings
        self._last_request_at = now()
        self._has_emptied = asyncio.Event()

    def open(self) -> None:
        self.has_opened = True
        self._last_request_at = now()

    def begin_drain(self) -> None:
        self.is_draining = True

    def enter(self, is_background: bool = False) -> None:
        """Count a request until `leave` is called, or raise Busy."""
        limit = self._settings.current.max_requests
        if self.is_draining:
            raise Busy("The gateway is shutting down.")
        if not self.has_opened:
            raise Busy("The gateway is starting, and has yet to check its KV tiers.")
        if is_background and self.in_flight >= BACKGROUND_SHARE * limit:
            raise Busy(f"Background work must wait: {self.in_flight} are in flight (max_requests).")
        # Background requests are subtracted, so that they never cause another to be refused.
        if self.in_flight - self._background_requests >= limit:
            raise Busy(f"{self.in_flight} requests are in flight already (max_requests).")
        self.in_flight += 1
        self._background_requests += is_background

    def leave(self, is_background: bool = False) -> None:
        self.in_flight -= 1
        self._background_requests -= is_background
        if not self.in_flight:
            self._last_request_at = now()
            self._has_emptied.set()

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, *_: object) -> None:
        self.leave()

    async def until_idle_for(self, seconds: float) -> None:
        """Wait until no request has been in flight for this long."""
        while (idle_seconds := 0 if self.in_flight else now() - self._last_request_at) < seconds:
            await asyncio.sleep(seconds - idle_seconds)

    async def until_empty(self, seconds: float) -> None:
        """Wait until no request is in flight, but for no longer than `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.in_flight:
                    self._has_emptied.clear()
                    await self._has_emptied.wait()
