"""Leases workers to requests, and keeps its books true as workers come and go."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

from engines.cache.tier import Tier
from engines.steward import Need
from engines.tasks import now
from engines.worker import State, Worker
from gateway.errors import Unavailable
from gateway.fleet import unavailable
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.policy import choose
from gateway.routing.queue import Limits, Ticket
from gateway.routing.replica import Lease, Replica
from gateway.routing.shared import SharedIndex
from gateway.routing.tiers import TierIndex

FELL_ASLEEP = "it was put to sleep"


class Router:
    def __init__(
        self,
        workers: Iterable[Worker],
        limits: Limits,
        tiers: Iterable[Tier] = (),
        redis_url: str | None = None,
    ) -> None:
        indexes: dict[Worker, TierIndex] = {
            worker: index for index in map(TierIndex, tiers) for worker in index.tier.workers
        }
        self.replicas = {worker: Replica(worker, tiers=indexes.get(worker)) for worker in workers}
        self.shared = SharedIndex(redis_url, list(self.replicas.values())) if redis_url else None
        self.on_need: Callable[[], None] = lambda: None
        self.queued: dict[Ticket, asyncio.TimerHandle] = {}
        self._queued_bytes = 0
        self._limits = limits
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
    def ticket(
        self,
        prompt: Fingerprint,
        workers: Sequence[Worker],
        size: int = 0,
        interrupt: Callable[[str], None] = lambda _why: None,
    ) -> Iterator[Ticket]:
        """Choosing and counting are one synchronous step, so no burst can outrun the count."""
        ticket = Ticket(prompt, tuple(workers), size, now(), interrupt)
        try:
            if not self._place(ticket):
                self._enqueue(ticket)
            yield ticket
        finally:
            self._dequeue(ticket)
            if ticket.lease:
                ticket.lease.release()

    @asynccontextmanager
    async def holding(self, workers: Iterable[Worker]) -> AsyncIterator[None]:
        """Wake these, and keep them awake for the length of the block."""
        with ExitStack() as stack:
            for worker in workers:
                await stack.enter_context(self.ticket(Fingerprint(), [worker])).granted()
            yield

    def needs(self) -> Iterator[Need]:
        oldest: dict[tuple[Worker, ...], float] = {}
        for ticket in self.queued:
            oldest.setdefault(ticket.workers, ticket.arrived)
        for workers, since in oldest.items():
            yield Need(workers, since, now() - since)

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
        for ticket in list(self.queued):
            ticket.interrupt(why)
        for replica in self.replicas.values():
            for lease in list(replica.leases):
                lease.interrupt(why)

    def _place(self, ticket: Ticket) -> bool:
        if not (workers := [worker for worker in ticket.workers if worker.is_open]):
            return False
        trusted = [worker for worker in workers if not worker.monitor.suspect] or workers
        choice = choose(ticket.prompt, [self.replicas[worker] for worker in trusted])
        if choice.was_tie:
            choice.replica.turns[ticket.prompt.tokens > 0] = next(self._turns)
        ticket.lease = Lease(choice.replica, ticket.prompt, choice.matched, choice.reason)
        ticket.lease.interrupt = ticket.interrupt
        ticket.settled.set()
        return True

    def _enqueue(self, ticket: Ticket) -> None:
        limits = self._limits
        if len(self.queued) >= limits.requests or self._queued_bytes + ticket.size > limits.bytes:
            raise Unavailable("The gateway's queue is full (max_queue, max_queue_size).")
        why = f"No worker took the request in {limits.seconds:g} s, the queue_timeout"
        loop = asyncio.get_running_loop()
        self.queued[ticket] = loop.call_later(limits.seconds, self._refuse, ticket, why)
        self._queued_bytes += ticket.size
        self.on_need()

    def _dequeue(self, ticket: Ticket) -> None:
        if timer := self.queued.pop(ticket, None):
            timer.cancel()
            self._queued_bytes -= ticket.size

    def _refuse(self, ticket: Ticket, why: str) -> None:
        self._dequeue(ticket)
        ticket.refusal = unavailable(why, ticket.workers)
        ticket.settled.set()

    def _on_change(self, worker: Worker) -> None:
        replica = self.replicas[worker]
        if replica.generation != worker.generation:
            replica.generation = worker.generation
            replica.forget()
            if self.shared:
                self.shared.forget(replica)
            for lease in list(replica.leases):
                if worker.hung:
                    lease.interrupt("it hung")
                elif worker.state is State.ASLEEP and not lease.answered:
                    lease.interrupt(FELL_ASLEEP)
        for ticket in list(self.queued):
            if self._place(ticket):
                self._dequeue(ticket)
            elif not any(other.is_expected for other in ticket.workers):
                self._refuse(ticket, "The workers that the request waited for have failed")
