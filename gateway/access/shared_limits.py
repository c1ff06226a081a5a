"""Counts each key's requests in Redis, together with the other gateways.

kvgate:v1:running:KEY   a sorted set of the key's requests in flight, scored by last renewal
kvgate:v1:started:KEY   a sorted set of the key's requests of the last minute, scored by start
kvgate:v1:background-running:KEY, kvgate:v1:background-started:KEY   those of background work

KEY is a key's name, or the account of a person behind it.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import msgspec

from gateway.redis_client import PREFIX, RedisClient, RedisCommand
from gateway.syncer import Syncer, patient_timeout

# If Redis has not answered in this time, the request is admitted on this gateway's own count.
ASK_SECONDS = 0.25
RENEW_SECONDS = 2
# A running request's entry expires unless it is renewed within this time, so that a killed
# gateway's requests stop counting.
SLOT_SECONDS = 5 * RENEW_SECONDS
_ASK_AGAIN_SECONDS = 0.01

# The script frees and renews slots, and then admits as many new ones as fit, in order. It returns
# three numbers: how many it admitted; -1 if the rest exceed `max_concurrent`, or else the
# milliseconds until the rate limit allows another; and how many background requests count towards
# the limit that was hit.
_SCRIPT = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local slots, rate, is_background, life, changes = unpack(cjson.decode(ARGV[1]))
for _, running in ipairs({KEYS[1], KEYS[3]}) do
  for _, id in ipairs(changes.release) do redis.call('ZREM', running, id) end
  for _, id in ipairs(changes.renew) do redis.call('ZADD', running, 'XX', now, id) end
  redis.call('PEXPIRE', running, 60000)
end
for index, age in ipairs({life, 60000, life, 60000}) do
  redis.call('ZREMRANGEBYSCORE', KEYS[index], '-inf', now - age)
end
for number, id in ipairs(changes.admit) do
  if slots > 0 and redis.call('ZCARD', KEYS[1]) >= slots then
    return {number - 1, -1, redis.call('ZCARD', KEYS[3])}
  end
  if rate > 0 and redis.call('ZCARD', KEYS[2]) >= rate then
    local oldest = redis.call('ZRANGE', KEYS[2], -rate, -rate, 'WITHSCORES')[2]
    return {number - 1, oldest + 60000 - now, redis.call('ZCARD', KEYS[4])}
  end
  for index, limit in ipairs(is_background and {slots, rate, slots, rate} or {slots, rate}) do
    if limit > 0 then
      redis.call('ZADD', KEYS[index], now, id)
      redis.call('PEXPIRE', KEYS[index], 60000)
    end
  end
end
return {#changes.admit, 0, 0}
"""
_KINDS = ("running", "started", "background-running", "background-started")


class RateLimits(NamedTuple):
    """The limits that apply to one request of a key. Zero means that there is no limit."""

    account: str
    max_concurrent: int
    requests_per_minute: int
    is_background: bool


class Excess(NamedTuple):
    """Says which of its key's two limits a request would exceed."""

    too_many_running: bool
    wait_seconds: float = 0
    # This is true if some of the requests that fill the limit are background work.
    includes_background: bool = False


class _SlotChanges(msgspec.Struct):
    """The ids of the slots that the next sync must free, renew and admit."""

    release: list[str] = []
    renew: set[str] = set()
    admit: list[str] = []


class SharedLimits:
    def __init__(self, redis: RedisClient) -> None:
        self.syncer = Syncer(self._sync, RENEW_SECONDS, ASK_SECONDS, self._renew_all)
        self._redis = redis
        # These are this gateway's running requests, whose slots it must renew in Redis and free.
        self._held: dict[str, RateLimits] = {}
        self._changes: defaultdict[RateLimits, _SlotChanges] = defaultdict(_SlotChanges)
        # The next sync records here each slot that Redis refuses, with the limit that it exceeds.
        self._refused: dict[str, Excess] = {}

    async def admit(self, limits: RateLimits, slot_id: str) -> Excess | None:
        """Count a request, or say which limit it exceeds. If Redis fails, it is admitted."""
        excess = None
        if (limits.max_concurrent or limits.requests_per_minute) and not self._redis.problem:
            with suppress(TimeoutError):
                async with patient_timeout(ASK_SECONDS):
                    excess = await self._ask(limits, slot_id)
                    if excess and excess.too_many_running:
                        # The client's previous request may have just ended on another gateway,
                        # which has yet to tell Redis.
                        await asyncio.sleep(_ASK_AGAIN_SECONDS)
                        excess = await self._ask(limits, slot_id)
        return excess

    def release(self, slot_id: str) -> None:
        """Stop counting a request as running. This is safe even if `admit` was interrupted."""
        if limits := self._held.pop(slot_id, None):
            self._changes[limits].release.append(slot_id)
            self.syncer.soon()

    async def _ask(self, limits: RateLimits, slot_id: str) -> Excess | None:
        refused = self._refused
        self._changes[limits].admit.append(slot_id)
        if limits.max_concurrent:
            self._held[slot_id] = limits
        await self.syncer.soon().wait()
        return refused.get(slot_id)

    def _renew_all(self) -> None:
        for slot_id, limits in self._held.items():
            self._changes[limits].renew.add(slot_id)

    async def _sync(self) -> None:
        # During an outage the changes are kept, so that ended requests are freed afterwards.
        if self._redis.problem:
            return
        changes, self._changes = self._changes, defaultdict(_SlotChanges)
        refused, self._refused = self._refused, {}
        answers = await self._redis.send(*map(self._command, changes, changes.values())) or ()
        for sent, (admitted, reason, background) in zip(changes.values(), answers, strict=False):
            excess = Excess(reason < 0, max(0, reason) / 1000, background > 0)
            refused.update(dict.fromkeys(sent.admit[admitted:], excess))

    def _command(self, limits: RateLimits, changes: _SlotChanges) -> RedisCommand:
        name, *numbers = limits
        if limits.max_concurrent:
            # A request that has already ended must not take a slot, since nothing would free it.
            changes.admit = [slot_id for slot_id in changes.admit if slot_id in self._held]
        keys = self._redis.in_one_slot(*(f"{PREFIX}:{kind}:{name}" for kind in _KINDS))
        arguments = msgspec.json.encode([*numbers, SLOT_SECONDS * 1000, changes])
        return "EVAL", _SCRIPT, len(keys), *keys, arguments
