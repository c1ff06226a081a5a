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
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from engines.workers.phases import State
from gateway.routing.modes import RoutingLogic
from gateway.routing.schedulable import Schedulable
from gateway.routing.scoring import SHORT_TOKENS, Choice, Scorer, choose, load_tokens, slack_seconds
from gateway.routing.ticket import Refusal, Ticket
from gateway.routing.ttft_model import TRUSTED_SAMPLES
from gateway.routing.wait_queue import Waiter, WaitQueue
from gateway.routing.worker_load import WorkerLoad

# Two limits bound the CPU time of one pass over a queue. The pass stops after MAX_HELD_PER_PASS
# requests that can't start. It scores each request on at most MAX_FREE_CHOICES free workers.
MAX_HELD_PER_PASS = 16
MAX_FREE_CHOICES = 4
# Workers whose prefill speeds are within this factor of each other count as equally fast.
SPEED_TOLERANCE = 1.5
# A worker that seemed slow counts as fast again when it has not been measured for this long.
STALE_SECONDS = 60
# There is a queue for each set of workers. Past this many, the empty ones are dropped.
MAX_QUEUES = 1024


@dataclass(frozen=True)
class QueueLimits:
    requests: int = 4096
    body_bytes: int = 1 << 30
    wait_seconds: float = 300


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
        self._queues: dict[tuple[Schedulable, ...], WaitQueue] = {}
        self._turns = itertools.count(1)

    def add(self, load: WorkerLoad) -> None:
        self.loads[load.worker] = load

    def remove(self, worker: Schedulable) -> None:
        """Forget a worker that has no running request, and that no request waits for."""
        del self.loads[worker]
        self._queues = {key: queue for key, queue in self._queues.items() if worker not in key}

    def set_limits(self, limits: QueueLimits) -> None:
        self.limits = limits

    def submit(self, ticket: Ticket, now: float) -> None:
        """Give the request a lease if a worker is free for it. Otherwise queue it, or refuse it."""
        ticket.arrived = now
        queue = self._queue_for(ticket.workers)
        usable = _usable(queue.loads)
        may_skip_queue = not queue.waiters or _needs_little_prefill(ticket, usable, now)
        if usable and may_skip_queue and self._try_to_place(ticket, usable, now, {}):
            return
        while self._is_full_for(ticket):
            shed = self._request_to_shed(ticket)
            self._refuse(shed, Refusal.QUEUE_FULL)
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
            self._dequeue(ticket)

    def dispatch(self, now: float) -> float:
        """Give leases to the queued requests that can start. Return when to call this again."""
        while self._next_timeout() <= now:
            self._refuse(next(iter(self.queued)), Refusal.QUEUE_TIMEOUT)
        queues = [queue for queue in self._queues.values() if queue.waiters]
        next_free = min((self._serve(queue, now) for queue in queues), default=math.inf)
        return min(next_free, self._next_timeout()) if self.queued else math.inf

    def preview(self, ticket: Ticket, now: float) -> Choice | None:
        """Return where the request would go now, or None if no worker for it takes requests."""
        usable = _usable(self.loads[worker] for worker in ticket.workers)
        if not usable:
            return None
        if self._ignores_costs(ticket):
            return _choose_without_costs(ticket, usable)
        _, choice = choose(ticket, self.scorer.offers(ticket, usable, now, {}))
        return choice

    def fail_unservable(self) -> None:
        """Refuse the queued requests whose workers have all failed."""
        for workers, queue in list(self._queues.items()):
            if not any(worker.may_queue_for for worker in workers):
                for ticket in list(queue.waiters):
                    self._refuse(ticket, Refusal.WORKERS_FAILED)

    def compare_speeds(self, workers: Iterable[Schedulable], now: float) -> None:
        """Give a model's equally fast workers one TTFT predictor, so that noise favours none."""
        loads = [self.loads[worker] for worker in workers]
        models = [load.own_ttft for load in loads]
        trusted = [
            ttft
            for ttft in models
            if ttft.samples >= TRUSTED_SAMPLES and now - ttft.sampled_at < STALE_SECONDS
        ]
        most_sampled = max(models, key=lambda ttft: ttft.samples)
        fastest = min(trusted, key=lambda ttft: ttft.reference_seconds, default=most_sampled)
        limit_seconds = SPEED_TOLERANCE * fastest.reference_seconds
        for load in loads:
            is_slower = load.own_ttft in trusted and load.own_ttft.reference_seconds > limit_seconds
            load.scoring_ttft = load.own_ttft if is_slower else fastest

    def pressures(self, now: float) -> Iterator[Pressure]:
        """Yield the demand on each set of workers that may need one more started or woken."""
        for workers, queue in self._queues.items():
            if not (queue.waiters or any(worker.state is State.ASLEEP for worker in workers)):
                continue
            since = next(iter(queue.waiters)).arrived if queue.waiters else now
            usable = _usable(queue.loads)
            delay_seconds = min((_delay_seconds(load, now) for load in usable), default=0)
            queued_seconds = queue.prefill_seconds / (len(usable) or 1)
            wait_seconds = max(now - since, delay_seconds + queued_seconds)
            if queue.waiters or (wait_seconds and len(workers) > 1):
                yield Pressure(workers, since, wait_seconds)

    def _serve(self, queue: WaitQueue, now: float) -> float:
        """Start each queued request that can start, and return when a worker is next free."""
        usable = _usable(queue.loads)
        if not usable:
            return math.inf
        usable_set = set(usable)
        reserved_seconds: dict[WorkerLoad, float] = {}

        def is_free(load: WorkerLoad) -> bool:
            return load.backlog_seconds(now) + reserved_seconds.get(load, 0) <= slack_seconds(load)

        free = sorted(filter(is_free, usable), key=load_tokens)
        held: set[Waiter] = set()
        while len(held) < MAX_HELD_PER_PASS:
            waiter = next((waiter for waiter in queue.in_order() if waiter not in held), None)
            if waiter is None:
                break
            ticket = waiter.ticket
            holders = [load for load in waiter.holders if load in usable_set]
            if self._ignores_costs(ticket):
                choices = usable
            elif free:
                # While some worker is free, score a busy one only if it has part of the prompt.
                choices = list(dict.fromkeys([*free[:MAX_FREE_CHOICES], *holders]))
            else:
                choices = holders or [min(usable, key=load_tokens)]
                if not _needs_little_prefill(ticket, choices, now):
                    break
            if not self._try_to_place(ticket, choices, now, reserved_seconds):
                held.add(waiter)
            free[:MAX_FREE_CHOICES] = filter(is_free, free[:MAX_FREE_CHOICES])
        waits = (load.backlog_seconds(now) - slack_seconds(load) for load in usable)
        shortest_wait = min((seconds for seconds in waits if seconds > 0), default=math.inf)
        return now + max(shortest_wait, 1e-3)

    def _try_to_place(
        self,
        ticket: Ticket,
        loads: Sequence[WorkerLoad],
        now: float,
        reserved_seconds: dict[WorkerLoad, float],
    ) -> bool:
        """Assign the request to its best worker, and return whether that was possible.

        If that worker is busy, reserve the request's prefill time on it, so that requests further
        back in the queue expect a longer wait there.
        """
        if self._ignores_costs(ticket):
            choice = _choose_without_costs(ticket, loads)
        else:
            offer, choice = choose(ticket, self.scorer.offers(ticket, loads, now, reserved_seconds))
            if not offer.can_start_now:
                already_reserved = reserved_seconds.get(choice.load, 0)
                reserved_seconds[choice.load] = already_reserved + offer.prefill_seconds
                return False
        if choice.won_by_turn:
            choice.load.take_turn(ticket, next(self._turns))
        ticket.lease = choice.load.begin(ticket, choice.reason, now)
        self._dequeue(ticket)
        self.scorer.note_reuse(ticket.lease)
        if self.queued:
            self._queue_for(ticket.workers).note_cached(ticket, choice.load)
        ticket.on_settled()
        return True

    def _ignores_costs(self, ticket: Ticket) -> bool:
        return self._logic is RoutingLogic.ROUNDROBIN or ticket.session is not None

    def _queue_for(self, workers: tuple[Schedulable, ...]) -> WaitQueue:
        queue = self._queues.get(workers)
        if queue is None:
            if len(self._queues) >= MAX_QUEUES:
                self._queues = {key: each for key, each in self._queues.items() if each.waiters}
            queue = self._queues[workers] = WaitQueue([self.loads[worker] for worker in workers])
        return queue

    def _next_timeout(self) -> float:
        if not self.queued:
            return math.inf
        return next(iter(self.queued)).arrived + self.limits.wait_seconds

    def _is_full_for(self, ticket: Ticket) -> bool:
        return (
            len(self.queued) >= self.limits.requests
            or self._bytes_by_key.total() + ticket.body_bytes > self.limits.body_bytes
        )

    def _request_to_shed(self, newcomer: Ticket) -> Ticket:
        """Choose the request to refuse when the queue is full.

        That is the newest request of the API key with the largest share of the queue.
        """
        if len(self.queued) >= self.limits.requests:
            shares, newcomer_share = self._requests_by_key, 1
        else:
            shares, newcomer_share = self._bytes_by_key, newcomer.body_bytes
        for key_name, share in shares.most_common(1):
            if share > shares[newcomer.key_name] + newcomer_share:
                return next(each for each in reversed(self.queued) if each.key_name == key_name)
        return newcomer

    def _dequeue(self, ticket: Ticket) -> None:
        if queue := self.queued.pop(ticket, None):
            queue.remove(ticket)
            self._requests_by_key[ticket.key_name] -= 1
            self._bytes_by_key[ticket.key_name] -= ticket.body_bytes

    def _refuse(self, ticket: Ticket, refusal: Refusal) -> None:
        self._dequeue(ticket)
        ticket.refusal = refusal
        ticket.on_settled()


def _usable(loads: Iterable[WorkerLoad]) -> list[WorkerLoad]:
    """List the workers that take requests. Suspect ones are used only if there are no others."""
    accepting = [load for load in loads if load.worker.accepts_requests]
    return [load for load in accepting if not load.worker.is_suspect] or accepting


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
    queued_seconds = now - load.engine_queued_since if load.engine_queued_since else 0
    return max(load.backlog_seconds(now), queued_seconds)


def _choose_without_costs(ticket: Ticket, loads: Sequence[WorkerLoad]) -> Choice:
    """Choose by the request's session if it has one, and otherwise by round robin."""
    if ticket.session is None:
        next_in_turn = min(loads, key=lambda load: load.last_turn(ticket))
        return Choice(next_in_turn, "round-robin", won_by_turn=True)

    # With rendezvous hashing all gateways agree, and a lost worker moves only its own sessions.
    def score(load: WorkerLoad) -> int:
        return xxh3_64_intdigest(ascii((ticket.session, load.worker.identity)).encode())

    return Choice(max(loads, key=score), "session", won_by_turn=False)
