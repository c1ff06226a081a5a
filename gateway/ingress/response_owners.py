"""Knows which API key made each stored response, and which responses have been deleted.

The gateway chooses the id of a named key's response, and ends it with a digest of the key's name.
Any gateway can then tell the owner from the id alone. The owner of any other id is kept in memory,
and in Redis if there is one, and so is each deletion:

    kvgate:v1:response:ID   the name of the key that made the response, or "" once it is deleted
"""

import asyncio
import hashlib
import secrets
from collections import OrderedDict

from engines.supervisor import Supervisor
from engines.tasks import cancel
from gateway.config.keys import NamedKey
from gateway.redis_client import PREFIX, RedisClient

MAX_ENTRIES = 100_000
OWNER_SECONDS = 24 * 3600
DELETION_SECONDS = 30 * 24 * 3600

_ID_PREFIX = "resp_kv1_"
_DIGEST_LENGTH = 16
_DELETED = ""


def new_response_id(key_name: str) -> str:
    return _with_digest(_ID_PREFIX + secrets.token_hex(12), key_name)


def _with_digest(stem: str, key_name: str) -> str:
    # This needs no secret, since making up an id for one's own key gives no access to another.
    return stem + hashlib.sha256(f"{stem}:{key_name}".encode()).hexdigest()[:_DIGEST_LENGTH]


def _was_made_for(response_id: str, key_name: str) -> bool:
    return response_id == _with_digest(response_id[:-_DIGEST_LENGTH], key_name)


class ResponseOwners:
    def __init__(self, redis: RedisClient | None, supervisor: Supervisor) -> None:
        self._redis = redis
        self._supervisor = supervisor
        self._owners: OrderedDict[str, str] = OrderedDict()
        # Deletions are kept apart, so that new responses do not push them out.
        self._deletions: OrderedDict[str, str] = OrderedDict()
        self._writes: set[asyncio.Task[None]] = set()

    async def is_owner(self, key: NamedKey, response_id: str) -> bool | None:
        """Return whether the response is this key's, or None if its owner is unknown.

        A deleted response is nobody's.
        """
        if response_id in self._deletions:
            return False
        owner = await self._read_shared(response_id)
        if owner is None:
            owner = self._owners.get(response_id)
        if owner is not None:
            return owner == key.name
        if response_id.startswith(_ID_PREFIX):
            return _was_made_for(response_id, key.name)
        return None

    def record(self, response_id: str, key_name: str) -> None:
        if response_id in self._owners or _was_made_for(response_id, key_name):
            return
        _remember(self._owners, response_id, key_name)
        if self._redis:
            writing = self._write_shared(response_id, key_name, OWNER_SECONDS)
            self._writes.add(task := self._supervisor.start_once("Redis response owner", writing))
            task.add_done_callback(self._writes.discard)

    async def delete(self, response_id: str) -> None:
        _remember(self._deletions, response_id, _DELETED)
        await self._write_shared(response_id, _DELETED, DELETION_SECONDS)

    async def close(self) -> None:
        await cancel(self._writes)

    async def _read_shared(self, response_id: str) -> str | None:
        owner = None
        if self._redis and not self._redis.problem:
            async with self._redis.attempt():
                owner = await self._redis.redis.get(_redis_key(response_id))
        return owner.decode(errors="replace") if isinstance(owner, bytes) else None

    async def _write_shared(self, response_id: str, owner: str, seconds: int) -> None:
        if self._redis and not self._redis.problem:
            async with self._redis.attempt():
                # Only a deletion may replace an entry.
                key = _redis_key(response_id)
                await self._redis.redis.set(key, owner, ex=seconds, nx=owner != _DELETED)


def _remember(entries: OrderedDict[str, str], response_id: str, owner: str) -> None:
    entries[response_id] = owner
    if len(entries) > MAX_ENTRIES:
        entries.popitem(last=False)


def _redis_key(response_id: str) -> str:
    return f"{PREFIX}:response:{response_id}"
