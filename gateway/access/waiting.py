"""Orders the requests of one key that wait for room under its rate limits or its budget."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from engines.tasks import until_set
from gateway.priority import LEVELS, Priority

# Another gateway does not announce that it has made room, so a waiting request asks this often.
_POLL_SECONDS = 0.1


class WaitingLine:
    def __init__(self) -> None:
        self.waiting = dict.fromkeys(Priority, 0)
        self.room_was_made = asyncio.Event()
        # The requests of a priority hold its lock in turn, so they start in order of arrival.
        self._turns = {priority: asyncio.Lock() for priority in Priority}

    def has_waiters_above(self, priority: Priority) -> bool:
        return any(self.waiting[each] and LEVELS[each] < LEVELS[priority] for each in Priority)

    async def wait(
        self, priority: Priority, try_to_start: Callable[[], Awaitable[bool]], seconds: float
    ) -> bool:
        """Call `try_to_start` until it succeeds. Return False if that takes over `seconds`."""
        self.waiting[priority] += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds), self._turns[priority]:
                    while not await try_to_start():
                        # Two gateways that reserve the same tokens at once may both back off. A
                        # random delay keeps them from retrying together.
                        await until_set(self.room_was_made, random.uniform(0.5, 1) * _POLL_SECONDS)
                    return True
            return False
        finally:
            self.waiting[priority] -= 1
