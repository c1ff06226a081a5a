"""Stores the keys made through /keys in the data folder, and shares them through Redis.

    keys/keys.sqlite      a row of JSON for each key
    kvgate:v1:keys:TAG    a hash of the same JSON, each under its signature, with the field `stamp`

The tag and the signatures are HMACs under `api_key`. So only gateways with the same `api_key` share
keys, and being able to write to Redis is not enough to make a key.
"""

import hmac
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from gateway.config.key_entries import KeyEntry
from gateway.database import Database
from gateway.redis_client import PREFIX, RedisClient, RedisCommand

# `change` is a counter of writes, so that a poll can fetch only the rows written since the last.
_SCHEMA = ("CREATE TABLE entries (change INTEGER PRIMARY KEY AUTOINCREMENT, id UNIQUE, entry)",)
_STAMP = b"stamp"
_decode = msgspec.json.Decoder(KeyEntry).decode


class KeyStore:
    """Every method blocks, and raises StorageError if the disk fails it."""

    def __init__(self, data_folder: Path) -> None:
        self._database = Database(data_folder / "keys" / "keys.sqlite", _SCHEMA)

    def changes(self, after: int = 0) -> tuple[list[KeyEntry], int]:
        """Return the changed entries, and the value of `after` for the next call."""
        with self._database.reading() as connection:
            [latest] = connection.execute("SELECT ifnull(max(change), 0) FROM entries").fetchone()
            # A file restored from a backup has lower change numbers, and is then read whole.
            first = after if after <= latest else 0
            rows = connection.execute("SELECT entry FROM entries WHERE change > ?", [first])
            return [_decode(text) for [text] in rows], latest

    def save(self, entries: Iterable[KeyEntry]) -> None:
        """Store each entry, unless a copy that is as new is there already."""
        with self._database.writing() as connection:
            for entry in entries:
                query = "SELECT entry FROM entries WHERE id = ?"
                known = connection.execute(query, [entry.id]).fetchone()
                if entry.replaces(known and _decode(known[0])):
                    row = entry.id, msgspec.json.encode(entry).decode()
                    connection.execute("REPLACE INTO entries VALUES (NULL, ?, ?)", row)


class SharedKeys:
    """The key entries that gateways with the same `api_key` share in one Redis hash.

    Each revision of an entry has a field of its own, so no write overwrites another, and no lock is
    needed. Any gateway that sees an outdated revision deletes it.
    """

    def __init__(self, redis: RedisClient, secret: str) -> None:
        self._redis = redis
        self._secret = secret.encode()
        self._name = f"{PREFIX}:keys:{self._sign(b'name').decode()}"
        # This caches the Redis hash. Every write changes its stamp, so a poll reads only that.
        self._found: dict[bytes, KeyEntry] = {}
        self._stamp: bytes | None = None

    async def fetch(self) -> list[KeyEntry] | None:
        """Return all the entries, or None if nothing has changed or Redis is unusable."""
        if await self._redis.send(("HGET", self._name, _STAMP)) in (None, [self._stamp]):
            return None
        if not (answers := await self._redis.send(("HGETALL", self._name))):
            return None
        known, self._found, self._stamp = self._found, {}, answers[0].get(_STAMP)
        for field, text in answers[0].items():
            if field in known:
                self._found[field] = known[field]
            elif hmac.compare_digest(field, self._sign(text)):
                with suppress(msgspec.DecodeError):
                    self._found[field] = _decode(text)
        return list(self._found.values())

    async def publish(self, entries: dict[str, KeyEntry]) -> bool:
        """Send what Redis lacks of the entries, and return whether it now has them all."""
        found = self._found.items()
        replaced = [field for field, each in found if entries[each.id].replaces(each)]
        current = {each.id for _, each in found if not entries[each.id].replaces(each)}
        texts = [msgspec.json.encode(entries[id]) for id in entries.keys() - current]
        pairs = [part for text in texts for part in (self._sign(text), text)]
        stamp = (_STAMP, secrets.token_hex(8))
        commands: list[RedisCommand] = [("HSET", self._name, *stamp, *pairs)] if pairs else []
        commands += [("HDEL", self._name, *replaced)] if replaced else []
        if commands:
            # Force a full fetch, or a Redis that lost this write would look unchanged.
            self._stamp = b"unknown"
        return await self._redis.send(*commands) is not None

    def _sign(self, text: bytes) -> bytes:
        return hmac.new(self._secret, b"keys:" + text, "sha256").hexdigest()[:32].encode()
