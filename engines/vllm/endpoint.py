"""The address at which an engine listens, and the key that it expects."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

CONNECT_SECONDS = 3
# vLLM closes a connection after 5 idle seconds. The gateway closes it first, so that it never
# sends a request on a connection that vLLM is just closing.
IDLE_SECONDS = 3


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True, repr=False)
class SharedKeys:
    """The keys to try on an attached engine that has none configured, but asks for one."""

    for_vllm: str | None
    for_gateway: str | None


@dataclass
class Endpoint:
    """Where an engine listens. Its `EngineClient` sets `key` once it finds that one is needed."""

    url: str = "http://localhost"
    socket: Path | None = None
    key: str | None = field(default=None, repr=False)
    shared_keys: SharedKeys | None = None
    # A joined host has a certificate of its own, which only this context trusts.
    tls: ssl.SSLContext | None = None
    idle_seconds: float = IDLE_SECONDS
