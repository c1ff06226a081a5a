"""Decides where and when a body is parsed, so that none holds up a stream or another key."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from traceback import clear_frames
from typing import TypeVar

from gateway.config.live import LiveSettings
from gateway.errors import TooManyValues
from gateway.http.loop_time import LoopTime
from gateway.priority import Sender
from gateway.request.parse_process import ParseProcess

# A body within both of these limits takes about 20 ms at worst, and is parsed on the event loop.
# That covers a coding agent's prompt, which takes less time to parse than to send to a helper.
LARGE_BYTES = 512 << 10
MAX_VALUES_ON_LOOP = 4000
HELPERS = 2
# A helper's memory limit is HELPER_BASE_BYTES + HELPER_BODY_COPIES * `max_body_size`.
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
        self._background_helpers = asyncio.Semaphore(HELPERS - 1)
        # Only one body of each sender waits for a helper or has one, so the senders take turns.
        self._turns = defaultdict[Sender, asyncio.Semaphore](asyncio.Semaphore)
        self._parses: set[asyncio.Task[object]] = set()

    async def parse(self, parser: Callable[..., T], body: bytes, sender: Sender) -> T:
        """Return `parser(body)`. `parser` must take `max_values`, to limit its time on the loop."""
        if len(body) < LARGE_BYTES:
            job = partial(parser, body, max_values=MAX_VALUES_ON_LOOP)
            try:
                return await self._on_loop.result_of(job, sender)
            except TooManyValues:
                pass
        # A parse runs to its end even if its client leaves. Stopping it would mean killing the
        # helper, and other keys' bodies would then wait for a new one to start.
        return await asyncio.shield(await self._start_in_helper(parser, body, sender))

    def close(self) -> None:
        for parse in self._parses:
            parse.cancel()
        for helper in self._helpers:
            helper.close()

    async def _start_in_helper(
        self, parser: Callable[[bytes], T], body: bytes, sender: Sender
    ) -> asyncio.Task[T]:
        shared = [self._background_helpers] if sender.is_background else []
        with ExitStack() as turn:
            for semaphore in (self._turns[sender], *shared, self._free_helpers):
                await semaphore.acquire()
                turn.callback(semaphore.release)
            helper = self._idle_helpers.pop()
            turn.callback(self._idle_helpers.append, helper)
            settings = self._settings.current
            memory_bytes = HELPER_BASE_BYTES + HELPER_BODY_COPIES * settings.max_body_size
            parsing = helper.apply(parser, body, settings.parse_timeout, memory_bytes)
            self._parses.add(parse := asyncio.create_task(parsing))
            parse.add_done_callback(partial(self._end_turn, turn.pop_all()))
        return parse

    def _end_turn(self, turn: ExitStack, parse: asyncio.Task[object]) -> None:
        turn.close()
        self._parses.discard(parse)
        # The error's traceback holds the body, so free it here in case the client has left.
        if not parse.cancelled():
            clear_frames(getattr(parse.exception(), "__traceback__", None))
