"""Keeps gateways that share a Redis from taking two engines for one, because they have one URL.

`http://localhost:8001` is another engine on each host, and so is `http://vllm` in each Kubernetes
namespace. Redis keys name an attached engine by its URL, so the first engine claims that URL, and
the identity of any other gets a suffix:

    kvgate:v1:engine:URL   a digest of the engine's weights, and of its host if the URL is local
"""

import asyncio
import hashlib
import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn
from urllib.parse import urlsplit

from engines.lifecycle.worker import Worker
from gateway.fleet.sleep_sync import elect
from gateway.redis_client import PREFIX, RedisClient

SYNC_SECONDS = 0.5
_CLAIM_MS = 10_000


async def keep_claiming(client: RedisClient, workers: Iterable[Worker]) -> NoReturn:
    """Claim each attached engine's URL in Redis, and set the worker's `identity` to match."""
    while True:
        digests = [(w, _digest(w)) for w in workers if w.has_started and w.is_attached]
        claims = (elect(f"{PREFIX}:engine:{w.endpoint.url}", own, _CLAIM_MS) for w, own in digests)
        if answers := await client.send(*claims):
            for (worker, digest), is_own in zip(digests, answers, strict=True):
                worker.identity = worker.endpoint.url + ("" if is_own else f"#{digest}")
        await asyncio.sleep(SYNC_SECONDS)


def _digest(worker: Worker) -> str:
    card = next(iter(worker.models.values()))
    host = socket.gethostname() if _is_local(worker.endpoint.url) else None
    traits = host, card["id"], card.get("weights") or card.get("root")
    return hashlib.sha256(ascii(traits).encode()).hexdigest()[:16]


def _is_local(url: str) -> bool:
    host = str(urlsplit(url).hostname)
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"
