"""Time limits that are almost never reached, and so should cost almost nothing.

`asyncio.timeout` sets and clears a timer each time. These share one, and may be a tick late.
"""

import asyncio
from types import TracebackType

TICK_SECONDS = 0.1


class Deadline:
    """Its block raises TimeoutError when the time is up, or when `expire` is called."""

    def __init__(self, active: dict["Deadline", float], due: float) -> None:
        self.expired = False
        self._active = active
        self._due = due

    def __enter__(self) -> "Deadline":
        task = asyncio.current_task()
        assert task
        self._task, self._cancelling = task, task.cancelling()
        self._active[self] = self._due
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        del self._active[self]
        if (
            self.expired
            and self._task.uncancel() <= self._cancelling
            and kind is asyncio.CancelledError
        ):
            raise TimeoutError

    def expire(self) -> None:
        if not self.expired and self in self._active:
            self.expired = True
            self._task.cancel()


class Deadlines:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._active: dict[Deadline, float] = {}
        self._ticking = False

    def after(self, seconds: float) -> Deadline:
        if not self._ticking:
            self._ticking = True
            self._loop.call_later(TICK_SECONDS, self._tick)
        return Deadline(self._active, self._loop.time() + seconds)

    def _tick(self) -> None:
        now = self._loop.time()
        for deadline in [deadline for deadline, due in self._active.items() if due <= now]:
            deadline.expire()
        self._ticking = bool(self._active)
        if self._ticking:
            self._loop.call_later(TICK_SECONDS, self._tick)
