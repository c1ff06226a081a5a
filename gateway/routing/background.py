"""Limits the background work on one worker, so that other requests find room there."""

import math

# Background work starts with this many requests at once. An engine of unknown size is therefore
# never flooded with them.
FIRST_WINDOW = 8
# While other requests are running, background prefills get this share of the worker's time.
BUSY_PREFILL_SHARE = 0.3


class BackgroundLimit:
    def __init__(self) -> None:
        self.requests = 0
        self.tokens = 0
        # The most background requests that may run at once. It grows while the engine keeps up.
        self.window = FIRST_WINDOW
        # Other requests are expected on this worker until this time.
        self.shared_until = -math.inf
        self._last_start = -math.inf
        self._last_prefill_seconds = 0.0

    def begin(self, tokens: int, prefill_seconds: float, now: float) -> None:
        self.requests += 1
        self.tokens += tokens
        self._last_start, self._last_prefill_seconds = now, prefill_seconds

    def end(self, tokens: int, *, engine_keeps_up: bool) -> None:
        if engine_keeps_up and self.requests >= self.window:
            self.window += 1
        self.requests -= 1
        self.tokens -= tokens

    def widen(self) -> None:
        """Allow more requests, since the engine runs all that it was sent."""
        self.window = max(self.window, self.requests * 3 // 2)

    def narrow_to(self, batch_size: float) -> None:
        """Stay within the batch size, so that the engine is not flooded if that is forgotten."""
        self.window = math.ceil(min(self.window, batch_size))

    def next_start(self, other_requests: int) -> float:
        """Return the earliest time at which another background prefill may begin."""
        if other_requests:
            return self._last_start + self._last_prefill_seconds / BUSY_PREFILL_SHARE
        return self._last_start
