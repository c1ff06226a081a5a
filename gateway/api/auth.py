"""The key check. Everything needs the key unless it is listed here."""

import hashlib
import hmac
from collections.abc import Iterable

from gateway.errors import Unauthorized

OPEN_PATHS = frozenset({"/health", "/ready", "/docs", "/openapi.json"})


class Guard:
    def __init__(self, keys: Iterable[str]) -> None:
        """With no keys, everyone is let in."""
        self._digests = [_digest(key.encode()) for key in keys]

    def check(self, path: str, headers: Iterable[tuple[bytes, bytes]]) -> None:
        if not self._digests or path in OPEN_PATHS:
            return
        offered = False
        for name, value in headers:
            if name == b"authorization" and value[:7].lower() == b"bearer ":
                value = value[7:]
            elif name != b"x-api-key":
                continue
            # Digests have one length, so the time taken tells nothing, not even a key's length.
            digest, offered = _digest(value.strip()), True
            if sum(hmac.compare_digest(digest, known) for known in self._digests):
                return
        raise Unauthorized(
            "The API key is not this gateway's. Check the key, and that the address is your own."
            if offered
            else "No API key was given. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
