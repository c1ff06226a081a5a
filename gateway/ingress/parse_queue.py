"""Decides where and when a body is parsed, so that none holds up a stream or another key."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NoReturn, TypeVar

from starlette.types import Receive

from engines.tasks import first_of
from gateway.config.live import LiveSettings
from gateway.errors import ClientLeft, TooManyValues
from gateway.ingress.parse_process import ParseProcess

# A body within both of these limits takes about 10 ms at worst, and is parsed on the event loop.
LARGE_BYTES = 256 << 10
MAX_VALUES_ON_LOOP = 4000
# After this much parsing, the event loop serves its streams before it parses more.
SLICE_SECONDS = 0.005
HELPERS = 2
# A helper may use this much memory, and this many times `max_body_size` more.
HELPER_BASE_BYTES = 256 << 20
HELPER_BODY_COPIES = 12

T = TypeVar("T")
_Job = tuple[Callable[[], Any], "asyncio.Future[Any]"]


class ParseQueue:
    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings
        self._on_loop = _LoopTime()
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
                parsed = await first_of(self._on_loop.run_later(job, key_name), _leaving(receive))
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


class _LoopTime:
    """Shares out the event loop's time for parsing in slices, to one key after another."""

    def __init__(self) -> None:
        self.has_time = True
        self._spent_seconds = 0.0
        self._counted_since = 0.0
        self._waiting: dict[str, deque[_Job]] = {}

    def run(self, job: Callable[[], T]) -> T:
        began = perf_counter()
        # While parsing takes under half of the time, no slice runs out and no body has to wait.
        if began > self._counted_since + 2 * SLICE_SECONDS:
            self._counted_since, self._spent_seconds = began, 0.0
        try:
            return job()
        finally:
            self._spent_seconds += perf_counter() - began
            if self._spent_seconds >= SLICE_SECONDS:
                self.has_time = False
                asyncio.get_running_loop().call_soon(self._next_slice)

    async def run_later(self, job: Callable[[], T], key_name: str) -> T:
        if self.has_time:
            return self.run(job)
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key_name, deque()).append((job, result))
        return await result

    def _next_slice(self) -> None:
        self.has_time, self._spent_seconds = True, 0.0
        self._counted_since = perf_counter()
        while self._waiting and self.has_time:
            key_name = next(iter(self._waiting))
            jobs = self._waiting.pop(key_name)
            while jobs and self.has_time:
                self._finish(*jobs.popleft())
            if jobs:
                self._waiting[key_name] = jobs

    def _finish(self, job: Callable[[], T], result: "asyncio.Future[T]") -> None:
        if result.cancelled():
            return
        try:
            result.set_result(self.run(job))
        except Exception as error:  # noqa: BLE001 - the request that waits for it raises it
            result.set_exception(error)


def _parse_if_cheap(parser: Callable[..., T], body: bytes) -> T | None:
    try:
        return parser(body, max_values=MAX_VALUES_ON_LOOP)
    except TooManyValues:
        return None


async def _leaving(receive: Receive) -> NoReturn:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientLeft
