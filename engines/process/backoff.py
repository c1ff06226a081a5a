"""Decides how long to wait before a process is started again, and when to give up on it."""

FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 60.0
# The restart delay goes back to its minimum once a process has served for this long.
STABLE_SECONDS = 60.0
# A process that has served once has working settings. If it later fails to start, the cause could
# be temporary, such as a busy GPU, so it gets more attempts.
ATTEMPTS_AFTER_SERVING = 8
# When a start on demand has failed, requests get its cause at once for this long, and none of them
# starts the process again. The pause doubles with each further failure.
FIRST_PAUSE_SECONDS = 60.0
MAX_PAUSE_SECONDS = 3600.0


class RestartBackoff:
    def __init__(self) -> None:
        self._delay_seconds = FIRST_DELAY_SECONDS
        self._pause_seconds = FIRST_PAUSE_SECONDS
        self._failed_starts = 0
        self._has_served = False

    def after_serving(self, seconds: float) -> float:
        """Return the seconds to wait before restarting a process that served for `seconds`."""
        self._has_served = True
        self._pause_seconds = FIRST_PAUSE_SECONDS
        self._failed_starts = 0
        if seconds >= STABLE_SECONDS:
            self._delay_seconds = FIRST_DELAY_SECONDS
        return self.next_delay()

    def after_failed_start(self, attempts: int) -> float | None:
        """Return the seconds to wait before the next start, or None if it is time to give up."""
        self._failed_starts += 1
        limit = ATTEMPTS_AFTER_SERVING if self._has_served else attempts
        return self.next_delay() if self._failed_starts < limit else None

    def next_pause(self) -> float:
        """Return the seconds for which no request may start a process that has failed to start."""
        seconds = self._pause_seconds
        self._pause_seconds = min(MAX_PAUSE_SECONDS, 2 * seconds)
        return seconds

    def next_delay(self) -> float:
        """Return the seconds to wait before the next start, without counting a failure."""
        seconds = self._delay_seconds
        self._delay_seconds = min(MAX_DELAY_SECONDS, 2 * seconds)
        return seconds
