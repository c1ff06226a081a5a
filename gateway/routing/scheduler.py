"""Holds each request until a worker is free for it, and only then chooses the worker.

An engine serves requests in order of arrival, so a request sent to a busy one is stuck there. While
it is held here, cheaper requests can pass it, and it can take whichever worker comes free first.
The scheduler is synchronous and is given the time, so tests and simulations run this same code.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from engines.workers.phases import State
from gateway.routing.holds import (
    Reason,
    batch_hold,
    next_opening,
    seconds_until_free,
    takes_short_prefill,
)
from gateway.routing.modes import RoutingLogic
from gateway.routing.priority import Priority
from gateway.routing.schedulable import Schedulable
from gateway.routing.scoring import Choice, Offer, Scorer, choose, load_tokens
from gateway.routing.speed import Speed
from gateway.routing.ticket import Refusal, Ticket
from gateway.routing.wait_queue import Lane, Pass, Waiter, WaitQueue
from gateway.routing.worker_load import SHORT_TOKENS, WorkerLoad

# Two limits bound the CPU time of one pass over a queue. It looks at MAX_HELD_PER_PASS requests
# that can't start for each set of workers, and scores each on MAX_FREE_CHOICES free workers.
MAX_HELD_PER_PASS = 16
MAX_FREE_CHOICES = 4
# A worker is soon free for a request if its backlog is below this share of the request's prefill.
SOON_FREE_SHARE = 0.5
# The scheduler remembers this many of the sets of workers that requests have asked for.
MAX_WORKER_SETS = 1024
# A request is overdue when it has been the oldest of its lane for this share of the queue timeout.
OVERDUE_SHARE = 0.1
MIN_TIMER_SECONDS = 0.001


@dataclass(frozen=True)
class QueueLimits:
    requests: int = 4096
    body_bytes: int = 1 << 30
    wait_seconds: float = 300

    @property
    def overdue_seconds(self) -> float:
        return OVERDUE_SHARE * self.wait_seconds


class Pressure(NamedTuple):
    """The demand on a set of workers: since when requests have waited, and the expected wait."""

    workers: tuple[Schedulable, ...]
    since: float
    wait_seconds: float


class Scheduler:
    def __init__(self, logic: RoutingLogic, limits: QueueLimits) -> None:
        self.limits = limits
        self.loads: dict[Schedulable, WorkerLoad] = {}
        self.scorer = Scorer()
        # Maps each waiting request to its queue, in order of arrival.
        self.queued: dict[Ticket, WaitQueue] = {}
        self._requests_by_key: Counter[str] = Counter()
        self._bytes_by_key: Counter[str] = Counter()
        self._logic = logic
        # Workers that can serve the same request share one queue.
        self._queues: dict[Schedulable, WaitQueue] = {}
        self._worker_sets: dict[tuple[Schedulable, ...], list[WorkerLoad]] = {}
        self._turns = itertools.count(1)

    def add(self, load: WorkerLoad) -> None:
        self.loads[load.worker] = load
        self._queues[load.worker] = WaitQueue(self.loads)

    def remove(self, worker: Schedulable) -> None:
        """Forget a worker that has no running request, and that no request waits for."""
        del self.loads[worker], self._queues[worker]
        sets = self._worker_sets
        self._worker_sets = {workers: sets[workers] for workers in sets if worker not in workers}

    def set_limits(self, limits: QueueLimits) -> None:
        self.limits = limits

    def submit(self, ticket: Ticket, now: float) -> None:
        """Give the request a lease if a worker is free for it. Otherwise queue it, or refuse it."""
        ticket.arrived = now
        usable = _usable(self._loads_for(ticket.workers), now)
        queue = self._queues[ticket.workers[0]]
        if ticket.prompt.tokens > SHORT_TOKENS:
            ticket.arrival_gap_seconds = now - queue.last_long_arrival
            queue.last_long_arrival = now
        if usable and (not queue.waiters or self._may_skip_queue(ticket, usable, now)):
            choice, offer = self._choose(ticket, usable, now, {})
            if offer is None or offer.can_start_now:
                self._start(ticket, choice, now)
                return
        while self._is_full_for(ticket):
            shed = self._request_to_shed(ticket)
            self._refuse(shed, Refusal.QUEUE_FULL, now)
            if shed is ticket:
                return
        self.queued[ticket] = queue
        self._requests_by_key[ticket.key_name] += 1
        self._bytes_by_key[ticket.key_name] += ticket.body_bytes
        queue.add(ticket)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """Remove a request from the queue, or end its lease if it has one."""
        if lease := ticket.lease:
            # `ticket` and `lease` refer to each other. Break that cycle, or the request's body
            # would stay in memory until the next garbage collection.
            ticket.lease = None
            lease.load.end(lease, now, ticket.usage)
        else:
            self._dequeue(ticket, now)

    def dispatch(self, now: float) -> float:
        """Give leases to the queued requests that can start. Return when to call this again."""
        next_call = math.inf
        for queue in dict.fromkeys(self._queues.values()):
            if queue.waiters:
                self._refuse_timed_out(queue, now)
                self._start_overdue(queue, now)
                burst_end = self._serve(queue, now)
                next_call = min(next_call, burst_end, self._next_change(queue, now))
        return next_call

    def offer_new_workers(self, now: float) -> None:
        """Let each waiting request use the workers that were added since it arrived."""
        for ticket in list(self.queued):
            workers = ticket.candidates()
            if not set(workers).issubset(ticket.workers):
                self._loads_for(workers)
                self.queued[ticket].remove(ticket, now)
                ticket.workers = workers
                self.queued[ticket] = self._queues[workers[0]]
                self.queued[ticket].add(ticket)

    def preview(self, ticket: Ticket, now: float) -> Choice | None:
        """Return where the request would go now, or None if no worker for it takes requests."""
        usable = _usable([self.loads[worker] for worker in ticket.workers], now)
        return self._choose(ticket, usable, now, {})[0] if usable else None

    def fail_unservable(self, now: float) -> None:
        """Refuse the queued requests whose workers have all failed."""
        for queue in set(self.queued.values()):
            for lane in list(queue.lanes.values()):
                if not any(worker.may_queue_for for worker in lane.workers):
                    for ticket in list(lane.by_arrival):
                        self._refuse(ticket, Refusal.WORKERS_FAILED, now)

    def compare_speeds(self, workers: Iterable[Schedulable], now: float) -> None:
        Speed.compare([self.loads[worker].speed for worker in workers], now)

    def pressures(self, now: float) -> Iterator[Pressure]:
        """Yield the demand on each set of workers that may need one more started or woken."""
        for workers, loads in self._worker_sets.items():
            queue = self._queues[workers[0]]
            lanes = [lane for lane in queue.lanes.values() if lane.workers == workers]
            if not (lanes or any(worker.state is State.ASLEEP for worker in workers)):
                continue
            since = min((lane.oldest.ticket.arrived for lane in lanes), default=now)
            usable = _usable(loads, now)
            delay_seconds = min((_delay_seconds(load, now) for load in usable), default=0)
            queued_seconds = sum(lane.prefill_seconds for lane in lanes) / (len(usable) or 1)
            wait_seconds = max(now - since, delay_seconds + queued_seconds)
            if lanes or (wait_seconds and len(workers) > 1):
                yield Pressure(workers, since, wait_seconds)

    def _refuse_timed_out(self, queue: WaitQueue, now: float) -> None:
        for lane in list(queue.lanes.values()):
            while lane.by_arrival and self._times_out_at(queue, lane) <= now:
                self._refuse(lane.oldest.ticket, Refusal.QUEUE_TIMEOUT, now)

    def _times_out_at(self, queue: WaitQueue, lane: Lane) -> float:
        return queue.timeout_start(lane.oldest.ticket) + self.limits.wait_seconds

    def _start_overdue(self, queue: WaitQueue, now: float) -> None:
        """Start each overdue request on its best worker that has a place in its batch."""
        for lane in sorted(queue.lanes.values(), key=attrgetter("oldest_since")):
            if not queue.is_overdue(lane, self.limits.overdue_seconds, now):
                continue
            if loads := [load for load in _usable(lane.loads, now) if not batch_hold(load)]:
                ticket = lane.oldest.ticket
                self._start(ticket, self._choose(ticket, loads, now, {})[0], now)

    def _serve(self, queue: WaitQueue, now: float) -> float:
        """Start each queued request that can start, in the queue's order."""
        # A request that waits for a worker reserves its prefill time there, so that the requests
        # behind it expect a longer wait.
        reserved_seconds: dict[WorkerLoad, float] = {}
        held: Counter[tuple[tuple[Schedulable, ...], bool]] = Counter()
        burst_end = math.inf
        walk = Pass(queue)
        for waiter in walk:
            ticket = waiter.ticket
            group = ticket.workers, waiter.is_deferred
            loads = []
            if held[group] < MAX_HELD_PER_PASS:
                loads = self._loads_to_score(waiter, reserved_seconds, now)
            if not loads:
                walk.skip_lane()
                continue
            choice, offer = self._choose(ticket, loads, now, reserved_seconds)
            if offer is None or offer.hold is None:
                self._start(ticket, choice, now)
                continue
            held[group] += 1
            if offer.hold.reason is Reason.CONVERSATIONS and not waiter.is_deferred:
                queue.defer(waiter)
            elif offer.hold.reason in (Reason.CONVERSATIONS, Reason.BACKGROUND):
                walk.skip_lane()
            else:
                reserved = reserved_seconds.get(choice.load, 0)
                reserved_seconds[choice.load] = reserved + offer.prefill_seconds
            if offer.hold.reason is Reason.BURST:
                burst_end = min(burst_end, now + max(MIN_TIMER_SECONDS, offer.hold.seconds))
        return burst_end

    def _loads_to_score(
        self, waiter: Waiter, reserved_seconds: dict[WorkerLoad, float], now: float
    ) -> list[WorkerLoad]:
        """List the workers worth scoring for a request. It is empty if none could take it now."""
        usable = _usable(waiter.lane.loads, now)
        if self._ignores_costs(waiter.ticket):
            return usable
        with_room = [load for load in usable if not batch_hold(load)]
        if with_room and waiter.lane.priority is Priority.BACKGROUND:
            return usable
        free = [
            load
            for load in with_room
            if seconds_until_free(load, now) + reserved_seconds.get(load, 0) <= 0
        ]
        if not free:
            free = list(filter(takes_short_prefill, with_room))
            if not (free and _needs_little_prefill(waiter.ticket, waiter.holders or free[:1], now)):
                return []
        if waiter.is_deferred:
            return usable
        # A busy worker is worth waiting for only if it has part of the prompt, or is soon free.
        soon_seconds = SOON_FREE_SHARE * waiter.prefill_seconds
        soon_free = [load for load in with_room if load.backlog.seconds(now) < soon_seconds]
        candidates = sorted(dict.fromkeys(free + soon_free), key=load_tokens)[:MAX_FREE_CHOICES]
        holders = [load for load in waiter.holders if load in usable]
        return list(dict.fromkeys(candidates + holders))

    def _next_change(self, queue: WaitQueue, now: float) -> float:
        """Return the next time at which a request could start or time out with no other event."""
        if not queue.waiters:
            return math.inf
        loads = [self.loads[worker] for worker, each in self._queues.items() if each is queue]
        times = [next_opening(load, now) for load in loads]
        for lane in queue.lanes.values():
            times.append(lane.oldest_since + self.limits.overdue_seconds)
            times.append(self._times_out_at(queue, lane))
        return max(now + MIN_TIMER_SECONDS, min(time for time in times if time > now))

    def _choose(
        self,
        ticket: Ticket,
        loads: Sequence[WorkerLoad],
        now: float,
        reserved_seconds: dict[WorkerLoad, float],
    ) -> tuple[Choice, Offer | None]:
        """Return the best worker and its offer. There is no offer if the policy ignores costs."""
        if ticket.session is not None:
            return _choose_by_session(ticket, loads), None
        if self._logic is RoutingLogic.ROUNDROBIN:
            next_in_turn = min(loads, key=lambda load: load.last_turn(ticket))
            return Choice(next_in_turn, "round-robin", won_by_turn=True), None
        if self._logic is RoutingLogic.LEASTREQUESTS:
            least_busy = min(loads, key=lambda load: (len(load.leases), load.last_turn(ticket)))
            return Choice(least_busy, "least-loaded", won_by_turn=True), None
        offer, choice = choose(ticket, self.scorer.offers(ticket, loads, now, reserved_seconds))
        return choice, offer

    def _start(self, ticket: Ticket, choice: Choice, now: float) -> None:
        if choice.won_by_turn:
            choice.load.take_turn(ticket, next(self._turns))
        lease = ticket.lease = choice.load.begin(ticket, choice.reason, now)
        self.scorer.note_reuse(lease)
        if self.queued:
            self._dequeue(ticket, now)
            self._queues[lease.worker].note_start(lease)
        ticket.on_settled()

    def _may_skip_queue(self, ticket: Ticket, loads: Sequence[WorkerLoad], now: float) -> bool:
        if self._ignores_costs(ticket):
            return True
        is_background = ticket.priority is Priority.BACKGROUND
        return not is_background and _needs_little_prefill(ticket, loads, now)

    def _ignores_costs(self, ticket: Ticket) -> bool:
        is_plain = self._logic in (RoutingLogic.ROUNDROBIN, RoutingLogic.LEASTREQUESTS)
        return is_plain or ticket.session is not None

    def _loads_for(self, workers: tuple[Schedulable, ...]) -> list[WorkerLoad]:
        """Return the workers' loads, and make sure that these workers share one queue."""
        if loads := self._worker_sets.get(workers):
            return loads
        if len(self._worker_sets) >= MAX_WORKER_SETS:
            awaited = {ticket.workers for ticket in self.queued}
            self._worker_sets = {each: self._worker_sets[each] for each in awaited}
        queue, *others = dict.fromkeys(self._queues[worker] for worker in workers)
        for worker, old_queue in self._queues.items():
            if old_queue in others:
                self._queues[worker] = queue
        for ticket, old_queue in self.queued.items():
            if old_queue in others:
                self.queued[ticket] = queue
                queue.add(ticket)
        loads = self._worker_sets[workers] = [self.loads[worker] for worker in workers]
        return loads

    def _is_full_for(self, ticket: Ticket) -> bool:
        return (
            len(self.queued) >= self.limits.requests
            or self._bytes_by_key.total() + ticket.body_bytes > self.limits.body_bytes
        )

    def _request_to_shed(self, newcomer: Ticket) -> Ticket:
        """Choose the request to refuse when the queue is full.

        That is the newest background request if the newcomer has a higher priority, and otherwise
        the newest request of the API key with the largest share of the queue.
        """
        if newcomer.priority is not Priority.BACKGROUND:
            for ticket in reversed(self.queued):
                if ticket.priority is Priority.BACKGROUND:
                    return ticket
        if len(self.queued) >= self.limits.requests:
            shares, newcomer_share = self._requests_by_key, 1
        else:
            shares, newcomer_share = self._bytes_by_key, newcomer.body_bytes
        for key_name, share in shares.most_common(1):
            if share > shares[newcomer.key_name] + newcomer_share:
                return next(each for each in reversed(self.queued) if each.key_name == key_name)
        return newcomer

    def _dequeue(self, ticket: Ticket, now: float) -> None:
        if queue := self.queued.pop(ticket, None):
            queue.remove(ticket, now)
            self._requests_by_key[ticket.key_name] -= 1
            self._bytes_by_key[ticket.key_name] -= ticket.body_bytes

    def _refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        self._dequeue(ticket, now)
        ticket.refusal = refusal
        ticket.on_settled()


def _usable(loads: Iterable[WorkerLoad], now: float) -> list[WorkerLoad]:
    """List the workers that take requests. Suspects and outliers are used only as a last resort."""
    accepting = [load for load in loads if load.worker.accepts_requests]
    sound = [
        load
        for load in accepting
        if not load.worker.is_suspect and load.outcomes.next_trial_at <= now
    ]
    return sound or accepting


def _needs_little_prefill(ticket: Ticket, loads: Iterable[WorkerLoad], now: float) -> bool:
    """Return whether one of these workers has most of the prompt, on its GPU or in a KV tier."""
    prompt = ticket.prompt
    for load in loads:
        gpu_tokens = prompt.tokens_in(load.prefix_index.match(prompt))
        uncached_tokens = prompt.tokens - gpu_tokens
        if uncached_tokens <= SHORT_TOKENS:
            return True
        if load.plan_loads(ticket, gpu_tokens, now).is_most_of(uncached_tokens):
            return True
    return False


def _delay_seconds(load: WorkerLoad, now: float) -> float:
    """Estimate how long a request that is sent to the worker now would wait inside the engine."""
    queued_since = load.capacity.queued_since or now
    return max(load.backlog.seconds(now), now - queued_since)


def _choose_by_session(ticket: Ticket, loads: Sequence[WorkerLoad]) -> Choice:
    # With rendezvous hashing all gateways agree, and a lost worker moves only its own sessions.
    def score(load: WorkerLoad) -> int:
        return xxh3_64_intdigest(ascii((ticket.session, load.worker.identity)).encode())

    return Choice(max(loads, key=score), "session", won_by_turn=False)
