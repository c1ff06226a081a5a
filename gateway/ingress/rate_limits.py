"""Enforces each API key's limits on concurrent requests, requests per minute and tokens per day.

Every gateway counts its own requests. With Redis, the gateways also count together.
"""

import asyncio
import math
import secrets
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from engines.supervisor import Supervisor
from engines.tasks import now, until_set
from gateway.config.keys import NamedKey
from gateway.config.live import LiveSettings
from gateway.errors import OverQuota
from gateway.ingress.shared_counts import WINDOW_SECONDS, Limits, SharedCounts, Verdict
from gateway.redis_client import RedisClient, redis_timeout
from gateway.usage.tally import DAY_SECONDS

# If Redis has not answered in this time, the request is admitted on this gateway's own count.
ASK_SECONDS = 0.25
# A key's waiting requests may take this share of `max_requests`.
WAITING_SHARE = 1 / 4
_ASK_AGAIN_SECONDS = 0.01
# Another gateway does not announce that it has freed a slot, so a waiting request asks this often.
_POLL_SECONDS = 0.1


class _TooManyAtOnce(OverQuota):
    def __init__(self, key: NamedKey, more: str = "") -> None:
        super().__init__(f"The key {key.name} may run {key.max_concurrent} at once{more}.", 1)


@dataclass
class _KeyCounts:
    running: int = 0
    waiting: int = 0
    start_times: deque[float] = field(default_factory=deque)
    # Waiting requests hold this in turn, so that they start in the order in which they came.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    slot_freed: asyncio.Event = field(default_factory=asyncio.Event)


class RateLimiter:
    def __init__(
        self,
        settings: LiveSettings,
        tokens_today: Callable[[str], int],
        redis: RedisClient | None,
        supervisor: Supervisor,
    ) -> None:
        self._settings = settings
        self._tokens_today = tokens_today
        self._shared = SharedCounts(redis, supervisor) if redis else None
        self._counts: defaultdict[str, _KeyCounts] = defaultdict(_KeyCounts)

    @asynccontextmanager
    async def slot(self, key: NamedKey) -> AsyncIterator[float]:
        """Count a request against its key for the length of the block, or raise OverQuota.

        Yield the seconds that the request has waited for one of the key's others to end.
        """
        counts, slot_id = self._counts[key.name], secrets.token_hex(8)
        waited_seconds = 0.0
        if key.queue:
            began = now()
            await self._wait_for_slot(key, counts, slot_id)
            waited_seconds = now() - began
        else:
            await self._take_slot(key, counts, slot_id)
        try:
            yield waited_seconds
        finally:
            self._free_slot(counts, slot_id)
            counts.slot_freed.set()

    async def run(self) -> None:
        assert self._shared
        await self._shared.run()

    async def _wait_for_slot(self, key: NamedKey, counts: _KeyCounts, slot_id: str) -> None:
        settings = self._settings.current
        if counts.waiting >= WAITING_SHARE * settings.max_requests:
            raise _TooManyAtOnce(key, f", and {counts.waiting} more are waiting")
        counts.waiting += 1
        try:
            async with asyncio.timeout(settings.queue_timeout), counts.turn:
                while True:
                    with suppress(_TooManyAtOnce):
                        return await self._take_slot(key, counts, slot_id)
                    await until_set(counts.slot_freed, _POLL_SECONDS)
        except TimeoutError:
            more = f", and its turn did not come in {settings.queue_timeout:g} s (queue_timeout)"
            raise _TooManyAtOnce(key, more) from None
        finally:
            counts.waiting -= 1

    async def _take_slot(self, key: NamedKey, counts: _KeyCounts, slot_id: str) -> None:
        self._check_locally(key, counts)
        began = now()
        counts.running += 1
        if key.requests_per_minute:
            counts.start_times.append(began)
        try:
            await self._check_in_redis(key, slot_id)
        except BaseException:
            with suppress(ValueError):
                counts.start_times.remove(began)
            self._free_slot(counts, slot_id)
            raise

    def _free_slot(self, counts: _KeyCounts, slot_id: str) -> None:
        counts.running -= 1
        if self._shared:
            self._shared.release(slot_id)

    def _check_locally(self, key: NamedKey, counts: _KeyCounts) -> None:
        if key.tokens_per_day and self._tokens_today(key.name) >= key.tokens_per_day:
            message = f"The key {key.name} has used its {key.tokens_per_day} tokens of this day."
            seconds = math.ceil(DAY_SECONDS - time.time() % DAY_SECONDS)
            raise OverQuota(f"{message} The next day begins at 00:00 UTC.", seconds)
        start_times = counts.start_times
        while start_times and start_times[0] <= now() - WINDOW_SECONDS:
            start_times.popleft()
        if key.max_concurrent and counts.running >= key.max_concurrent:
            raise _TooManyAtOnce(key)
        if key.requests_per_minute and len(start_times) >= key.requests_per_minute:
            raise _too_many_a_minute(key, start_times[0] + WINDOW_SECONDS - now())

    async def _check_in_redis(self, key: NamedKey, slot_id: str) -> None:
        """Count the request in Redis, or raise OverQuota if its key is over a limit there."""
        is_counted = key.max_concurrent or key.requests_per_minute
        if not (is_counted and self._shared and self._shared.is_usable):
            return
        limits = Limits(key.name, key.max_concurrent or 0, key.requests_per_minute or 0)
        verdict = Verdict()
        with suppress(TimeoutError):
            async with redis_timeout(ASK_SECONDS):
                verdict = await self._shared.admit(limits, slot_id)
                if verdict.too_many_running:
                    # Another gateway may not yet have released the request that this client has
                    # just finished, so ask again before refusing.
                    await asyncio.sleep(_ASK_AGAIN_SECONDS)
                    verdict = await self._shared.admit(limits, slot_id)
        if verdict.too_many_running:
            raise _TooManyAtOnce(key)
        if verdict.wait_seconds:
            raise _too_many_a_minute(key, verdict.wait_seconds)


def _too_many_a_minute(key: NamedKey, wait_seconds: float) -> OverQuota:
    message = f"The key {key.name} may send {key.requests_per_minute} requests a minute."
    return OverQuota(message, max(1, math.ceil(wait_seconds)))
