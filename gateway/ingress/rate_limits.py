"""A key's limits on concurrency and rate: this gateway's own count, and the replicas' together."""

import asyncio
import math
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from engines.tasks import cancel, now, spawn
from gateway.config.keys import NamedKey
from gateway.errors import OverQuota
from gateway.redis_client import PREFIX, RedisClient

MINUTE = 60
ASK_SECONDS = 0.05
RENEW_SECONDS = 2
SEAT_SECONDS = 5 * RENEW_SECONDS  # after which a killed gateway's seats are free again

# Returns 0 to admit, -1 for too many at once, or the milliseconds until the rate allows one more.
_ADMIT = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local seats, rate, life = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - life)
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now - 60000)
if seats > 0 and redis.call('ZCARD', KEYS[1]) >= seats then return -1 end
if rate > 0 and redis.call('ZCARD', KEYS[2]) >= rate then
  return redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')[2] + 60000 - now
end
for index, limit in ipairs({seats, rate}) do
  if limit > 0 then
    redis.call('ZADD', KEYS[index], now, ARGV[1])
    redis.call('PEXPIRE', KEYS[index], 60000)
  end
end
return 0
"""


class RateLimiter:
    def __init__(self, connection: RedisClient | None) -> None:
        self._connection = connection
        self._running: Counter[str] = Counter()
        self._starts: defaultdict[str, deque[float]] = defaultdict(deque)
        self._seats: dict[str, str] = {}  # ours in Redis, each with its key's name
        self._calls: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def seat(self, key: NamedKey) -> AsyncIterator[None]:
        self._check_alone(key)
        seat, began, starts = secrets.token_hex(8), now(), self._starts[key.name]
        self._running[key.name] += 1
        starts.extend([began] if key.requests_per_minute else [])
        verdict: list[int] = []
        asking = self._start(self._ask(key, seat, verdict)) if self._is_shared else None
        try:
            if asking:
                await asyncio.wait([asking], timeout=ASK_SECONDS)
            if any(verdict):
                if began in starts:
                    starts.remove(began)
                raise _over(key, verdict[0] / 1000 if verdict[0] > 0 else None)
            yield
        finally:
            self._running[key.name] -= 1
            if asking and key.max_concurrent:
                self._start(self._leave(key, seat, asking))

    async def run(self) -> None:
        """Keep the seats of long requests alive."""
        assert self._connection
        try:
            while True:
                await asyncio.sleep(RENEW_SECONDS)
                if self._seats and self._is_shared:
                    async with self._connection.attempt():
                        await self._renew(self._connection)
        finally:
            await cancel(self._calls)

    @property
    def _is_shared(self) -> bool:
        return bool(self._connection and not self._connection.problem)

    def _check_alone(self, key: NamedKey) -> None:
        starts = self._starts[key.name]
        while starts and starts[0] <= now() - MINUTE:
            starts.popleft()
        if key.max_concurrent and self._running[key.name] >= key.max_concurrent:
            raise _over(key, None)
        if key.requests_per_minute and len(starts) >= key.requests_per_minute:
            raise _over(key, starts[0] + MINUTE - now())

    def _start(self, call: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._calls.add(task := spawn(call))
        task.add_done_callback(self._calls.discard)
        return task

    async def _ask(self, key: NamedKey, seat: str, verdict: list[int]) -> None:
        assert self._connection
        if key.max_concurrent:
            self._seats[seat] = key.name
        names = _name("running", key.name), _name("started", key.name)
        limits = key.max_concurrent or 0, key.requests_per_minute or 0, SEAT_SECONDS * 1000
        async with self._connection.attempt():
            admit = partial(self._connection.redis.eval, _ADMIT, 2, *names, seat, *limits)
            if (answer := await admit()) < 0:  # the seat of a reply just sent may be on its way out
                await asyncio.sleep(ASK_SECONDS / 5)
                answer = await admit()
            verdict.append(answer)

    async def _leave(self, key: NamedKey, seat: str, asking: "asyncio.Task[None]") -> None:
        assert self._connection
        await asyncio.wait([asking])
        self._seats.pop(seat, None)
        async with self._connection.attempt():
            await self._connection.redis.zrem(_name("running", key.name), seat)

    async def _renew(self, connection: RedisClient) -> None:
        seconds, _ = await connection.redis.time()
        pipeline = connection.redis.pipeline(transaction=False)
        for seat, name in self._seats.items():
            pipeline.zadd(_name("running", name), {seat: seconds * 1000}, xx=True)
            pipeline.expire(_name("running", name), MINUTE)
        await pipeline.execute()


def _name(kind: str, key: str) -> str:
    return f"{PREFIX}:{kind}:{key}"


def _over(key: NamedKey, wait: float | None) -> OverQuota:
    if wait is None:
        return OverQuota(f"The key {key.name} may run {key.max_concurrent} at once.", 1)
    message = f"The key {key.name} may send {key.requests_per_minute} requests a minute."
    return OverQuota(message, max(1, math.ceil(wait)))
