"""Counts each API key's requests in Redis, together with the other gateways.

    kvgate:v1:running:KEY   a sorted set of the key's requests in flight, scored by last renewal
    kvgate:v1:started:KEY   a sorted set of the key's requests of the last minute, scored by start

One round trip is under way at a time, and carries all that has come up since the last. So a burst
of any size takes one connection, and one call for each key.
"""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from engines.supervisor import Supervisor
from engines.tasks import cancel
from gateway.redis_client import PREFIX, RedisClient

WINDOW_SECONDS = 60
RENEW_SECONDS = 2
# A running request's entry in Redis expires unless it is renewed within this time, so a killed
# gateway's requests stop counting against their API keys.
SLOT_SECONDS = 5 * RENEW_SECONDS

# The arguments are the two limits, a slot's lifetime, and then the ids of the requests. The script
# admits as many as fit, in order. It returns their number, and why the rest were refused: -1 if too
# many are running, or else the milliseconds until the rate limit allows another.
_ADMIT = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local slots, rate, life = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - life)
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now - 60000)
for admitted = 0, #ARGV - 4 do
  if slots > 0 and redis.call('ZCARD', KEYS[1]) >= slots then return {admitted, -1} end
  if rate > 0 and redis.call('ZCARD', KEYS[2]) >= rate then
    return {admitted, redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')[2] + 60000 - now}
  end
  for index, limit in ipairs({slots, rate}) do
    if limit > 0 then
      redis.call('ZADD', KEYS[index], now, ARGV[admitted + 4])
      redis.call('PEXPIRE', KEYS[index], 60000)
    end
  end
end
return {#ARGV - 3, 0}
"""


class Limits(NamedTuple):
    """An API key's limits. Zero means no limit."""

    key_name: str
    max_concurrent: int
    requests_per_minute: int


class Verdict(NamedTuple):
    """Says which limit refuses a request. With the default values, the request is admitted."""

    too_many_running: bool = False
    wait_seconds: float = 0


# The requests that wait for a verdict, by their key's limits and then by their slot's id.
_Questions = defaultdict[Limits, dict[str, asyncio.Future[Verdict]]]


class SharedCounts:
    def __init__(self, client: RedisClient, supervisor: Supervisor) -> None:
        self._client = client
        self._supervisor = supervisor
        # Maps the id of each slot that this gateway may hold in Redis to its key's limits.
        self._slots: dict[str, Limits] = {}
        self._unsent_questions: _Questions = defaultdict(dict)
        # The ids of the slots to free, by the name of their API key.
        self._unsent_releases: defaultdict[str, list[str]] = defaultdict(list)
        self._sender: asyncio.Task[None] | None = None

    @property
    def is_usable(self) -> bool:
        return not self._client.problem

    def admit(self, limits: Limits, slot_id: str) -> asyncio.Future[Verdict]:
        """Count a request if its key's limits allow that. If Redis fails, it is admitted."""
        verdict = self._unsent_questions[limits][slot_id] = asyncio.Future()
        if limits.max_concurrent:
            self._slots[slot_id] = limits
        self._send_soon()
        return verdict

    def release(self, slot_id: str) -> None:
        """Stop counting a request as running, however far `admit` has got with it."""
        if limits := self._slots.pop(slot_id, None):
            self._unsent_releases[limits.key_name].append(slot_id)
            self._send_soon()

    async def run(self) -> None:
        """Keep renewing the Redis entries of running requests, so that they do not expire."""
        try:
            while True:
                await asyncio.sleep(RENEW_SECONDS)
                if self._slots and self.is_usable:
                    await self._renew()
        finally:
            if self._sender:
                await cancel([self._sender])

    def _send_soon(self) -> None:
        if not self._sender or self._sender.done():
            self._sender = self._supervisor.start_once("Redis rate limit call", self._send_all())

    async def _send_all(self) -> None:
        while self._unsent_questions or self._unsent_releases:
            questions, self._unsent_questions = self._unsent_questions, defaultdict(dict)
            releases, self._unsent_releases = self._unsent_releases, defaultdict(list)
            async with self._client.attempt():
                await self._exchange(questions, releases)
            for verdicts in questions.values():
                for verdict in verdicts.values():
                    _settle(verdict, Verdict())

    async def _exchange(self, questions: _Questions, releases: dict[str, list[str]]) -> None:
        pipeline = self._client.redis.pipeline(transaction=False)
        for key_name, slot_ids in releases.items():
            pipeline.zrem(_redis_key("running", key_name), *slot_ids)
        for limits, verdicts in questions.items():
            # A request that has already ended must not take a slot, as nothing would free it.
            for slot_id in list(verdicts):
                if limits.max_concurrent and slot_id not in self._slots:
                    del verdicts[slot_id]
            names = _redis_key("running", limits.key_name), _redis_key("started", limits.key_name)
            numbers = limits.max_concurrent, limits.requests_per_minute, SLOT_SECONDS * 1000
            pipeline.eval(_ADMIT, 2, *names, *numbers, *verdicts)
        answers = (await pipeline.execute())[len(releases) :]
        for verdicts, (admitted, reason) in zip(questions.values(), answers, strict=True):
            refusal = Verdict(too_many_running=reason < 0, wait_seconds=max(0, reason) / 1000)
            for verdict in list(verdicts.values())[admitted:]:
                _settle(verdict, refusal)

    async def _renew(self) -> None:
        async with self._client.attempt():
            seconds, _ = await self._client.redis.time()
            scores: defaultdict[str, dict[str, int]] = defaultdict(dict)
            for slot_id, limits in self._slots.items():
                scores[_redis_key("running", limits.key_name)][slot_id] = seconds * 1000
            pipeline = self._client.redis.pipeline(transaction=False)
            for name in scores:
                pipeline.zadd(name, scores[name], xx=True)
                pipeline.expire(name, WINDOW_SECONDS)
            await pipeline.execute()


def _settle(future: asyncio.Future[Verdict], verdict: Verdict) -> None:
    """Give a request its verdict, unless it has one or has stopped waiting."""
    if not future.done():
        future.set_result(verdict)


def _redis_key(kind: str, key_name: str) -> str:
    return f"{PREFIX}:{kind}:{key_name}"
