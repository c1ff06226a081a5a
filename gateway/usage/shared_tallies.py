"""Exchanges usage with the other gateways through Redis, so that each data folder has all of it.

    kvgate:v1:usage           a hash of the tallies as JSON, with the fields `epoch` and `change`
    kvgate:v1:usage:changes   a sorted set of that hash's fields, scored by when each last changed

Redis only carries the tallies. If it loses them, or they expire because no gateway is running, the
gateways send theirs again.
"""

import secrets

import msgspec

from gateway.redis_client import EXPIRY_SECONDS, PREFIX, RedisClient
from gateway.usage.store import RedisPosition, Tally

# Redis keeps only the most recently changed tallies. This many take about 50 MB.
MAX_SHARED_TALLIES = 200_000

_KEYS = (f"{PREFIX}:usage", f"{PREFIX}:usage:changes")
# The script stores the tallies that are newer than its own copies. It returns the epoch (a random
# id that changes whenever Redis loses the data), a page of the tallies that have changed since
# `pulled`, and the value of `pulled` for the next call.
_EXCHANGE = """
local tallies, changes = KEYS[1], KEYS[2]
local epoch, new_epoch = ARGV[1], ARGV[2]
local pulled, page, kept = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local lifetime = tonumber(ARGV[6])
local state = redis.call('HMGET', tallies, 'epoch', 'change')
local was_restored = state[1] == epoch and tonumber(state[2]) < pulled
if not state[1] or was_restored then
  redis.call('UNLINK', tallies, changes)
  redis.call('HSET', tallies, 'epoch', new_epoch, 'change', 0)
  redis.call('EXPIRE', tallies, lifetime)
  return {new_epoch, {}, 0}
end
if state[1] ~= epoch then return {state[1], {}, 0} end
for index = 7, #ARGV do
  local tally = cjson.decode(ARGV[index])
  local field = table.concat(tally, ' ', 1, 4)
  if (tally[10] or '') ~= '' then field = field .. '\\n' .. tally[10] end
  local known = redis.call('HGET', tallies, field)
  if not known or cjson.decode(known)[5] < tally[5] then
    redis.call('HSET', tallies, field, ARGV[index])
    redis.call('ZADD', changes, redis.call('HINCRBY', tallies, 'change', 1), field)
  end
end
while redis.call('ZCARD', changes) > kept do
  redis.call('HDEL', tallies, redis.call('ZPOPMIN', changes)[1])
end
if #ARGV > 6 or redis.call('TTL', tallies) < lifetime - 60 then
  redis.call('EXPIRE', tallies, lifetime)
  redis.call('EXPIRE', changes, lifetime)
end
local found = {}
local changed = redis.call(
  'ZRANGEBYSCORE', changes, pulled + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, page)
for index = 1, #changed, 2 do
  table.insert(found, redis.call('HGET', tallies, changed[index]))
  pulled = tonumber(changed[index + 1])
end
return {epoch, found, pulled}
"""


async def exchange(
    redis: RedisClient, position: RedisPosition, tallies: list[Tally], wanted: int
) -> tuple[str, list[Tally], int] | None:
    """Send tallies and fetch up to `wanted`. Return the script's answer, or None if Redis fails."""
    arguments = position.epoch, secrets.token_hex(8), position.pulled, wanted
    limits, sent = (MAX_SHARED_TALLIES, EXPIRY_SECONDS), map(msgspec.json.encode, tallies)
    command = "EVAL", _EXCHANGE, len(_KEYS), *redis.in_one_slot(*_KEYS), *arguments, *limits, *sent
    if not (answers := await redis.send(command)):
        return None
    [(epoch, found, pulled)] = answers
    return epoch.decode(), [msgspec.json.decode(each, type=Tally) for each in found], pulled
