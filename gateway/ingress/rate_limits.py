"""Enforces each API key's limits on concurrent requests and on requests per minute.

Every gateway counts its own requests. With Redis, the gateways also count together:

    kvgate:v1:running:KEY   a sorted set of the key's requests in flight, scored by last renewal
    kvgate:v1:started:KEY   a sorted set of the key's requests of the last minute, scored by start
"""

import asyncio
import math
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from engines.supervisor import Supervisor
from engines.tasks import cancel, now
from gateway.config.keys import NamedKey
from gateway.errors import OverQuota
from gateway.redis_client import PREFIX, RedisClient

WINDOW_SECONDS = 60
# If Redis has not answered in this time, the request is admitted on this gateway's own count.
ASK_SECONDS = 0.05
RENEW_SECONDS = 2
# A running request's entry in Redis expires unless it is renewed within this time, so a killed
# gateway's requests stop counting against their API keys.
SLOT_SECONDS = 5 * RENEW_SECONDS

# This script returns 0 to admit a request, -1 if too many are running, or else the milliseconds
# until the rate limit allows another.
_ADMIT = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local slots, rate, life = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - life)
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now - 60000)
if slots > 0 and redis.call('ZCARD', KEYS[1]) >= slots then return -1 end
if rate > 0 and redis.call('ZCARD', KEYS[2]) >= rate then
  return redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')[2] + 60000 - now
end
for index, limit in ipairs({slots, rate}) do
  if limit > 0 then
    redis.call('ZADD', KEYS[index], now, ARGV[1])
    redis.call('PEXPIRE', KEYS[index], 60000)
  end
end
return 0
"""


class RateLimiter:
    def __init__(self, redis: RedisClient | None, supervisor: Supervisor) -> None:
        self._redis = redis
        self._supervisor = supervisor
        self._running: Counter[str] = Counter()
        self._start_times: defaultdict[str, deque[float]] = defaultdict(deque)
        # Maps the id of each slot that this gateway holds in Redis to the name of its API key.
        self._slots: dict[str, str] = {}
        self._calls: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def slot(self, key: NamedKey) -> AsyncIterator[None]:
        """Count a request against its key for the length of the block, or raise OverQuota."""
        self._check_locally(key)
        slot_id = secrets.token_hex(8)
        began = now()
        self._running[key.name] += 1
        if key.requests_per_minute:
            self._start_times[key.name].append(began)
        refusals: list[OverQuota] = []
        asking = None
        try:
            if self._redis and not self._redis.problem:
                asking = self._start(self._ask_redis(self._redis, key, slot_id, refusals))
                await asyncio.wait([asking], timeout=ASK_SECONDS)
            if refusals:
                with suppress(ValueError):
                    self._start_times[key.name].remove(began)
                raise refusals[0]
            yield
        finally:
            self._running[key.name] -= 1
            if self._redis and asking and key.max_concurrent:
                self._start(self._release(self._redis, key, slot_id, asking))

    async def run(self) -> None:
        """Keep renewing the Redis entries of running requests, so that they do not expire."""
        assert self._redis
        try:
            while True:
                await asyncio.sleep(RENEW_SECONDS)
                if self._slots and not self._redis.problem:
                    await self._renew(self._redis)
        finally:
            await cancel(self._calls)

    def _check_locally(self, key: NamedKey) -> None:
        start_times = self._start_times[key.name]
        while start_times and start_times[0] <= now() - WINDOW_SECONDS:
            start_times.popleft()
        if key.max_concurrent and self._running[key.name] >= key.max_concurrent:
            raise _too_many_at_once(key)
        if key.requests_per_minute and len(start_times) >= key.requests_per_minute:
            raise _too_many_a_minute(key, start_times[0] + WINDOW_SECONDS - now())

    def _start(self, call: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._supervisor.start_once("Redis rate limit call", call)
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return task

    async def _ask_redis(
        self, client: RedisClient, key: NamedKey, slot_id: str, refusals: list[OverQuota]
    ) -> None:
        """Count the request in Redis, or add an error to `refusals` if its key is over a limit."""
        if key.max_concurrent:
            self._slots[slot_id] = key.name
        names = _redis_key("running", key.name), _redis_key("started", key.name)
        limits = key.max_concurrent or 0, key.requests_per_minute or 0, SLOT_SECONDS * 1000
        async with client.attempt():
            answer = await client.redis.eval(_ADMIT, 2, *names, slot_id, *limits)
            if answer < 0:
                # The request that this client has just finished may not be released in Redis yet,
                # so ask again before refusing.
                await asyncio.sleep(ASK_SECONDS / 5)
                answer = await client.redis.eval(_ADMIT, 2, *names, slot_id, *limits)
            if answer < 0:
                refusals.append(_too_many_at_once(key))
            elif answer > 0:
                refusals.append(_too_many_a_minute(key, answer / 1000))

    async def _release(
        self, client: RedisClient, key: NamedKey, slot_id: str, asking: "asyncio.Task[None]"
    ) -> None:
        await asyncio.wait([asking])
        self._slots.pop(slot_id, None)
        async with client.attempt():
            await client.redis.zrem(_redis_key("running", key.name), slot_id)

    async def _renew(self, client: RedisClient) -> None:
        async with client.attempt():
            seconds, _ = await client.redis.time()
            pipeline = client.redis.pipeline(transaction=False)
            for slot_id, key_name in self._slots.items():
                pipeline.zadd(_redis_key("running", key_name), {slot_id: seconds * 1000}, xx=True)
                pipeline.expire(_redis_key("running", key_name), WINDOW_SECONDS)
            await pipeline.execute()


def _redis_key(kind: str, key_name: str) -> str:
    return f"{PREFIX}:{kind}:{key_name}"


def _too_many_at_once(key: NamedKey) -> OverQuota:
    return OverQuota(f"The key {key.name} may run {key.max_concurrent} at once.", 1)


def _too_many_a_minute(key: NamedKey, wait_seconds: float) -> OverQuota:
    message = f"The key {key.name} may send {key.requests_per_minute} requests a minute."
    return OverQuota(message, max(1, math.ceil(wait_seconds)))
