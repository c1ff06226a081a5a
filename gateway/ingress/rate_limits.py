"""Enforces each API key's limits on concurrent requests and on requests per minute.

Every gateway counts its own requests. With Redis, the gateways also count together.
"""

import asyncio
import math
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from engines.supervisor import Supervisor
from engines.tasks import now
from gateway.config.keys import NamedKey
from gateway.errors import OverQuota
from gateway.ingress.shared_counts import WINDOW_SECONDS, Limits, SharedCounts, Verdict
from gateway.redis_client import RedisClient, redis_timeout

# If Redis has not answered in this time, the request is admitted on this gateway's own count.
ASK_SECONDS = 0.25
_ASK_AGAIN_SECONDS = 0.01


class RateLimiter:
    def __init__(self, redis: RedisClient | None, supervisor: Supervisor) -> None:
        self._shared = SharedCounts(redis, supervisor) if redis else None
        self._running: Counter[str] = Counter()
        self._start_times: defaultdict[str, deque[float]] = defaultdict(deque)

    @asynccontextmanager
    async def slot(self, key: NamedKey) -> AsyncIterator[None]:
        """Count a request against its key for the length of the block, or raise OverQuota."""
        self._check_locally(key)
        slot_id = secrets.token_hex(8)
        began = now()
        self._running[key.name] += 1
        if key.requests_per_minute:
            self._start_times[key.name].append(began)
        try:
            if refusal := await self._ask_redis(key, slot_id):
                with suppress(ValueError):
                    self._start_times[key.name].remove(began)
                raise refusal
            yield
        finally:
            self._running[key.name] -= 1
            if self._shared:
                self._shared.release(slot_id)

    async def run(self) -> None:
        assert self._shared
        await self._shared.run()

    def _check_locally(self, key: NamedKey) -> None:
        start_times = self._start_times[key.name]
        while start_times and start_times[0] <= now() - WINDOW_SECONDS:
            start_times.popleft()
        if key.max_concurrent and self._running[key.name] >= key.max_concurrent:
            raise _too_many_at_once(key)
        if key.requests_per_minute and len(start_times) >= key.requests_per_minute:
            raise _too_many_a_minute(key, start_times[0] + WINDOW_SECONDS - now())

    async def _ask_redis(self, key: NamedKey, slot_id: str) -> OverQuota | None:
        """Count the request in Redis, or return an error if its key is over a limit there."""
        if not (self._shared and self._shared.is_usable):
            return None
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
            return _too_many_at_once(key)
        if verdict.wait_seconds:
            return _too_many_a_minute(key, verdict.wait_seconds)
        return None


def _too_many_at_once(key: NamedKey) -> OverQuota:
    return OverQuota(f"The key {key.name} may run {key.max_concurrent} at once.", 1)


def _too_many_a_minute(key: NamedKey, wait_seconds: float) -> OverQuota:
    message = f"The key {key.name} may send {key.requests_per_minute} requests a minute."
    return OverQuota(message, max(1, math.ceil(wait_seconds)))
