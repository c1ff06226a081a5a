"""The router's books on one worker: its cache, and the requests that it is running."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from engines.tasks import now
from engines.worker import Worker
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.mirror import DEFAULT_CAPACITY_TOKENS, Mirror
from gateway.routing.tiers import TierIndex

ASSUMED_PREFILL_RATE = 10_000  # tokens a second


@dataclass(eq=False)
class Replica:
    worker: Worker
    mirror: Mirror = field(default_factory=Mirror)
    leases: set["Lease"] = field(default_factory=set)
    prefilling: int = 0  # uncached tokens of requests that have shown no output yet
    context: int = 0  # prompt tokens of all its requests
    # When it last won a tie, apart for requests that compute, so that tokenizing skips no turn.
    turns: dict[bool, int] = field(default_factory=lambda: {False: 0, True: 0})
    tiers: TierIndex | None = None
    generation: int = 0

    def forget(self) -> None:
        self.mirror = Mirror()


class Lease:
    """One request on one worker. Nothing else counts load."""

    def __init__(self, replica: Replica, prompt: Fingerprint, matched: int, reason: str) -> None:
        self.replica = replica
        self.worker = replica.worker
        self.prompt = prompt
        self.reason = reason
        self.answered = False
        self.interrupt: Callable[[str], None] = lambda _why: None  # set by whoever holds the lease
        self._matched = matched
        self._timer: asyncio.TimerHandle | None = None
        self._mirror = mirror = replica.mirror
        self._prefill = prompt.tokens - prompt.tokens_in(matched)

        # Recorded now, so that requests which arrive during its prefill can follow it.
        mirror.capacity = self.worker.stats.kv_tokens or DEFAULT_CAPACITY_TOKENS
        mirror.add(prompt)
        replica.leases.add(self)
        replica.prefilling += self._prefill
        replica.context += prompt.tokens
        self.worker.activity.in_flight += 1

    @property
    def is_current(self) -> bool:
        """False once the worker has lost the cache that this request filled."""
        return self._mirror is self.replica.mirror

    def first_output(self) -> None:
        self.answered = True
        self._retire_prefill()

    def retire_prefill_by_estimate(self) -> None:
        """An unstreamed request shows no first token, and may decode for minutes."""
        seconds = self.replica.prefilling / ASSUMED_PREFILL_RATE
        self._timer = asyncio.get_running_loop().call_later(seconds, self._retire_prefill)

    def _retire_prefill(self) -> None:
        self.replica.prefilling -= self._prefill
        self._prefill = 0

    def refused(self) -> None:
        self._mirror.discard(self.prompt, keep=self._matched)

    def release(self) -> None:
        replica = self.replica
        replica.leases.remove(self)
        if self._timer:
            self._timer.cancel()
        self._retire_prefill()
        replica.context -= self.prompt.tokens
        self.worker.activity.in_flight -= 1
        self.worker.activity.last_used = now()
