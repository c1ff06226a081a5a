"""Runs the scheduler on the event loop: tells it of the workers, and lets requests await it."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from engines.cache.remote_tier import tier_state_of
from engines.lifecycle.phases import Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.traffic import Need
from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import now
from gateway.errors import Interruption, Requeued, WorkerHung, unavailable
from gateway.priority import Priority
from gateway.request.fingerprint import Fingerprint
from gateway.scheduler.leases import Lease, QueueRefusal, Ticket, WorkerLoad
from gateway.scheduler.outcomes import Outcomes
from gateway.scheduler.redis_index import RedisIndex
from gateway.scheduler.scheduler import Scheduler
from gateway.scheduler.tier_index import TierIndex

log = logging.getLogger(__name__)

_REFUSAL_MESSAGES = {
    QueueRefusal.QUEUE_FULL: "The gateway's queue is full (max_queue)",
    QueueRefusal.QUEUE_TIMEOUT: "No worker took the request in {seconds:g} s, the queue_timeout",
    QueueRefusal.WORKERS_FAILED: "The workers that the request waited for have failed",
}


class Outliers:
    """Compares a worker's failures with its peers', and takes it out of use if they stand out."""

    def __init__(self, workers: WorkerPool, scheduler: Scheduler) -> None:
        self._workers = workers
        self._loads = scheduler.loads

    def doubts(self, lease: Lease, status: int) -> bool:
        """Return whether a request that its worker refused should be tried on a peer."""
        loads = self._loads
        peers = [
            loads[peer].outcomes
            for peer in lease.ticket.workers
            if peer is not lease.worker and peer.accepts_requests and peer in loads
        ]
        return bool(peers) and lease.load.outcomes.is_doubted(status, peers)

    def blame(self, worker: Worker, outcomes: Outcomes, cause: str) -> None:
        """Count a failure against the worker, since a peer has served the same request.

        `outcomes` is the worker's record at the time of the failure. If a crash has replaced that
        record since, the failure is not counted.
        """
        load = self._loads.get(worker)
        if not load or load.outcomes is not outcomes:
            return
        peers = [
            self._loads[peer].outcomes
            for peer in self._workers.same_model_as(worker)
            if peer is not worker and peer.is_available
        ]
        was_in_use = load.outcomes.outlier_cause is None
        load.outcomes.blame(cause, peers, now())
        if was_in_use and load.outcomes.outlier_cause:
            log.warning(
                "%s is taken out: it fails requests that others serve (%s)", worker.name, cause
            )

    def without_failing(self, workers: tuple[Worker, ...]) -> tuple[Worker, ...]:
        """Leave out the workers whose last reply was an error, unless no awake one would remain."""
        sound = tuple(w for w in workers if not self._loads[w].outcomes.last_was_an_error)
        return sound if any(worker.accepts_requests for worker in sound) else workers


class Router(WorkerListener):
    def __init__(
        self,
        workers: WorkerPool,
        scheduler: Scheduler,
        *,
        redis_index: RedisIndex | None = None,
        on_need: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_need` is called when a request starts to wait and no worker is ready for it.

        It lets the worker controller wake a worker at once.
        """
        self.scheduler = scheduler
        self.outliers = Outliers(workers, scheduler)
        self.redis_index = redis_index
        self._workers = workers
        self._on_need = on_need
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._is_pass_imminent = False
        workers.subscribe(self)

    @property
    def queued_requests(self) -> int:
        return len(self.scheduler.queued)

    def waits_by_priority(self) -> dict[Priority, list[float]]:
        """Return how many seconds each queued request has waited so far, the longest first."""
        waits: dict[Priority, list[float]] = {priority: [] for priority in Priority}
        time = now()
        for ticket in self.scheduler.queued:
            waits[ticket.priority].append(time - ticket.arrived)
        return waits

    def load_of(self, worker: Worker) -> WorkerLoad:
        return self.scheduler.loads[worker]

    def submit(self, ticket: Ticket) -> None:
        """Start, queue or refuse the request. The caller must later call `withdraw` in every case.

        A worker is chosen and its load is counted in one synchronous step, so every request of a
        burst sees the load of those before it.
        """
        self.scheduler.submit(ticket, self._loop.time())
        self._dispatch_soon()

    def withdraw(self, ticket: Ticket) -> None:
        self.scheduler.withdraw(ticket, self._loop.time())
        self._dispatch_soon()

    @contextmanager
    def submitted(self, ticket: Ticket) -> Iterator[Ticket]:
        try:
            self.submit(ticket)
            yield ticket
        finally:
            self.withdraw(ticket)

    async def granted(self, ticket: Ticket) -> Lease:
        """Wait until a submitted request has a lease. Raise Unavailable if it is refused."""
        if not (ticket.lease or ticket.refusal):
            settled = asyncio.Event()
            ticket.on_settled = settled.set
            if not any(worker.accepts_requests for worker in ticket.workers):
                self._on_need()
            await settled.wait()
        if ticket.lease:
            return ticket.lease
        assert ticket.refusal
        seconds = self.scheduler.limits.wait_seconds
        message = _REFUSAL_MESSAGES[ticket.refusal].format(seconds=seconds)
        raise unavailable(message, cast(Sequence[Worker], ticket.workers))

    def note_first_output(self, lease: Lease) -> None:
        """Record that the worker has begun to answer, and so has the prompt in its cache."""
        load, prompt = lease.load, lease.prompt
        lease.rank.note_first_output(lease, self._loop.time())
        if lease.ticket.shows_first_token:
            self._dispatch_soon()
        has_lost_cache = lease.cache is not lease.rank.cache
        if has_lost_cache:
            return
        if load.tiers and not lease.ticket.bypasses_tiers:
            load.tiers.add(lease.worker, prompt, lease.predicted_cached_tokens, lease.tier_plan)
        if self.redis_index and len(load.ranks) == 1:
            self.redis_index.publish(load, prompt)

    async def recall(self, prompt: Fingerprint, workers: Sequence[Worker]) -> None:
        """Learn from Redis which of these workers got this prompt's prefix from other gateways."""
        if self.redis_index and len(workers) > 1:
            await self.redis_index.recall(prompt, [self.load_of(worker) for worker in workers])

    def needs(self) -> Iterator[Need]:
        """Tell the worker controller which workers the waiting requests could use."""
        for workers, since, wait_seconds, is_background in self.scheduler.pressures(now()):
            yield Need(cast(Sequence[Worker], workers), since, wait_seconds, is_background)

    def requeue_waiters_of(self, worker: Worker) -> None:
        """Take the requests that wait for this worker out of the queue, to be routed afresh."""
        for ticket in [ticket for ticket in self.scheduler.queued if worker in ticket.workers]:
            ticket.interrupt(Requeued)

    def has_requests_for(self, worker: Worker) -> bool:
        if worker.activity.in_flight:
            return True
        return any(worker in ticket.workers for ticket in self.scheduler.queued)

    def interrupt_all(self, interruption: type[Interruption]) -> None:
        running = [lease.ticket for load in self.scheduler.loads.values() for lease in load.leases]
        for ticket in [*self.scheduler.queued, *running]:
            ticket.interrupt(interruption)

    def worker_added(self, worker: Worker) -> None:
        load = WorkerLoad(worker, self._tier_index_for(worker))
        self.scheduler.add(load)
        # Redis may still describe the cache of an earlier launched worker of the same name.
        if self.redis_index and worker.launch:
            self.redis_index.forget(load)

    def worker_changed(self, worker: Worker) -> None:
        self.scheduler.fail_unservable(self._loop.time())
        if self.scheduler.queued:
            # Wait one turn of the loop, because the listener that updates each model's list of
            # workers gets this event after the router.
            self._loop.call_soon(self._offer_new_workers)
        self._dispatch_soon()

    def worker_probed(self, worker: Worker) -> None:
        self.load_of(worker).observe(worker.stats, now())
        self.scheduler.compare_speeds(self._workers.same_model_as(worker), now())
        self._dispatch_soon()

    def worker_lost_cache(self, worker: Worker) -> None:
        load = self.load_of(worker)
        load.forget_cache()
        # The engine may have been restarted, so its earlier failures no longer count.
        load.outcomes = Outcomes()
        if self.redis_index:
            self.redis_index.forget(load)
        for lease in list(load.leases):
            if worker.phase is Phase.HUNG:
                lease.ticket.interrupt(WorkerHung)
            elif worker.phase is Phase.ASLEEP and lease.first_output_at is None:
                lease.ticket.interrupt(Requeued)

    def worker_removed(self, worker: Worker) -> None:
        self.scheduler.remove(worker)

    def _tier_index_for(self, worker: Worker) -> TierIndex | None:
        """Return the index of the prompts in the worker's KV tiers. A model's workers share one."""
        tier, same_bucket = tier_state_of(worker), None
        if tier is None:
            return None
        for replica in self._workers.same_model_as(worker):
            if index := replica is not worker and self.load_of(replica).tiers:
                if index.tier is tier:
                    return index
                if replica.host != worker.host and index.tier.shared == tier.shared == "s3":
                    same_bucket = index
        return TierIndex(tier, same_bucket)

    def _offer_new_workers(self) -> None:
        self.scheduler.offer_new_workers(self._loop.time())
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        """All the events of one turn of the event loop share one pass over the queue.

        With a pass for each event, a busy gateway would fall further and further behind.
        """
        if self.scheduler.queued and not self._is_pass_imminent:
            self._is_pass_imminent = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_pass_imminent = False
        if self._timer:
            self._timer.cancel()
        if self.scheduler.queued:
            due = self.scheduler.dispatch(self._loop.time())
            self._timer = self._loop.call_at(due, self._dispatch_soon) if due < math.inf else None


def worker_of(lease: Lease) -> Worker:
    """Return the lease's worker as a `Worker`. The scheduler types it only as `Schedulable`."""
    return cast(Worker, lease.worker)
