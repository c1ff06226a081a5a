"""Binds requests to workers as late as it can.

An engine serves first come, first served, so a request sent to a busy one is stuck there. Held
here, it can be passed by cheaper ones, and can take whichever worker comes free. Everything is
synchronous and is handed the time, so a simulation runs this very code.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from engines.sleep.controller import Need
from engines.workers.worker import State, Worker
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.modes import RoutingLogic
from gateway.routing.scoring import SHORT_TOKENS, Scorer, choose, load, slack
from gateway.routing.ticket import Ticket
from gateway.routing.ttft_model import TRUSTED_SAMPLES
from gateway.routing.wait_queue import Waiter, WaitQueue
from gateway.routing.worker_load import WorkerLoad

# One decision weighs this many waiters and free workers, however many there are.
LOOK_AHEAD, FREE_CHOICES = 16, 4
NOISE = 1.5  # workers whose paces are within this factor count as equals
STALE_SECONDS = 60  # after which a worker that seemed slow is given another chance
MAX_LINES = 1024
_FULL = "The gateway's queue is full (max_queue, max_queue_size)"


@dataclass(frozen=True)
class Limits:
    requests: int = 4096
    bytes: int = 1 << 30
    seconds: float = 300


class Scheduler:
    def __init__(self, logic: RoutingLogic, limits: Limits) -> None:
        self.limits = limits
        self.replicas: dict[Worker, WorkerLoad] = {}
        self.scorer = Scorer()
        self.queued: dict[Ticket, WaitQueue] = {}  # by arrival
        self._counts: Counter[str] = Counter()  # by owner
        self._bytes: Counter[str] = Counter()
        self._logic = logic
        self._lines: dict[tuple[Worker, ...], WaitQueue] = {}
        self._turns = itertools.count(1)

    def submit(self, ticket: Ticket, now: float) -> None:
        """Afterwards it has a lease or a refusal, or is queued."""
        ticket.arrived, line, limits = now, self._line(ticket.workers), self.limits
        usable = _usable(line.replicas)
        may_pass = not line.waiters or _is_short(ticket.prompt, usable)
        if usable and may_pass and self._place(ticket, usable, now, {}):
            return
        while (
            len(self.queued) >= limits.requests or self._bytes.total() + ticket.size > limits.bytes
        ):
            self._refuse(loser := self._to_shed(ticket), _FULL)
            if loser is ticket:
                return
        self.queued[ticket] = line
        self._counts[ticket.owner] += 1
        self._bytes[ticket.owner] += ticket.size
        line.add(ticket)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """However far it has come."""
        if lease := ticket.lease:
            ticket.lease = None  # a cycle would keep the request's body until the next collection
            lease.replica.end(lease, now, ticket.usage)
        else:
            self._dequeue(ticket)

    def dispatch(self, now: float) -> float:
        """Release whoever can go. Return when to look again, if nothing happens before."""
        while (
            self.queued and (oldest := next(iter(self.queued))).arrived + self.limits.seconds <= now
        ):
            seconds = self.limits.seconds
            self._refuse(oldest, f"No worker took the request in {seconds:g} s, the queue_timeout")
        waiting = [line for line in self._lines.values() if line.waiters]
        again = min((self._serve(line, now) for line in waiting), default=math.inf)
        if self.queued:
            return min(again, next(iter(self.queued)).arrived + self.limits.seconds)
        return math.inf

    def favourite(self, ticket: Ticket, now: float) -> tuple[WorkerLoad, str] | None:
        """Where it would go now, and why; or None if it would have to wait for a wake."""
        if not (usable := _usable(self.replicas[worker] for worker in ticket.workers)):
            return None
        if self._is_plain(ticket):
            return _plain_choice(ticket, usable)[:2]
        offer, reason, _ = choose(ticket.prompt, self.scorer.offers(ticket, usable, now, {}))
        return offer.replica, reason

    def remove(self, worker: Worker) -> None:
        """One that has no lease, and for which nobody waits."""
        del self.replicas[worker]
        self._lines = {key: line for key, line in self._lines.items() if worker not in key}

    def fail_unservable(self) -> None:
        for workers, line in list(self._lines.items()):
            if not any(worker.may_queue_for for worker in workers):
                for ticket in list(line.waiters):
                    self._refuse(ticket, "The workers that the request waited for have failed")

    def compare_paces(self, workers: Iterable[Worker], now: float) -> None:
        """Let replicas that differ only by noise share one curve, so that they tie exactly."""
        replicas = [self.replicas[worker] for worker in workers]
        known = [
            replica.costs
            for replica in replicas
            if replica.costs.samples >= TRUSTED_SAMPLES
            and now - replica.costs.sampled_at < STALE_SECONDS
        ]
        best_known = max((replica.costs for replica in replicas), key=lambda costs: costs.samples)
        fastest = min(known, key=lambda costs: costs.pace, default=best_known)
        for replica in replicas:
            slower = replica.costs in known and replica.costs.pace > NOISE * fastest.pace
            replica.curve = replica.costs if slower else fastest

    def needs(self, now: float) -> Iterator[Need]:
        for workers, line in self._lines.items():
            if not (line.waiters or any(worker.state is State.ASLEEP for worker in workers)):
                continue
            since = next(iter(line.waiters)).arrived if line.waiters else now
            usable = _usable(line.replicas)
            delays = (max(r.backlog(now), now - (r.engine_queued_since or now)) for r in usable)
            wait = max(now - since, min(delays, default=0) + line.seconds / (len(usable) or 1))
            if line.waiters or (wait and len(workers) > 1):
                yield Need(workers, since, wait)

    def _serve(self, line: WaitQueue, now: float) -> float:
        usable = _usable(line.replicas)
        if not usable:
            return math.inf
        is_usable = set(usable).__contains__
        free = [replica for replica in usable if replica.backlog(now) <= slack(replica)]
        free.sort(key=load)
        promised: dict[WorkerLoad, float] = {}
        held: set[Waiter] = set()
        while len(held) < LOOK_AHEAD and (
            waiter := next((w for w in line.front() if w not in held), None)
        ):
            ticket, holders = waiter.ticket, list(filter(is_usable, waiter.holders))
            if self._is_plain(ticket):
                choices = usable
            elif free:
                # A worker that is busy and has none of the prompt can't beat one that is free.
                choices = list(dict.fromkeys([*free[:FREE_CHOICES], *holders]))
            elif _is_short(ticket.prompt, holders):
                choices = holders or [min(usable, key=load)]
            else:
                break
            if not self._place(ticket, choices, now, promised):
                held.add(waiter)
            head = free[:FREE_CHOICES]
            free[:FREE_CHOICES] = [
                r for r in head if r.backlog(now) + promised.get(r, 0) <= slack(r)
            ]
        waits = (replica.backlog(now) - slack(replica) for replica in usable)
        return now + max(min((wait for wait in waits if wait > 0), default=math.inf), 1e-3)

    def _place(
        self,
        ticket: Ticket,
        replicas: Sequence[WorkerLoad],
        now: float,
        promised: dict[WorkerLoad, float],
    ) -> bool:
        """Lease it the best of these, if that one is free; or else note the promise."""
        prompt = ticket.prompt
        if self._is_plain(ticket):
            replica, reason, by_turn = _plain_choice(ticket, replicas)
        else:
            offer, reason, by_turn = choose(
                prompt, self.scorer.offers(ticket, replicas, now, promised)
            )
            replica = offer.replica
            if not offer.is_free:
                promised[replica] = promised.get(replica, 0) + offer.prefill
                return False
        if by_turn:
            replica.turns[prompt.tokens > 0] = next(self._turns)
        ticket.lease = replica.begin(ticket, reason, now)
        self._dequeue(ticket)
        self.scorer.note(ticket.lease)
        if self.queued:
            self._line(ticket.workers).note_cached(ticket, replica)
        ticket.on_settled()
        return True

    def _is_plain(self, ticket: Ticket) -> bool:
        return self._logic is RoutingLogic.ROUNDROBIN or ticket.session is not None

    def _line(self, workers: tuple[Worker, ...]) -> WaitQueue:
        if not (line := self._lines.get(workers)):
            if len(self._lines) >= MAX_LINES:
                self._lines = {key: line for key, line in self._lines.items() if line.waiters}
            line = self._lines[workers] = WaitQueue([self.replicas[worker] for worker in workers])
        return line

    def _to_shed(self, newcomer: Ticket) -> Ticket:
        """The newest request of whichever key takes the most of a full queue."""
        by_count = len(self.queued) >= self.limits.requests
        shares, size = (self._counts, 1) if by_count else (self._bytes, newcomer.size)
        for owner, share in shares.most_common(1):
            if share > shares[newcomer.owner] + size:
                return next(ticket for ticket in reversed(self.queued) if ticket.owner == owner)
        return newcomer

    def _dequeue(self, ticket: Ticket) -> None:
        if line := self.queued.pop(ticket, None):
            line.remove(ticket)
            self._counts[ticket.owner] -= 1
            self._bytes[ticket.owner] -= ticket.size

    def _refuse(self, ticket: Ticket, why: str) -> None:
        self._dequeue(ticket)
        ticket.refusal = why
        ticket.on_settled()


def _usable(replicas: Iterable[WorkerLoad]) -> list[WorkerLoad]:
    open_ = [replica for replica in replicas if replica.worker.accepts_requests]
    return [replica for replica in open_ if not replica.worker.monitor.suspect] or open_


def _is_short(prompt: Fingerprint, replicas: Iterable[WorkerLoad]) -> bool:
    matched = max((replica.prefix_index.match(prompt) for replica in replicas), default=0)
    return prompt.tokens - prompt.tokens_in(matched) <= SHORT_TOKENS


def _plain_choice(ticket: Ticket, replicas: Sequence[WorkerLoad]) -> tuple[WorkerLoad, str, bool]:
    if ticket.session is None:
        return min(replicas, key=lambda r: r.turns[ticket.prompt.tokens > 0]), "round-robin", True

    def score(replica: WorkerLoad) -> int:
        """Rendezvous hashing: every gateway agrees, and a lost worker moves only its own."""
        return xxh3_64_intdigest(ascii((ticket.session, replica.worker.identity)).encode())

    return max(replicas, key=score), "session", False
