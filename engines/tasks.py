"""Helpers for structured concurrency that asyncio lacks."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")


class StopRequests:
    """Counts stop signals. The first one starts a drain, and the second one cuts it short.

    SIGUSR1 and SIGUSR2 count too, because Slurm can send them ahead of a job's time limit.
    """

    def __init__(self) -> None:
        self._pending: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, self.request)

    def request(self) -> None:
        self._pending.put_nowait(None)

    async def wait(self) -> None:
        await self._pending.get()


def now() -> float:
    """Read the event loop's clock, which a simulation can replace with a virtual one."""
    return asyncio.get_running_loop().time()


class Changes:
    """Lets any number of tasks wait for conditions on some state, whose writer calls `notify`."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()


async def until_set(event: asyncio.Event, seconds: float | None = None) -> bool:
    """Wait until the event is set or `seconds` have passed. Clear it, and say if it was set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


async def first_of(one: Coroutine[Any, Any, A], other: Coroutine[Any, Any, B]) -> A | B:
    """Run two coroutines, and return or raise as the first to end does. The other is cancelled."""
    first, second = asyncio.create_task(one), asyncio.create_task(other)
    try:
        await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        return first.result() if first.done() else second.result()
    finally:
        await cancel([first, second])


async def cancel(tasks: Iterable["asyncio.Task[Any]"]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    if pending := [task for task in tasks if task.cancel()]:
        await asyncio.wait(pending)


@asynccontextmanager
async def background(*works: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run coroutines for the length of a block. If one crashes, the block raises its exception."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
            try:
                yield
            finally:
                # If the block has failed, Python 3.11's TaskGroup ignores a cancellation that comes
                # while it waits for its tasks. So they are ended here.
                await cancel(tasks)
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
