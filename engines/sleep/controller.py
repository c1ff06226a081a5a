"""Decides which workers are awake. Only this controller sets a worker's desired state.

Each review works everything out afresh from the workers and the waiting requests, in one
synchronous step. So there is no order of events in which a waiting request is forgotten.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from engines.sleep.gpu_memory import GpuMemory, is_parked
from engines.sleep.peers import Peers
from engines.tasks import now, until_set
from engines.workers.phases import AWAKE, RUNNING, DesiredState, Phase
from engines.workers.pool import WorkerPool
from engines.workers.worker import Worker, WorkerListener

REVIEW_SECONDS = 0.05
# An engine that somebody else put to sleep is woken if requests have been stuck on it this long.
STUCK_SECONDS = 1.0
# When models take turns on a GPU, a busy one's turn is this many times as long as it takes to put
# that model to sleep and wake the next, within the limits below.
TURN_FACTOR = 5
MIN_TURN_SECONDS = 2.0
MAX_TURN_SECONDS = 30.0

_BY_OPERATOR = "by an operator"


@dataclass(frozen=True)
class Need:
    """A group of waiting requests, and the workers of which any one could serve them."""

    workers: Sequence[Worker]
    since: float
    # How long the requests would wait if no further worker were started or woken.
    wait_seconds: float


@dataclass(frozen=True)
class _Claim:
    """A request to start or wake a worker.

    With `may_evict`, other workers can be put to sleep to free GPU memory for it.
    """

    worker: Worker
    since: float
    may_evict: bool


class SleepController(WorkerListener):
    def __init__(
        self,
        workers: WorkerPool,
        needs: Callable[[], Iterable[Need]],
        gpu_memory: GpuMemory,
        peers: Peers,
        review_wanted: asyncio.Event,
    ) -> None:
        """Setting the event `review_wanted` makes the controller review the workers at once."""
        self._workers = workers
        self._needs = needs
        self._gpu_memory = gpu_memory
        self._peers = peers
        self._review_wanted = review_wanted
        # Maps each worker that an operator is putting to sleep to the sleep level asked for.
        self._manual_sleeps: dict[Worker, int | None] = {}
        # Maps each worker that an operator has asked to restart to its process counter at that
        # time. The restart is done once that counter, `Worker.incarnation`, has advanced.
        self._manual_restarts: dict[Worker, int] = {}
        self._idle_sleepers: set[Worker] = set()
        self._held: set[Worker] = set()
        # These workers are being drained, or are falling asleep. Each has the state it is to reach.
        self._leaving: dict[Worker, DesiredState] = {}
        workers.subscribe(self)

    async def run(self) -> None:
        while True:
            if self._needs_memory_reading():
                await self._gpu_memory.refresh()
            self._review()
            await until_set(self._review_wanted, REVIEW_SECONDS)

    async def sleep(self, worker: Worker, level: int | None = None) -> bool:
        """Drain the worker and put it to sleep. Return False if it failed meanwhile."""
        incarnation = worker.incarnation
        self._manual_sleeps[worker] = level
        self._review_wanted.set()
        try:
            while worker.phase in RUNNING - {Phase.ASLEEP} and worker in self._manual_sleeps:
                await asyncio.sleep(REVIEW_SECONDS / 5)
        finally:
            self._manual_sleeps.pop(worker, None)
        return worker.incarnation == incarnation

    def restart(self, worker: Worker) -> None:
        """Restart a launched worker, once it is awake and its requests have ended."""
        if worker.phase is Phase.BACKING_OFF:
            _desire(worker, DesiredState.RESTARTED)
        if worker.phase in RUNNING:
            self._manual_restarts[worker] = worker.incarnation
            self._review_wanted.set()

    def is_putting_to_sleep(self, worker: Worker) -> bool:
        return self._leaving.get(worker) is DesiredState.PARKED

    def set_drained(self, worker: Worker, drained: bool) -> None:
        """Take the worker out of rotation for an operator, or put it back."""
        worker.set_desired(replace(worker.desired, drained_by_operator=drained))

    def hold(self, workers: Iterable[Worker]) -> None:
        """Make new requests wait for these workers, and no longer for those of an earlier call."""
        self._held = set(workers)

    def take_control_of_idle_sleep(self) -> None:
        """Put idle workers to sleep from now on, as the process that did so has left."""
        self._peers.take_control_of_idle_sleep()

    def set_awaited(self, worker: Worker, awaited: bool) -> None:
        """Set whether requests can queue for a worker that a reload of the settings is starting."""
        worker.set_desired(replace(worker.desired, awaited_by_reload=awaited))

    def worker_added(self, worker: Worker) -> None:
        self._review_wanted.set()

    def worker_changed(self, worker: Worker) -> None:
        if worker.phase is Phase.ASLEEP or worker.phase not in RUNNING:
            self._manual_sleeps.pop(worker, None)
            self._leaving.pop(worker, None)
        self._review_wanted.set()

    def worker_removed(self, worker: Worker) -> None:
        self._manual_restarts.pop(worker, None)
        self._held.discard(worker)
        self._idle_sleepers.discard(worker)

    def _needs_memory_reading(self) -> bool:
        """Return whether the controller's next pass needs a fresh reading of free GPU memory.

        A reading is needed before a sleep or a wake, and after a sleep to see how much it freed.
        """
        if self._leaving or self._gpu_memory.has_sleep_to_measure:
            return True
        return any(claim.worker.phase is Phase.ASLEEP for claim in self._claims(self._needs()))

    def _review(self) -> None:
        needs = list(self._needs())
        wanted = {worker for need in needs for worker in need.workers}
        evicted_for = self._admit(self._claims(needs), wanted)
        for worker in self._workers:
            is_undecided = worker.desired_state in (DesiredState.SERVING, DesiredState.DRAINED)
            if worker.phase in AWAKE and is_undecided:
                self._direct(worker, evicted_for.get(worker), worker in wanted)
        self._peers.announce_sleeps(frozenset(self._leaving))

    def _claims(self, needs: Iterable[Need]) -> list[_Claim]:
        """List the workers that should start or wake.

        Those that are allowed to evict others come first, and then those that have waited longest.
        """
        claims = [claim for need in needs if (claim := self._claim_for(need))]
        parked = [worker for worker in self._workers if is_parked(worker)]
        for worker in parked:
            since = worker.status.since
            if worker.phase is Phase.PENDING:
                # A stopped worker is started even if no request waits for it. That start may evict
                # other workers only if it is the worker's first, since a restart takes minutes.
                claims.append(_Claim(worker, since, may_evict=not worker.has_started))
            elif worker.activity.in_flight and now() - since > STUCK_SECONDS:
                claims.append(_Claim(worker, since, may_evict=True))
        if spare := next(filter(self._is_needed_for_min_awake, parked), None):
            claims.append(_Claim(spare, spare.status.since, may_evict=False))
        return sorted(claims, key=lambda claim: (not claim.may_evict, claim.since))

    def _claim_for(self, need: Need) -> _Claim | None:
        # All the requests that wait for a model share one wake.
        if any(map(_is_waking, need.workers)):
            return None
        candidates = [w for w in need.workers if is_parked(w) and not w.desired.drained_by_operator]
        is_served = any(worker.accepts_requests for worker in need.workers)
        if is_served:
            candidates = [worker for worker in candidates if _waking_beats_queueing(worker, need)]
        if not candidates:
            return None
        best = min(candidates, key=self._wake_order)
        # An evicted worker's wait counts from its eviction, so that it does not get ahead of the
        # worker for which it was evicted.
        return _Claim(best, max(need.since, best.status.since), may_evict=not is_served)

    def _wake_order(self, worker: Worker) -> tuple[float, ...]:
        """Return a sort key that puts first the worker that is likely to serve soonest."""
        obstacle = self._gpu_memory.obstacle(worker)
        memory_is_held_by_another_program = obstacle is not None and not obstacle.holders
        return (
            memory_is_held_by_another_program,
            worker.failed_wakes_in_a_row,
            worker.phase is Phase.PENDING,
            obstacle is not None,
            worker.sleeper.wake_seconds,
        )

    def _admit(self, claims: Iterable[_Claim], wanted: set[Worker]) -> dict[Worker, Worker]:
        """Start or wake each of these workers that fits on its GPUs.

        Return a map from each worker that must be evicted to the worker that needs its memory.
        """
        evicted_for: dict[Worker, Worker] = {}
        # Each of these GPUs is kept for one worker, so workers of lower priority must wait for it.
        reserved_gpus: set[str] = set()
        for claim in claims:
            worker = claim.worker
            if reserved_gpus.intersection(worker.gpus):
                continue
            if not is_parked(worker) or self._peers.are_waking(worker):
                continue
            obstacle = self._gpu_memory.obstacle(worker)
            if obstacle is None:
                if self._gpu_memory.is_quiet(worker):
                    self._idle_sleepers.discard(worker)
                    _desire(worker, DesiredState.SERVING)
                reserved_gpus.update(worker.gpus)
                continue
            _desire(worker, DesiredState.PARKED, obstacle.reason)
            evictable = [w for w in obstacle.holders if w.can_sleep or w.phase not in RUNNING]
            if claim.may_evict and evictable:
                reserved_gpus.update(worker.gpus)
                victim = min(evictable, key=_eviction_order)
                if _must_give_way(victim, worker, victim in wanted):
                    evicted_for[victim] = worker
        return evicted_for

    def _direct(self, worker: Worker, successor: Worker | None, is_wanted: bool) -> None:
        """Decide whether an awake worker serves, drains, sleeps or restarts."""
        if self._manual_restarts.get(worker) == worker.incarnation:
            self._drain_for(worker, DesiredState.RESTARTED, f"restarting ({_BY_OPERATOR})")
        elif reason := worker.restart_reason():
            self._drain_for(worker, DesiredState.RESTARTED, f"restarting {reason}")
        elif worker in self._manual_sleeps:
            self._drain_for(worker, DesiredState.PARKED, _BY_OPERATOR)
        elif successor:
            self._drain_for(worker, DesiredState.PARKED, f"to make room for {successor.name}")
        elif not is_wanted and self._is_idle(worker) and self._gpu_memory.is_quiet(worker):
            self._idle_sleepers.add(worker)
            self._drain_for(worker, DesiredState.PARKED, "idle")
        else:
            self._leaving.pop(worker, None)
            if worker.desired.drained_by_operator:
                _desire(worker, DesiredState.DRAINED, _BY_OPERATOR)
            elif worker in self._held or self._peers.are_moving(worker):
                _desire(worker, DesiredState.DRAINED, "for another gateway")
            else:
                _desire(worker, DesiredState.SERVING)

    def _drain_for(self, worker: Worker, goal: DesiredState, reason: str) -> None:
        """Drain the worker, and tell it to sleep or restart as soon as that is safe."""
        is_new = worker not in self._leaving
        self._leaving[worker] = goal
        if is_new:
            # Run the controller again at once, so that it reads free GPU memory before it goes on.
            self._review_wanted.set()
            _desire(worker, DesiredState.DRAINED, reason)
            return
        is_drained = not worker.activity.in_flight and self._peers.have_drained(worker)
        if not (is_drained and self._gpu_memory.is_quiet(worker)):
            _desire(worker, DesiredState.DRAINED, reason)
            return
        if goal is DesiredState.PARKED:
            self._gpu_memory.before_sleep(worker)
        _desire(worker, goal, reason, self._manual_sleeps.get(worker))

    def _is_idle(self, worker: Worker) -> bool:
        policy, activity = worker.sleep_policy, worker.activity
        if policy.idle_seconds is None or not (worker.can_sleep and self._peers.may_idle(worker)):
            return False
        if activity.in_flight or now() - activity.last_used_at < policy.idle_seconds:
            return False
        others = [other for other in self._workers.same_model_as(worker) if other is not worker]
        return sum(other.accepts_requests for other in others) >= policy.min_awake

    def _is_needed_for_min_awake(self, worker: Worker) -> bool:
        """Return whether a worker that slept for being idle must wake, as too few are awake."""
        min_awake = worker.sleep_policy.min_awake
        if not min_awake or worker not in self._idle_sleepers:
            return False
        same_model = self._workers.same_model_as(worker)
        return sum(other.accepts_requests or _is_waking(other) for other in same_model) < min_awake


def _desire(
    worker: Worker, state: DesiredState, reason: str = "", sleep_level: int | None = None
) -> None:
    desired, epoch = worker.desired, worker.status.epoch
    if (desired.state, desired.reason, desired.epoch) != (state, reason, epoch):
        worker.set_desired(
            replace(desired, state=state, reason=reason, sleep_level=sleep_level, epoch=epoch)
        )


def _is_waking(worker: Worker) -> bool:
    may_wake = worker.phase is Phase.ASLEEP and not is_parked(worker)
    return may_wake or worker.phase is Phase.WAKING


def _waking_beats_queueing(worker: Worker, need: Need) -> bool:
    return (
        worker.phase is Phase.ASLEEP
        and worker.sleeper.wake_seconds < need.wait_seconds
        and now() - worker.status.since >= worker.sleep_policy.min_sleep_seconds
    )


def _eviction_order(worker: Worker) -> tuple[bool, float, float]:
    """Rank workers for eviction: those already draining first, then the least recently used."""
    is_staying = worker.desired_state is DesiredState.SERVING
    if worker.phase is Phase.FALLING_ASLEEP:
        is_staying = False
    last_used_at = now() if worker.activity.in_flight else worker.activity.last_used_at
    return is_staying, last_used_at, worker.status.ready_at or 0


def _must_give_way(worker: Worker, successor: Worker, is_wanted: bool) -> bool:
    """Return whether the worker must now sleep so that `successor` can have their shared GPU."""
    if worker.phase not in AWAKE or worker.status.ready_at is None:
        return False
    if worker.desired_state is DesiredState.DRAINED:
        return True
    swap_seconds = worker.sleeper.sleep_seconds + successor.sleeper.wake_seconds
    turn_seconds = min(max(TURN_FACTOR * swap_seconds, MIN_TURN_SECONDS), MAX_TURN_SECONDS)
    if now() - worker.status.ready_at >= turn_seconds:
        return True
    # A client that waits for each reply leaves the worker idle for short gaps. The worker keeps its
    # GPU through such a gap.
    is_busy = is_wanted or worker.activity.in_flight > 0
    return not is_busy and now() - worker.activity.last_used_at >= turn_seconds / TURN_FACTOR
