"""Requests that no worker can take yet."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from engines.worker import Worker
from gateway.errors import RequestError
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.replica import Lease


@dataclass(frozen=True)
class Limits:
    requests: int = 4096
    bytes: int = 1 << 30
    seconds: float = 300


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's place in the queue, and then its lease."""

    prompt: Fingerprint
    workers: tuple[Worker, ...]
    size: int
    arrived: float
    interrupt: Callable[[str], None]
    lease: Lease | None = None
    refusal: RequestError | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    async def granted(self) -> Lease:
        await self.settled.wait()
        if self.lease:
            return self.lease
        assert self.refusal
        raise self.refusal
