"""What the gateway's traffic shows of a worker, for its health checks and for sleep."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Activity:
    """Holds plain counters, so that noting an event on a request's path costs almost nothing."""

    # One entry for each request in flight on the worker. Only the scheduler changes this set.
    leases: set[Any] = field(default_factory=set)
    # Counts the streamed events and whole replies that the engine has generated.
    outputs: int = 0
    # Counts the requests whose client left before the reply was complete.
    abandoned_requests: int = 0
    # When a request of this gateway last ended on the worker.
    last_served_at: float = 0.0
    # When the engine last had work from any client, including other gateways.
    last_used_at: float = 0.0
    # The prompt tokens that kvgate itself sent to test the KV tiers, so that its metrics can leave
    # them out. The key is where their KV cache came from: "gpu", "loaded" or "recomputed".
    check_tokens: Counter[str] = field(default_factory=Counter)

    @property
    def in_flight(self) -> int:
        return len(self.leases)

    def note_use(self, now: float) -> None:
        self.last_used_at = now
