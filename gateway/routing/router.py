"""The scheduler on an event loop: it hears of the workers' changes, and requests can await it."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

from engines.cache.tier import Tier
from engines.sleep.controller import Need
from engines.tasks import now
from engines.workers.worker import State, Worker
from gateway.errors import unavailable
from gateway.redis_client import RedisClient
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.redis_index import RedisIndex
from gateway.routing.scheduler import Scheduler
from gateway.routing.ticket import Ticket
from gateway.routing.tier_index import TierIndex
from gateway.routing.worker_load import Lease, WorkerLoad

SENT_BACK = "it goes back to the queue, and nobody is to blame"


class Router:
    def __init__(self, scheduler: Scheduler, redis: RedisClient | None = None) -> None:
        self.scheduler = scheduler
        self.replicas, self.queued = scheduler.replicas, scheduler.queued
        self.shared = RedisIndex(redis, self.replicas.values()) if redis else None
        self.on_need: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._timer_due = math.inf

    def add(self, worker: Worker, tier: Tier | None = None) -> None:
        indexes = (r.tiers for r in self.replicas.values() if r.tiers and r.tiers.tier is tier)
        index = next(indexes, None) or TierIndex(tier) if tier else None
        replica = self.replicas[worker] = WorkerLoad(worker, index)
        worker.subscribe(self._on_change)
        worker.on_stats = self._on_stats
        if self.shared and worker.launch:
            self.shared.forget(replica)  # an earlier worker of this name took its cache along

    def send_back(self, worker: Worker) -> None:
        """Have the requests that wait for it choose their workers afresh."""
        for ticket in [ticket for ticket in self.queued if worker in ticket.workers]:
            ticket.interrupt(SENT_BACK)

    def is_done_with(self, worker: Worker) -> bool:
        return not (worker.activity.in_flight or any(worker in t.workers for t in self.queued))

    async def recall(self, prompt: Fingerprint, workers: Sequence[Worker]) -> None:
        """Learn what other gateways know of this prompt."""
        if self.shared and len(workers) > 1:
            await self.shared.recall(prompt, [self.replicas[worker] for worker in workers])

    @contextmanager
    def submitted(self, ticket: Ticket) -> Iterator[Ticket]:
        """Choosing and counting are one synchronous step, so no burst can outrun the count; and
        whichever way the block is left, the ticket is taken off the books."""
        try:
            self.scheduler.submit(ticket, self._loop.time())
            self._dispatch()
            yield ticket
        finally:
            self.scheduler.withdraw(ticket, self._loop.time())
            self._dispatch()

    async def granted(self, ticket: Ticket) -> Lease:
        if not (ticket.lease or ticket.refusal):
            ticket.on_settled = (settled := asyncio.Event()).set
            if not any(worker.accepts_requests for worker in ticket.workers):
                self.on_need()
            await settled.wait()
        if ticket.lease:
            return ticket.lease
        raise unavailable(str(ticket.refusal), ticket.workers)

    @asynccontextmanager
    async def holding(self, workers: Iterable[Worker]) -> AsyncIterator[None]:
        """Wake these, and keep them awake for the length of the block."""
        with ExitStack() as stack:
            for worker in workers:
                ticket = Ticket(Fingerprint(), (worker,))
                await self.granted(stack.enter_context(self.submitted(ticket)))
            yield

    def needs(self) -> Iterator[Need]:
        return self.scheduler.needs(now())

    def confirm(self, lease: Lease) -> None:
        """The worker has begun to answer, so it has the prompt cached."""
        replica, prompt = lease.replica, lease.ticket.prompt
        lease.first_output = self._loop.time()
        if lease.ticket.shows_first_token:
            replica.first_token(lease, lease.first_output)
            self._dispatch()
        if lease.prefix_index is replica.prefix_index:
            if replica.tiers:
                ram, stored = replica.tiers.holdings(lease.worker, prompt, lease.predicted_tokens)
                replica.tier_tokens.update(ram=ram, shared=stored)
                replica.tiers.add(lease.worker, prompt)
            if self.shared:
                self.shared.publish(replica, prompt)

    def interrupt_all(self, why: str) -> None:
        running = (lease.ticket for replica in self.replicas.values() for lease in replica.leases)
        for ticket in [*self.queued, *running]:
            ticket.interrupt(why)

    def _dispatch(self) -> None:
        if not self.queued:
            return
        again = self.scheduler.dispatch(self._loop.time())
        if again < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_at(again, self._on_timer), again

    def _on_timer(self) -> None:
        self._timer_due = math.inf
        self._dispatch()

    def _on_stats(self, worker: Worker) -> None:
        self.replicas[worker].observe(worker.stats, now())
        model = next(iter(worker.models))
        self.scheduler.compare_paces((w for w in self.replicas if model in w.models), now())
        self._dispatch()

    def _on_change(self, worker: Worker) -> None:
        replica = self.replicas[worker]
        if replica.generation != worker.generation:
            replica.generation = worker.generation
            replica.forget()
            if self.shared:
                self.shared.forget(replica)
            for lease in list(replica.leases):
                if worker.hung:
                    lease.ticket.interrupt("it hung")
                elif worker.state is State.ASLEEP and lease.first_output is None:
                    lease.ticket.interrupt(SENT_BACK)
        self.scheduler.fail_unservable()
        self._dispatch()
