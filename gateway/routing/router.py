"""Leases workers to requests, and keeps its books true as workers come and go."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from engines.cache.tier import Tier
from engines.worker import Worker
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.policy import choose
from gateway.routing.replica import Lease, Replica
from gateway.routing.shared import SharedIndex
from gateway.routing.tiers import TierIndex


class Router:
    def __init__(
        self, workers: Iterable[Worker], tiers: Iterable[Tier] = (), redis_url: str | None = None
    ) -> None:
        indexes = {w: index for index in map(TierIndex, tiers) for w in index.tier.workers}
        self.replicas = {worker: Replica(worker, tiers=indexes.get(worker)) for worker in workers}
        self.shared = SharedIndex(redis_url, list(self.replicas.values())) if redis_url else None
        self._turns = itertools.count(1)
        for worker, replica in self.replicas.items():
            worker.subscribe(self._on_change)
            if self.shared and worker.launch:
                self.shared.forget(replica)  # an earlier worker of this name took its cache along

    async def recall(self, prompt: Fingerprint, workers: Sequence[Worker]) -> None:
        """Learn what other gateways know of this prompt."""
        if self.shared and len(workers) > 1:
            await self.shared.recall(prompt, [self.replicas[worker] for worker in workers])

    @contextmanager
    def lease(self, prompt: Fingerprint, workers: Sequence[Worker]) -> Iterator[Lease]:
        """Choose and count in one synchronous step, so that no burst can outrun the count."""
        trusted = [worker for worker in workers if not worker.monitor.suspect] or workers
        choice = choose(prompt, [self.replicas[worker] for worker in trusted])
        if choice.was_tie:
            choice.replica.turns[prompt.tokens > 0] = next(self._turns)
        lease = Lease(choice.replica, prompt, choice.matched, choice.reason)
        try:
            yield lease
        finally:
            lease.release()

    def confirm(self, lease: Lease) -> None:
        """The worker has begun to answer, so it has the prompt cached."""
        lease.first_output()
        if not lease.is_current:
            return
        if lease.replica.tiers:
            lease.replica.tiers.add(lease.worker, lease.prompt)
        if self.shared:
            self.shared.publish(lease.replica, lease.prompt)

    def interrupt_all(self, why: str) -> None:
        for replica in self.replicas.values():
            self._interrupt(replica, why)

    def _on_change(self, worker: Worker) -> None:
        replica = self.replicas[worker]
        if replica.generation == worker.generation:
            return
        replica.generation = worker.generation
        replica.forget()
        if self.shared:
            self.shared.forget(replica)
        if worker.hung:
            self._interrupt(replica, "it hung")

    def _interrupt(self, replica: Replica, why: str) -> None:
        for lease in list(replica.leases):
            lease.interrupt(why)
