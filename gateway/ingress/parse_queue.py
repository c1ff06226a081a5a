"""Decides where and when a body is parsed, so that none holds up a stream or another key."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from starlette.types import Receive

from engines.tasks import first_of
from gateway.config.live import LiveSettings
from gateway.errors import ClientLeft, TooManyValues
from gateway.ingress.loop_time import LoopTime
from gateway.ingress.parse_process import ParseProcess

# A body within both of these limits takes about 10 ms at worst, and is parsed on the event loop.
LARGE_BYTES = 256 << 10
MAX_VALUES_ON_LOOP = 4000
HELPERS = 2
# A helper may use this much memory, and this many times `max_body_size` more.
HELPER_BASE_BYTES = 256 << 20
HELPER_BODY_COPIES = 12

T = TypeVar("T")


class ParseQueue:
    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings
        self._on_loop = LoopTime()
        self._helpers = [ParseProcess() for _ in range(HELPERS)]
        # The helper that was used last goes first, so another starts only when it is needed.
        self._idle_helpers = list(self._helpers)
        self._free_helpers = asyncio.Semaphore(HELPERS)
        # Only one body of each key waits for a helper or has one, so the keys take turns.
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def parse(
        self, parser: Callable[..., T], body: bytes, key_name: str, receive: Receive
    ) -> T:
        """Return `parser(body)`, or raise ClientLeft if the client leaves while the body waits."""
        if len(body) < LARGE_BYTES:
            job = partial(_parse_if_cheap, parser, body)
            if self._on_loop.has_time:
                parsed = self._on_loop.run(job)
            else:
                parsed = await first_of(self._on_loop.result_of(job, key_name), _leaving(receive))
            if parsed is not None:
                return parsed
        return await first_of(self.in_helper(parser, body, key_name), _leaving(receive))

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()

    async def in_helper(self, parser: Callable[[bytes], T], body: bytes, key_name: str) -> T:
        settings = self._settings.current
        memory_bytes = HELPER_BASE_BYTES + HELPER_BODY_COPIES * settings.max_body_size
        async with self._turns[key_name], self._free_helpers:
            helper = self._idle_helpers.pop()
            try:
                return await helper.apply(
                    parser, body, seconds=settings.parse_timeout, memory_bytes=memory_bytes
                )
            finally:
                self._idle_helpers.append(helper)


def _parse_if_cheap(parser: Callable[..., T], body: bytes) -> T | None:
    try:
        return parser(body, max_values=MAX_VALUES_ON_LOOP)
    except TooManyValues:
        return None


async def _leaving(receive: Receive) -> NoReturn:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientLeft
