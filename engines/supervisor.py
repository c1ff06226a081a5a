"""Runs the gateway's background tasks, and shows their crashes to the operator in its status."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from engines.backoff import Backoff
from engines.errors import SetupError
from engines.tasks import now

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 5.0
# The gateway's status lists a background task's crash for this long. A further crash within this
# time adds to the task's count of crashes in a row.
CRASH_MEMORY_SECONDS = 60.0
MAX_ESSENTIAL_CRASHES = 8


@dataclass(frozen=True)
class _Crashes:
    """Counts the recent crashes of one background task, and keeps the last error."""

    count: int
    last_at: float
    last_error: str


class Supervisor:
    """Starts background tasks, restarts those that crash, and lists the crashes as problems."""

    def __init__(self) -> None:
        self._crashes: dict[str, _Crashes] = {}
        self._fatal_errors: asyncio.Queue[SetupError] = asyncio.Queue()

    @property
    def problems(self) -> list[str]:
        self._forget_old_crashes()
        return [
            f"The background task '{name}' has crashed {crashes.count} time(s), last with "
            f"{crashes.last_error}. The gateway's log has the traceback."
            for name, crashes in self._crashes.items()
        ]

    def start(
        self, name: str, work: Callable[[], Awaitable[None]], *, essential: bool = False
    ) -> "asyncio.Task[None]":
        """Run `work` in a task until it returns, and call it again after each crash.

        The gateway can't serve without an `essential` task, so it exits if one keeps crashing.
        """
        return asyncio.create_task(self._keep_running(name, work, essential), name=name)

    def start_once(self, name: str, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run a short job that is not worth a second try. A crash is still shown as a problem."""

        def on_done(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()):
                self.report(name, error)

        task = asyncio.create_task(work, name=name)
        task.add_done_callback(on_done)
        return task

    def report(self, name: str, error: BaseException) -> int:
        """Log a task's crash and list it as a problem. Return the task's recent crash count."""
        self._forget_old_crashes()
        earlier = self._crashes.get(name)
        count = earlier.count + 1 if earlier else 1
        self._crashes[name] = _Crashes(count, now(), describe_crash(error))
        log.error("The background task '%s' crashed", name, exc_info=error)
        return count

    async def until_fatal(self) -> NoReturn:
        """Raise SetupError once an essential task has crashed too many times in a row."""
        raise await self._fatal_errors.get()

    @contextmanager
    def watching_callbacks(self) -> Iterator[None]:
        """Also report crashes in the event loop's timers, which asyncio itself would only log."""
        loop = asyncio.get_running_loop()
        previous = loop.get_exception_handler()

        def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
            if "handle" in context and "exception" in context:
                self.report("timer", context["exception"])
            elif _is_use_of_closed_transport(context):
                pass
            elif previous:
                previous(loop, context)
            else:
                loop.default_exception_handler(context)

        loop.set_exception_handler(handle)
        try:
            yield
        finally:
            loop.set_exception_handler(previous)

    async def _keep_running(
        self, name: str, work: Callable[[], Awaitable[None]], essential: bool
    ) -> None:
        delays = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        while True:
            try:
                return await work()
            except Exception as error:  # noqa: BLE001 - every kind of crash is handled alike
                count = self.report(name, error)
                if essential and count >= MAX_ESSENTIAL_CRASHES:
                    cause = f"The background task '{name}' keeps crashing: {describe_crash(error)}."
                    self._fatal_errors.put_nowait(SetupError(cause, "The log has the traceback."))
                    return None
            if count == 1:
                delays.reset()
            await asyncio.sleep(delays.next_seconds())

    def _forget_old_crashes(self) -> None:
        cutoff = now() - CRASH_MEMORY_SECONDS
        self._crashes = {name: c for name, c in self._crashes.items() if c.last_at > cutoff}


def describe_crash(error: BaseException) -> str:
    """Name an unexpected exception in one short line."""
    return f"{type(error).__name__}: {error}"[:200].rstrip(": .")


def _is_use_of_closed_transport(context: dict[str, Any]) -> bool:
    """Recognise a harmless error: uvloop's TLS wrote to a connection that was just reset."""
    transport, error = context.get("transport"), context.get("exception")
    return (
        isinstance(error, RuntimeError)
        and transport is not None
        and transport.is_closing()
        and type(context.get("protocol")).__name__ == "SSLProtocol"
    )
