"""Where an engine listens, and the one way in which connections to it are made."""

from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

CONNECT_SECONDS = 3
# vLLM closes a connection that has idled for 5 s. Dropping it first avoids racing that.
IDLE_SECONDS = 3


@dataclass(frozen=True)
class Endpoint:
    url: str = "http://localhost"
    socket: Path | None = None
    key: str | None = field(default=None, repr=False)

    def session(self, *, reuse: bool = True) -> aiohttp.ClientSession:
        """A client with the engine's key and no cap on connections, that no proxy can capture."""
        idle = IDLE_SECONDS if reuse else None
        connector = (
            aiohttp.UnixConnector(
                str(self.socket), limit=0, force_close=not reuse, keepalive_timeout=idle
            )
            if self.socket
            else aiohttp.TCPConnector(limit=0, force_close=not reuse, keepalive_timeout=idle)
        )
        credentials = {"authorization": f"Bearer {self.key}"} if self.key else {}
        return aiohttp.ClientSession(
            connector=connector,
            headers={"accept-encoding": "identity", **credentials},
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,
        )
