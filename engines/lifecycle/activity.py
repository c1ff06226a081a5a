"""Records the requests on a worker, from which it is judged to be idle, busy or hung."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

# For this long after kvgate has sent an engine test prompts, they can still show up as activity in
# its metrics or in Redis. That must not be taken for a client's use.
ECHO_SECONDS = 3


class Work(Protocol):
    """A request that is running on a worker."""

    @property
    def is_background(self) -> bool: ...

    def take_back(self) -> None:
        """Return the request to the queue, unless its client has had part of the answer."""


@dataclass(eq=False)
class Hold:
    """Wakes a worker and keeps it awake for kvgate's own work, such as loading a LoRA adapter."""

    since: float
    # Whether the hold resets the worker's idle time. A periodic test of the KV tiers does not, or
    # the worker would never sleep.
    is_use: bool
    is_granted: bool = False


@dataclass
class Activity:
    """Holds plain counters, so that noting an event on a request's path costs almost nothing."""

    # The requests in flight on the worker. Only the scheduler changes this set.
    leases: set[Work] = field(default_factory=set)
    holds: set[Hold] = field(default_factory=set)
    # The moving average of the number of requests in flight. Only the controller changes this.
    mean_in_flight: float = 0.0
    # The number of streamed events and whole replies that the engine has generated.
    outputs: int = 0
    # The number of requests whose client left before the reply was complete.
    abandoned_requests: int = 0
    # When a request of this gateway last ended on the worker.
    last_served_at: float = -math.inf
    # When a request that was not background work last ended on the worker.
    last_served_people_at: float = -math.inf
    # When the engine last had work from any client, including other gateways.
    last_used_at: float = 0.0
    # When the engine last became ready, after a start or a wake.
    woke_at: float = 0.0
    # How long the engine was last idle between two requests, without sleeping in between.
    pause_seconds: float = math.inf
    # The prompt tokens that kvgate sent to test the KV tiers. The gateway's metrics leave them out.
    # They are counted by where their KV came from: "gpu", "loaded" from a tier, or "recomputed".
    check_tokens: Counter[str] = field(default_factory=Counter)
    # While the worker is being drained, this event is set whenever a request or a hold ends.
    ended: asyncio.Event | None = None
    _last_checked_at: float = -math.inf

    @property
    def in_flight(self) -> int:
        return len(self.leases)

    @property
    def load(self) -> float:
        return max(self.mean_in_flight, len(self.leases))

    @property
    def is_busy(self) -> bool:
        return bool(self.leases) or any(hold.is_granted for hold in self.holds)

    @property
    def is_serving_people(self) -> bool:
        return not all(work.is_background for work in self.leases)

    def note_start(self, work: Work, now: float) -> None:
        if not self.leases and self.last_served_at > self.woke_at:
            self.pause_seconds = now - self.last_served_at
        self.leases.add(work)

    def note_end(self, work: Work, now: float) -> None:
        self.leases.remove(work)
        self.last_used_at = self.last_served_at = now
        if not work.is_background:
            self.last_served_people_at = now
        if self.ended:
            self.ended.set()

    def release(self, hold: Hold, now: float) -> None:
        self.holds.remove(hold)
        if hold.is_granted and hold.is_use:
            self.last_used_at = self.last_served_at = self.last_served_people_at = now
        elif hold.is_granted:
            self._last_checked_at = now
        if self.ended:
            self.ended.set()

    def note_use(self, now: float) -> None:
        """Reset the idle time, unless the activity may come from kvgate's own test prompts."""
        is_being_checked = any(hold.is_granted and not hold.is_use for hold in self.holds)
        if not is_being_checked and now - self._last_checked_at > ECHO_SECONDS:
            self.last_used_at = now
