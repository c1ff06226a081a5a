"""Gives each request a lease, or keeps it in a bounded queue until a worker is free for it.

The scheduler is synchronous and is given the time, so tests and simulations run this same code.
`dispatch.py` shows the algorithm.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from engines.lifecycle.phases import State
from gateway.priority import LEVELS, Priority
from gateway.routing_logic import RoutingLogic
from gateway.scheduler.backlog import SHORT_TOKENS
from gateway.scheduler.dispatch import Dispatch
from gateway.scheduler.leases import QueueRefusal, Rank, Ticket, WorkerLoad
from gateway.scheduler.offer import Offer
from gateway.scheduler.policy import RoutingPolicy, usable
from gateway.scheduler.schedulable import Schedulable
from gateway.scheduler.ttft_model import Speed
from gateway.scheduler.wait_queue import Lane, WaitQueue

MAX_CACHED_WORKER_SETS = 1024
MIN_TIMER_SECONDS = 0.001

_RESTING_STATES = (State.ASLEEP, State.PARKED, State.STOPPED)


@dataclass(frozen=True)
class QueueLimits:
    requests: int = 4096
    wait_seconds: float = 300

    @property
    def overdue_seconds(self) -> float:
        """After this long as its lane's oldest, a request takes any rank with room in its batch."""
        return self.wait_seconds / 10


class Pressure(NamedTuple):
    """The demand on a set of workers, which decides whether one more is woken or started."""

    workers: tuple[Schedulable, ...]
    since: float
    wait_seconds: float
    is_background: bool


class Scheduler:
    def __init__(self, logic: RoutingLogic, limits: QueueLimits) -> None:
        self.limits = limits
        self.loads: dict[Schedulable, WorkerLoad] = {}
        self.policy = RoutingPolicy(logic)
        self._queue = WaitQueue()
        self.queued = self._queue.waiters
        self._worker_sets: dict[tuple[Schedulable, ...], list[WorkerLoad]] = {}
        self._last_change_at = 0.0
        # A lease has ended since the last `dispatch`, and its room belongs to the queued requests.
        self._has_freed_room = False

    def add(self, load: WorkerLoad) -> None:
        self.loads[load.worker] = load
        self._forget_idle_sets()

    def remove(self, worker: Schedulable) -> None:
        """Forget a worker that has no running request, and that no request waits for."""
        if tiers := self.loads.pop(worker).tiers:
            tiers.remove(worker)
        sets = self._worker_sets
        self._worker_sets = {workers: sets[workers] for workers in sets if worker not in workers}

    def set_limits(self, limits: QueueLimits) -> None:
        self.limits = limits

    def submit(self, ticket: Ticket, now: float) -> None:
        """Give the request a lease if a worker is free for it. Otherwise queue it, or refuse it."""
        ticket.arrived, ticket.timeout_seconds = now, self.limits.wait_seconds
        self._last_change_at, loads = now, self._loads_for(ticket.workers)
        if ranks := usable(loads, now):
            offer = self.policy.choose(ticket, ranks, now, {})
            if not offer.hold_seconds and self._may_skip_queue(offer):
                self._start(offer)
                return
        while len(self.queued) >= self.limits.requests:
            shed = self._request_to_shed(ticket)
            self._refuse(shed, QueueRefusal.QUEUE_FULL, now)
            if shed is ticket:
                return
        self._queue.add(ticket, loads)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """Remove a request from the queue, or end its lease if it has one."""
        if lease := ticket.lease:
            # `ticket` and `lease` refer to each other. Break that cycle, or the request's body
            # would stay in memory until the next garbage collection.
            ticket.lease = None
            lease.rank.end(lease, now)
            self._has_freed_room = bool(self.queued)
        elif ticket in self.queued:
            self._queue.remove(ticket, now)

    def dispatch(self, now: float) -> float:
        """Give leases to the queued requests that can start. Return when to call this again."""
        lanes, overdue_seconds = self._queue.lanes.values(), self.limits.overdue_seconds
        for lane in list(lanes):
            while lane.by_arrival and self._times_out_at(lane, now) <= now:
                self._refuse(lane.oldest, QueueRefusal.QUEUE_TIMEOUT, now)
        dispatch, self._has_freed_room = Dispatch(self._queue, self.policy, now), False
        for offer in dispatch.starts(overdue_seconds):
            self._start(offer)
        # A request can be held for longer than predicted. To avoid busy polling, retries become
        # rarer the longer no request has arrived or started.
        times = [now + max(dispatch.retry_seconds, (now - self._last_change_at) / 10)]
        for lane in lanes:
            times += lane.oldest_since + overdue_seconds, self._times_out_at(lane, now)
        return max(min((t for t in times if t > now), default=now), now + MIN_TIMER_SECONDS)

    def offer_new_workers(self, now: float) -> None:
        """Let each waiting request use the workers that were added since it arrived."""
        for ticket in list(self.queued):
            workers, before = ticket.candidates(), ticket.workers
            if workers != before and not set(workers).issubset(before):
                self._queue.remove(ticket, now)
                ticket.workers = workers
                self._queue.add(ticket, self._loads_for(workers))
                if all(lane.workers != before for lane in self._queue.lanes.values()):
                    self._worker_sets.pop(before, None)
        self._queue.restore_arrival_order()

    def fail_unservable(self, now: float) -> None:
        """Refuse the queued requests whose workers have all failed."""
        for lane in list(self._queue.lanes.values()):
            if not any(worker.may_queue_for for worker in lane.workers):
                for ticket in list(lane.by_arrival):
                    self._refuse(ticket, QueueRefusal.WORKERS_FAILED, now)

    def compare_speeds(self, workers: Iterable[Schedulable], now: float) -> None:
        Speed.compare([self.loads[worker].speed for worker in workers], now)

    def pressures(self, now: float) -> Iterator[Pressure]:
        """Yield the demand on each set of workers that may need one more started or woken."""
        for workers, loads in self._worker_sets.items():
            lanes = [lane for lane in self._queue.lanes.values() if lane.workers == workers]
            if not (lanes or any(worker.state in _RESTING_STATES for worker in workers)):
                continue
            in_use = usable(loads, now)
            # Other requests do not wait behind queued background work, so it is counted apart.
            of_people = [lane for lane in lanes if lane.priority is not Priority.BACKGROUND]
            has_people = of_people or any(worker.activity.is_serving_people for worker in workers)
            kinds = [(of_people, False)] if has_people else []
            if len(lanes) > len(of_people) or not has_people:
                kinds.append((lanes, True))
            for waiting, is_background in kinds:
                since, wait_seconds = _wait_of(waiting, in_use, now)
                if waiting or (wait_seconds and len(workers) > 1):
                    yield Pressure(workers, since, wait_seconds, is_background)

    def _times_out_at(self, lane: Lane, now: float) -> float:
        start = lane.oldest.arrived
        if lane.priority is Priority.BACKGROUND and start + self.limits.wait_seconds <= now:
            # Background work is meant to wait, so its timeout restarts whenever a background
            # request starts on one of its workers.
            start = max(start, *(rank.last_background[0] for rank in lane.ranks))
        deadline = start + self.limits.wait_seconds
        if deadline > now:
            return deadline
        awaited = (worker for worker in lane.workers if worker.may_queue_for)
        return deadline + min((worker.extra_wait_seconds(start) for worker in awaited), default=0)

    def _start(self, offer: Offer) -> None:
        ticket, self._last_change_at = offer.ticket, offer.now
        ticket.lease = self.policy.begin(offer)
        if self.queued:
            self._queue.note_start(ticket.lease)
            if ticket in self.queued:
                self._queue.remove(ticket, offer.now)
        ticket.on_settled()

    def _may_skip_queue(self, offer: Offer) -> bool:
        """Return whether the request may pass the queue, as it would hardly delay those in it."""
        if not self.queued:
            return True
        if offer.new_tokens <= SHORT_TOKENS and offer.ticket.priority is not Priority.BACKGROUND:
            return not self._has_freed_room
        return not any(
            offer.rank.load.worker in lane.workers for lane in self._queue.lanes.values()
        )

    def _loads_for(self, workers: tuple[Schedulable, ...]) -> list[WorkerLoad]:
        if workers not in self._worker_sets:
            if len(self._worker_sets) >= MAX_CACHED_WORKER_SETS:
                self._forget_idle_sets()
            self._worker_sets[workers] = [self.loads[worker] for worker in workers]
        return self._worker_sets[workers]

    def _forget_idle_sets(self) -> None:
        """Drop the cached sets of workers for which no request is waiting."""
        self._worker_sets = {lane.workers: lane.loads for lane in self._queue.lanes.values()}

    def _request_to_shed(self, newcomer: Ticket) -> Ticket:
        """Choose the request to refuse when the queue is full.

        It has the lowest priority, and is the newest request of the API key with the largest share
        of the queue at that priority. The newcomer counts as one of the queue.
        """
        lanes = self._queue.lanes.values()
        lowest = max(
            [newcomer.priority, *(lane.priority for lane in lanes)], key=LEVELS.__getitem__
        )
        # The newcomer's key is counted first, so it is the one refused if keys tie.
        shares = Counter([newcomer.key_name] if lowest is newcomer.priority else [])
        for lane in lanes:
            if lane.priority is lowest:
                shares[lane.key_name] += len(lane.by_arrival)
        key_name = max(shares, key=shares.__getitem__)
        tickets = chain([newcomer], reversed(self.queued))
        return next(
            each for each in tickets if (each.priority, each.key_name) == (lowest, key_name)
        )

    def _refuse(self, ticket: Ticket, refusal: QueueRefusal, now: float) -> None:
        self.withdraw(ticket, now)
        ticket.refusal = refusal
        ticket.on_settled()


def _wait_of(lanes: Sequence[Lane], ranks: Sequence[Rank], now: float) -> tuple[float, float]:
    """Return since when these requests have waited, and how long their wait is expected to be."""
    since = min((lane.oldest.arrived for lane in lanes), default=now)
    delay_seconds = min((_delay_seconds(rank, now) for rank in ranks), default=0)
    queued_seconds = sum(lane.prefill_seconds for lane in lanes) / (len(ranks) or 1)
    return since, max(now - since, delay_seconds + queued_seconds)


def _delay_seconds(rank: Rank, now: float) -> float:
    """Estimate how long a request that is sent to the rank now would wait inside the engine."""
    queued_since = rank.load.capacity.queued_since or now
    return max(rank.backlog.seconds(now), now - queued_since)
