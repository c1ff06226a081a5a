"""Structured concurrency that asyncio lacks."""

import asyncio
import signal
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")


class StopRequests:
    """The first asks for a drain, the next for an end to it. Slurm can send a USR ahead of time."""

    def __init__(self) -> None:
        self._pending: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, self.request)

    def request(self) -> None:
        self._pending.put_nowait(None)

    async def wait(self) -> None:
        await self._pending.get()


def now() -> float:
    """The event loop's clock, which a simulation can replace."""
    return asyncio.get_running_loop().time()


async def until_set(event: asyncio.Event, seconds: float | None = None) -> None:
    """Wait for the event, or that long, and leave it clear."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()


async def first_of(one: Coroutine[Any, Any, A], other: Coroutine[Any, Any, B]) -> A | B:
    """The outcome of whichever ends first. The loser is cancelled, and has ended on return."""
    first, second = asyncio.create_task(one), asyncio.create_task(other)
    try:
        await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        return first.result() if first.done() else second.result()
    finally:
        await cancel([first, second])


async def cancel(tasks: Iterable["asyncio.Task[Any]"]) -> None:
    if pending := [task for task in tasks if task.cancel()]:
        await asyncio.wait(pending)


@asynccontextmanager
async def background(*works: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run these for the length of the block."""
    tasks = list(map(spawn, works))
    try:
        yield
    finally:
        await cancel(tasks)


def spawn(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """A task whose crash is reported at once."""
    task = asyncio.create_task(work)
    task.add_done_callback(_report_crash)
    return task


def _report_crash(task: "asyncio.Task[None]") -> None:
    if not task.cancelled() and (error := task.exception()):
        context = {"message": "A background task crashed", "exception": error, "task": task}
        task.get_loop().call_exception_handler(context)
