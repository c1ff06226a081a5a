"""Keeps state in step with Redis or with the disk, without a call for each request."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from engines.supervisor import Supervisor
from engines.tasks import background, cancel, now, until_set

_TIMEOUT_STEPS = 25


class Syncer:
    """Calls `sync` at intervals, and sooner on demand, but never twice at the same time.

    One call serves everybody who has asked since the last one began. So a burst of requests of any
    size takes one Redis connection, or one thread.
    """

    def __init__(
        self,
        sync: Callable[[], Awaitable[None]],
        interval_seconds: float,
        wait_seconds: float,
        on_interval: Callable[[], None] = lambda: None,
    ) -> None:
        self._sync = sync
        self._interval_seconds = interval_seconds
        self._wait_seconds = wait_seconds
        self._on_interval = on_interval
        self._is_wanted = asyncio.Event()
        self._next_has_ended = asyncio.Event()
        self._began_at = math.inf
        self._has_timed_out = False

    @property
    def is_late(self) -> bool:
        return now() - self._began_at > self._wait_seconds

    def soon(self) -> asyncio.Event:
        """Ask for a call of `sync`, and return an event that is set when that call has ended."""
        self._is_wanted.set()
        return self._next_has_ended

    async def sync_briefly(self) -> None:
        """Ask for a call of `sync`, and wait at most `wait_seconds` for it to end.

        Once one caller has timed out, later callers return at once for as long as that call hangs.
        """
        has_ended = self.soon()
        if not self._has_timed_out:
            try:
                async with patient_timeout(self._wait_seconds):
                    await has_ended.wait()
            except TimeoutError:
                self._has_timed_out = not has_ended.is_set()

    @asynccontextmanager
    async def running(self, name: str, supervisor: Supervisor) -> AsyncIterator[None]:
        """Keep syncing while the block runs, and also sync just before it and just after it."""
        task = supervisor.start(name, self._run)
        try:
            await self.sync_briefly()
            try:
                yield
            finally:
                await self.sync_briefly()
        finally:
            await cancel([task])

    async def _run(self) -> None:
        async with background(self._ask_at_intervals()):
            while True:
                await until_set(self._is_wanted)
                has_ended, self._next_has_ended = self._next_has_ended, asyncio.Event()
                self._began_at = now()
                try:
                    await self._sync()
                finally:
                    self._began_at, self._has_timed_out = math.inf, False
                    has_ended.set()

    async def _ask_at_intervals(self) -> None:
        while True:
            await asyncio.sleep(self._interval_seconds)
            self._on_interval()
            self.soon()


@asynccontextmanager
async def patient_timeout(seconds: float) -> AsyncIterator[None]:
    """Raise TimeoutError after `seconds`, without counting this gateway's own delays.

    In a burst, one turn of the event loop can outlast a timeout while Redis's answer lies unread.
    So the time is counted in steps, and a slow turn counts as only one of them.
    """

    async def count_down() -> None:
        for _ in range(_TIMEOUT_STEPS):
            await asyncio.sleep(seconds / _TIMEOUT_STEPS)
        timeout.reschedule(now())

    async with asyncio.timeout(None) as timeout:
        countdown = asyncio.create_task(count_down())
        try:
            yield
        finally:
            countdown.cancel()
