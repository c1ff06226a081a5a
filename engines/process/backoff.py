"""When to start a process again, and when to stop trying."""

FIRST_DELAY = 0.5
MAX_DELAY = 60.0
STABLE_SECONDS = 60.0
# Settings that have served once may be failing for a passing reason, such as a busy GPU.
ATTEMPTS_AFTER_SERVING = 8


class RestartBackoff:
    def __init__(self) -> None:
        self._delay = FIRST_DELAY
        self._failed_starts = 0
        self._has_served = False

    def after_serving(self, seconds: float) -> float:
        """The wait before the next start, for a process that was ready for this long."""
        self._has_served, self._failed_starts = True, 0
        if seconds >= STABLE_SECONDS:
            self._delay = FIRST_DELAY
        return self._back_off()

    def after_failed_start(self, attempts: int) -> float | None:
        """The wait before the next start, or None to give up."""
        self._failed_starts += 1
        limit = ATTEMPTS_AFTER_SERVING if self._has_served else attempts
        return self._back_off() if self._failed_starts < limit else None

    def _back_off(self) -> float:
        delay, self._delay = self._delay, min(MAX_DELAY, self._delay * 2)
        return delay
