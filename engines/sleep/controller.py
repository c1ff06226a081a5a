"""Decides who is awake. It alone asks workers to start, drain, sleep, wake or restart.

Each review works everything out afresh from the workers and the waiting requests, in one
synchronous step. So there is no order of events in which a waiter can be forgotten.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from engines.sleep.gpu_memory import GpuMemory, gpus_of, holds_memory
from engines.tasks import now, until_set
from engines.workers.worker import State, Wish, Worker

REVIEW_SECONDS = 0.05
STALLED_SECONDS = 1.0
# A busy model keeps a contested GPU for this many times what a swap costs.
TURN_FACTOR = 5
MIN_TURN_SECONDS, MAX_TURN_SECONDS = 2.0, 30.0


@dataclass(frozen=True)
class Need:
    """Requests that are waiting for any of these workers."""

    workers: Sequence[Worker]
    since: float
    wait: float  # how long the open ones would keep them waiting


@dataclass(frozen=True)
class _Claim:
    worker: Worker
    since: float
    may_evict: bool


class Peers:
    """The other gateways in front of the same engines. Here there are none."""

    def __init__(self, leads: bool = True) -> None:
        self.leads = leads

    def may_idle(self, worker: Worker) -> bool:
        """Whether this gateway is the one to put it to sleep for idleness."""
        return self.leads

    def have_closed(self, worker: Worker) -> bool:
        """Whether another is putting it to sleep, or waking it."""
        return False

    def are_waking(self, worker: Worker) -> bool:
        return False

    def have_let_go(self, worker: Worker) -> bool:
        """Whether they have heard that it is to sleep, and have no request left on it."""
        return True


class SleepController:
    def __init__(
        self, workers: Sequence[Worker], needs: Callable[[], Iterable[Need]], room: GpuMemory
    ) -> None:
        """`workers` may change. Subscribe `review_soon` to each."""
        self.peers = Peers()
        self.bound_for_sleep: set[Worker] = set()
        self._workers = workers
        self._needs = needs
        self._room = room
        self._manual_sleeps: dict[Worker, int | None] = {}  # by hand, with the level
        self._idled: set[Worker] = set()
        self._prompted = asyncio.Event()

    def review_soon(self, _changed: Worker | None = None) -> None:
        self._prompted.set()

    async def run(self) -> None:
        while True:
            self._review()
            await until_set(self._prompted, REVIEW_SECONDS)

    async def sleep(self, worker: Worker, level: int | None = None) -> bool:
        """Drain it and put it to sleep. False if it failed meanwhile."""
        incarnation = worker.incarnation
        self._manual_sleeps[worker] = level
        self.review_soon()
        try:
            while worker in self._manual_sleeps:
                await asyncio.sleep(REVIEW_SECONDS / 5)
        finally:
            self._manual_sleeps.pop(worker, None)
        return worker.incarnation == incarnation

    def _review(self) -> None:
        for worker in self._workers:
            if worker.state is State.ASLEEP:
                self._room.after_sleep(worker)
            if not (worker.is_up or worker.state is State.WAKING):
                self._manual_sleeps.pop(worker, None)
                self.bound_for_sleep.discard(worker)
        self._idled.intersection_update(self._workers)
        needs = list(self._needs())
        wanted = {worker for need in needs for worker in need.workers}
        evicted = self._admit(self._claims(needs), wanted)
        for worker in self._workers:
            if worker.is_up and worker.wish in (Wish.SERVE, Wish.DRAIN):
                self._direct(worker, evicted.get(worker), worker in wanted)

    def _claims(self, needs: Iterable[Need]) -> list[_Claim]:
        """Who should come up, the longest awaited first."""
        claims = [claim for need in needs if (claim := self._claim_for(need))]
        down = list(filter(_can_rise, self._workers))
        for worker in down:
            if worker.state is State.STARTING:
                # A restart takes minutes, so it evicts nobody until a request asks for it.
                claims.append(_Claim(worker, worker.state_since, worker.up_since is None))
            elif worker.activity.in_flight and now() - worker.state_since > STALLED_SECONDS:
                claims.append(_Claim(worker, worker.state_since, may_evict=True))
        if spare := next(filter(self._is_below_floor, down), None):
            claims.append(_Claim(spare, spare.state_since, may_evict=False))
        return sorted(claims, key=lambda claim: (not claim.may_evict, claim.since))

    def _claim_for(self, need: Need) -> _Claim | None:
        if any(map(_is_waking, need.workers)):
            return None  # all who wait share that wake
        candidates = [w for w in need.workers if _can_rise(w) and not w.is_drained]
        served = any(worker.accepts_requests for worker in need.workers)
        if served:
            candidates = [worker for worker in candidates if _beats_queueing(worker, need)]
        if not candidates:
            return None
        best = min(candidates, key=self._reluctance)
        # Counting from its own eviction puts it behind whoever it was evicted for.
        return _Claim(best, max(need.since, best.state_since), may_evict=not served)

    def _reluctance(self, worker: Worker) -> tuple[float, ...]:
        obstacle = self._room.obstacle(worker)
        return (
            bool(obstacle and not obstacle[1]),  # nobody that we could evict has the memory
            worker.failed_wakes,
            worker.state is State.STARTING,
            bool(obstacle),
            worker.sleeper.wake_seconds,
        )

    def _admit(self, claims: Iterable[_Claim], wanted: set[Worker]) -> dict[Worker, Worker]:
        """Let in those who have room. Return who must leave, and for whom."""
        evicted: dict[Worker, Worker] = {}
        promised: set[str] = set()  # GPUs on which later claims must wait
        for claim in claims:
            worker, gpus = claim.worker, set(gpus_of(claim.worker))
            if gpus & promised or not _can_rise(worker) or self.peers.are_waking(worker):
                continue
            if not (obstacle := self._room.obstacle(worker)):
                if self._room.is_quiet(worker):
                    self._idled.discard(worker)
                    worker.ask(Wish.SERVE)
                promised |= gpus
                continue
            why, neighbours = obstacle
            worker.ask(Wish.SLEEP, why)
            movable = [other for other in neighbours if other.can_sleep or not other.is_up]
            if claim.may_evict and movable:
                promised |= gpus
                victim = min(movable, key=_last_use)
                if (victim.is_up and victim.wish is Wish.DRAIN) or _has_had_its_turn(
                    victim, worker, victim in wanted
                ):
                    evicted[victim] = worker
        return evicted

    def _direct(self, worker: Worker, successor: Worker | None, wanted: bool) -> None:
        """What a worker that is up should do next."""
        then, level = Wish.SLEEP, self._manual_sleeps.get(worker)
        if worker.restart_reason:
            then, why = Wish.RESTART, f"restarting {worker.restart_reason}"
        elif worker in self._manual_sleeps:
            why = "as asked"
        elif successor:
            why = f"to make room for {successor.name}"
        elif not wanted and self._is_idle(worker) and self._room.is_quiet(worker):
            why = "for want of requests"
            self._idled.add(worker)
        else:
            self.bound_for_sleep.discard(worker)
            if worker.is_drained or self.peers.have_closed(worker):
                worker.ask(Wish.DRAIN, "as asked" if worker.is_drained else "for another gateway")
            else:
                worker.ask(Wish.SERVE)
            return
        self.bound_for_sleep.add(worker)
        vacated = not worker.activity.in_flight and self.peers.have_let_go(worker)
        if not (vacated and self._room.is_quiet(worker)):
            worker.ask(Wish.DRAIN, why)
        else:
            self._room.before_sleep(worker)
            worker.ask(then, why, level)

    def _is_idle(self, worker: Worker) -> bool:
        policy, activity = worker.sleep_policy, worker.activity
        return (
            policy.idle_seconds is not None
            and self.peers.may_idle(worker)
            and worker.can_sleep
            and not activity.in_flight
            and now() - activity.last_used >= policy.idle_seconds
            and sum(w.accepts_requests for w in self._replicas(worker) if w is not worker)
            >= policy.min_awake
        )

    def _is_below_floor(self, worker: Worker) -> bool:
        """One that was put to sleep on purpose stays so."""
        floor = worker.sleep_policy.min_awake
        if not floor or worker not in self._idled:
            return False
        return (
            sum(other.accepts_requests or _is_waking(other) for other in self._replicas(worker))
            < floor
        )

    def _replicas(self, worker: Worker) -> Iterator[Worker]:
        model = next(iter(worker.models), None)
        return (other for other in self._workers if model in other.models)


def _can_rise(worker: Worker) -> bool:
    return not holds_memory(worker) and worker.state in (State.ASLEEP, State.STARTING)


def _is_waking(worker: Worker) -> bool:
    return worker.wish is Wish.SERVE and worker.state in (State.ASLEEP, State.WAKING)


def _beats_queueing(worker: Worker, need: Need) -> bool:
    return (
        worker.state is State.ASLEEP
        and worker.sleeper.wake_seconds < need.wait
        and now() - worker.state_since >= worker.sleep_policy.min_sleep_seconds
    )


def _last_use(worker: Worker) -> tuple[bool, float, float]:
    used = now() if worker.activity.in_flight else worker.activity.last_used
    return worker.wish is Wish.SERVE, used, worker.up_since or 0


def _has_had_its_turn(worker: Worker, successor: Worker, wanted: bool) -> bool:
    if not worker.is_up or worker.up_since is None:
        return False
    swap = worker.sleeper.sleep_seconds + successor.sleeper.wake_seconds
    turn = min(max(TURN_FACTOR * swap, MIN_TURN_SECONDS), MAX_TURN_SECONDS)
    # A client that waits for each reply leaves gaps, and a gap is not the end of its batch.
    busy = wanted or worker.activity.in_flight
    paused = not busy and now() - worker.activity.last_used >= turn / TURN_FACTOR
    return paused or now() - worker.up_since >= turn
