"""Where an engine listens."""

from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

CONNECT_SECONDS = 3
# vLLM closes a connection that has idled for 5 s. Dropping it first avoids racing that.
IDLE_SECONDS = 3


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True)
class Endpoint:
    url: str = "http://localhost"
    socket: Path | None = None
    key: str | None = field(default=None, repr=False)

    def session(self) -> aiohttp.ClientSession:
        """A client for control calls, with the engine's key, that no proxy can capture."""
        connector = (
            aiohttp.UnixConnector(str(self.socket), limit=0, keepalive_timeout=IDLE_SECONDS)
            if self.socket
            else aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS)
        )
        return aiohttp.ClientSession(
            connector=connector,
            headers={"accept-encoding": "identity", **bearer(self.key)},
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,
        )
