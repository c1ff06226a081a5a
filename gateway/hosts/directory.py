"""Shares the joined hosts among several fronts, through Redis."""

import base64
import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from gateway.config.keys import NamedKey
from gateway.errors import Unauthorized
from gateway.hosts.protocol import Hello
from gateway.redis_client import EXPIRY_SECONDS, PREFIX, RedisClient

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

_KEY = f"{PREFIX}:hosts"


class Directory:
    """Lists the joined hosts in Redis, each encrypted under the API key with which it joined.

    So somebody with access only to Redis can neither read a host's secret nor add a host.
    """

    def __init__(self, redis: RedisClient, key_by_identity: Callable[[str], NamedKey]) -> None:
        self._redis = redis
        self._key_by_identity = key_by_identity

    def add(self, hello: Hello, key: NamedKey) -> None:
        sealed = _cipher(key).encrypt(hello.model_dump_json().encode())
        self._redis.send_soon(("HSET", _KEY, _field(hello, key), sealed))

    def remove(self, hello: Hello, key: NamedKey) -> None:
        self._redis.send_soon(("HDEL", _KEY, _field(hello, key)))

    async def read(self, but_for: Iterable[tuple[Hello, NamedKey]]) -> list[tuple[Hello, NamedKey]]:
        answers = await self._redis.send(("HGETALL", _KEY), ("EXPIRE", _KEY, EXPIRY_SECONDS))
        entries, known = answers[0] if answers else {}, {_field(*host) for host in but_for}
        return [
            (hello, key)
            for field in entries
            if field not in known
            for key in self._keys_for(field)
            if (hello := _unsealed(entries[field], key)) and hello.address
        ]

    def _keys_for(self, field: bytes) -> list[NamedKey]:
        """A key that is being rotated has two secrets, and a host may have joined with either."""
        try:
            keys = self._key_by_identity(field.decode().partition(":")[0]).by_hash().values()
        except (Unauthorized, ValueError):
            return []
        return [key for key in keys if key.role == "host" and not key.has_expired]


def _unsealed(sealed: bytes, key: NamedKey) -> Hello | None:
    from cryptography.fernet import InvalidToken

    with suppress(InvalidToken, ValueError):
        return Hello.model_validate_json(_cipher(key).decrypt(sealed))
    return None


def _field(hello: Hello, key: NamedKey) -> bytes:
    assert hello.address
    digest = hashlib.sha256(hello.address.certificate.encode()).hexdigest()
    return f"{key.identity}:{digest[:32]}".encode()


def _cipher(key: NamedKey) -> "Fernet":
    # Most gateways have no hosts, and start sooner without this library.
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"hosts:{key.hash}".encode()).digest()))
