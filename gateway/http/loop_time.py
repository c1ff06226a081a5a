"""Spreads CPU-heavy work over turns of the event loop, so that streams keep flowing."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any, TypeVar, cast

SLICE_SECONDS = 0.005

T = TypeVar("T")


class LoopTime:
    """Runs small jobs on the event loop, for a few milliseconds at a time.

    Other jobs wait until the loop has polled its sockets. Their owners are then served in rotation.
    """

    def __init__(self) -> None:
        self._has_time = True
        self._spent_seconds = 0.0
        self._counted_since = 0.0
        self._waiting: dict[Hashable, deque[Callable[[], None]]] = {}

    def submit(self, job: Callable[[], None], owner: Hashable) -> None:
        """Run a job now, or in its owner's next turn. It must not raise."""
        if self._has_time:
            self._run(job)
        else:
            self._waiting.setdefault(owner, deque()).append(job)

    async def result_of(self, job: Callable[[], T], owner: Hashable) -> T:
        """Submit a job, and wait for it. If this is cancelled first, the job does not run."""
        if self._has_time:
            return self._run(job)
        # The outcome goes in a list. An exception stored in the future would form a reference
        # cycle, and keep the job's data, such as a request's body, in memory.
        has_run, outcome = asyncio.get_running_loop().create_future(), list[Any]()

        def finish() -> None:
            if not has_run.cancelled():
                has_run.set_result(None)
                try:
                    outcome.append(job())
                except Exception as error:  # noqa: BLE001 - the task that waits for it raises it
                    outcome.append(error)

        self.submit(finish, owner)
        await has_run
        if isinstance(outcome[0], Exception):
            raise outcome.pop()
        return cast(T, outcome.pop())

    def _run(self, job: Callable[[], T]) -> T:
        began = perf_counter()
        # Spent time is reset every two slices, so jobs wait only if they take half the loop's time.
        if began > self._counted_since + 2 * SLICE_SECONDS:
            self._counted_since, self._spent_seconds = began, 0.0
        try:
            return job()
        finally:
            self._spent_seconds += perf_counter() - began
            if self._spent_seconds >= SLICE_SECONDS:
                self._has_time = False
                asyncio.get_running_loop().call_soon(self._next_slice)

    def _next_slice(self) -> None:
        self._has_time, self._spent_seconds, self._counted_since = True, 0.0, perf_counter()
        while self._waiting and self._has_time:
            owner = next(iter(self._waiting))
            jobs = self._waiting.pop(owner)
            while jobs and self._has_time:
                self._run(jobs.popleft())
            if jobs:
                self._waiting[owner] = jobs
