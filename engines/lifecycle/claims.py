"""Works out which workers should start or wake, from the requests that are waiting."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from weakref import WeakSet

from engines.lifecycle import depth
from engines.lifecycle.eviction import is_leaving
from engines.lifecycle.phases import AWAKE, SINKING, SLEEPING, Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.remote import RemoteWorker
from engines.lifecycle.rights import Right, WakeClaim
from engines.lifecycle.room import Room
from engines.lifecycle.shortage import Shortages
from engines.lifecycle.traffic import Need, Traffic
from engines.lifecycle.worker import Worker
from engines.tasks import now

# If somebody calls /sleep on an engine directly, the requests that it has hang. After this long,
# kvgate wakes it.
STUCK_SECONDS = 1.0
# A model counts as busy once one of its replicas averages this many requests in flight. Only a busy
# model may take a GPU from a lightly used one, to run another replica there.
BUSY_LOAD = 4


class Claims:
    def __init__(self, workers: WorkerPool, room: Room) -> None:
        self._workers = workers
        self._room = room
        self.shortages = Shortages()
        workers.subscribe(self.shortages)
        # The workers that were put to sleep for being idle, and not by an operator or for another
        # model. If a model has fewer than `min_awake` replicas awake, one of these is woken.
        self.idle_sleepers: WeakSet[Worker] = WeakSet()
        # With --prewarm, models are started one at a time and put to sleep, so that their first
        # request needs only a wake. This set has the worker whose turn it is, if any.
        self.prewarming: set[Worker] = set()
        # How many requests each model has had lately, so that the most used is prewarmed first.
        # Prewarming waits until this is set.
        self.popularity: Mapping[str, int] | None = None

    def in_order(self, traffic: Traffic, of_fronts: Iterable[WakeClaim]) -> list[WakeClaim]:
        """List the workers to start or wake: the most urgent first, then the longest awaited."""
        self.shortages.observe(traffic)
        needs = (need for need in traffic.needs if not need.waits_at_front)
        claims = [*of_fronts, *(each for need in needs for each in self._claims_for(need, traffic))]
        resting = [worker for worker in self._workers.local if worker.is_resting]
        for worker in resting:
            since = worker.status.since
            if _starts_unasked(worker):
                # No request waits for this worker. Its first start may evict other workers, so that
                # start-up can finish. A restart after a crash waits for free memory instead.
                right = Right.NOBODY if worker.has_started else Right.ANYBODY
                claims.append(WakeClaim(worker, since, right))
            elif worker.activity.in_flight and now() - since > STUCK_SECONDS:
                right = Right.ANYBODY if worker.activity.is_serving_people else Right.ALL_BUT_PEOPLE
                claims.append(WakeClaim(worker, since, right))
        unneeded = (w for w in resting if w in self.idle_sleepers or _was_stopped(w))
        if missing := next(filter(self._is_below_min_awake, unneeded), None):
            claims.append(WakeClaim(missing, missing.status.since, Right.NOBODY))
        if claim := self._next_to_prewarm(resting, traffic):
            claims.append(claim)
        return sorted(claims, key=lambda claim: (claim.right, claim.since))

    def delay(self, traffic: Traffic, claim: WakeClaim) -> tuple[float, ...]:
        """Return a sort key that puts first the sleeping or stopped worker that serves soonest."""
        worker, room = claim.worker, self._room
        if isinstance(worker, RemoteWorker):
            return worker.report.delays.get(claim.right, ())
        obstacle = room.gpu.obstacle(worker, room.cheapest_gpus(claim, traffic, frozenset()))
        return (
            room.is_blocked(claim, traffic),
            worker.failed_wakes_in_a_row,
            worker.phase not in SLEEPING,
            not any(map(is_leaving, obstacle.holders)) if obstacle else -1,
            round(sum(holder.activity.load for holder in obstacle.holders), 1) if obstacle else 0,
            worker.sleeper.wake_seconds,
        )

    def _claims_for(self, need: Need, traffic: Traffic) -> Iterator[WakeClaim]:
        """Ask for a worker if none serves these requests, and for one more if they wait long."""
        # All the requests that wait for a model share one wake, or one start.
        if any(map(_is_waking, need.workers)):
            return
        resting = [w for w in need.workers if w.is_resting and not w.desired.drained_by_operator]
        is_short = self.shortages.is_short(need.workers[0])
        further = [w for w in resting if w.phase is Phase.DORMANT and is_short]
        if any(worker.accepts_requests for worker in need.workers):
            further += [worker for worker in resting if _wake_beats_queueing(worker, need)]
        else:
            if any(_is_on_its_way_down(worker) or _is_starting(worker) for worker in need.workers):
                resting = [worker for worker in resting if worker.phase is not Phase.DORMANT]
            right = Right.ALL_BUT_PEOPLE if need.is_background else Right.ANYBODY
            yield from self._soonest(resting, need, right, traffic)
        right = Right.IDLE_WORKERS if need.is_background else Right.BACKGROUND_WORK
        yield from self._soonest(further, need, right, traffic)

    def _soonest(
        self, workers: Sequence[Worker], need: Need, right: Right, traffic: Traffic
    ) -> Iterator[WakeClaim]:
        """Claim the one of these workers that is likely to serve soonest."""

        # `in_order` puts older claims first. A worker that was just evicted has its claim dated
        # from the eviction, or it would at once take its GPU back.
        claims = [
            WakeClaim(worker, max(need.since, worker.status.since), right, _rival_load(need))
            for worker in workers
        ]
        # Several front gateways may share the same hosts. They all break ties by the worker's
        # identity, or each might start the model on another host.
        claims.sort(key=lambda claim: claim.worker.identity if claim.worker.is_remote else "")
        yield from [min(claims, key=partial(self.delay, traffic))] if len(claims) > 1 else claims

    def _is_below_min_awake(self, worker: Worker) -> bool:
        min_awake = worker.sleep_policy.min_awake
        if not min_awake:
            return False
        awake = [
            other
            for other in self._workers.same_model_as(worker)
            if other.accepts_requests or _is_waking(other) or _is_starting(other)
        ]
        return len(awake) < min_awake

    def _next_to_prewarm(self, resting: Sequence[Worker], traffic: Traffic) -> WakeClaim | None:
        """Claim the most used model that has never started, and that there is room for."""
        self.prewarming -= {w for w in self.prewarming if _is_prewarming_over(w, traffic)}
        popularity = self.popularity
        is_starting = any(map(_is_starting, self._workers.local))
        if popularity is None or self.prewarming or is_starting:
            return None
        cold = [w for w in resting if w.sleep_policy.prewarm and self._has_never_run(w)]
        cold.sort(key=lambda worker: -sum(popularity.get(name, 0) for name in worker.models))
        claims = (WakeClaim(worker, now(), Right.WHOEVER_MAY_SLEEP) for worker in cold)
        return next((each for each in claims if not self._room.is_blocked(each, traffic)), None)

    def _has_never_run(self, worker: Worker) -> bool:
        if worker.phase is not Phase.DORMANT or worker.desired.drained_by_operator:
            return False
        replicas = self._workers.same_model_as(worker)
        return not any(other.has_started or other.status.last_failure for other in replicas)


def _starts_unasked(worker: Worker) -> bool:
    """Return whether a worker that has no process is started even if no request waits for it."""
    if worker.phase is Phase.DORMANT:
        # A reload may have turned `on_demand` or `idle_stop` off since the worker became dormant.
        return not worker.starts_on_demand
    return worker.phase is Phase.PENDING


def _is_prewarming_over(worker: Worker, traffic: Traffic) -> bool:
    if worker in traffic.wanted or worker.activity.in_flight:
        return True
    if worker.phase in AWAKE:
        return not worker.can_sleep or worker.sleep_policy.min_awake > 0
    is_to_be_parked = depth.is_ready_to_park(worker)
    return not (_is_starting(worker) or worker.phase in SINKING or is_to_be_parked)


def _was_stopped(worker: Worker) -> bool:
    return worker.phase is Phase.DORMANT and worker.has_started and not worker.is_spare


def _is_waking(worker: Worker) -> bool:
    may_wake = worker.phase in SLEEPING and not worker.is_resting
    return may_wake or worker.phase is Phase.WAKING


def _is_on_its_way_down(worker: Worker) -> bool:
    """Return whether the worker is about to sleep. Waking it again will beat starting another."""
    is_draining = worker.phase is Phase.DRAINING and worker.may_queue_for and worker.can_sleep
    return is_draining or worker.phase in SINKING


def _is_starting(worker: Worker) -> bool:
    """Return whether the worker is starting on demand, or is about to try that again."""
    if worker.phase is Phase.DORMANT:
        return not worker.is_resting
    is_on_its_way = worker.phase in (Phase.STARTING, Phase.BACKING_OFF) and worker.may_queue_for
    return is_on_its_way and worker.starts_on_demand


def _rival_load(need: Need) -> float:
    """Return the `rival_load` of a claim for these requests. `WakeClaim` explains it."""
    load = max(replica.activity.mean_in_flight for replica in need.workers)
    return 0 if need.is_background or load < BUSY_LOAD else load


def _wake_beats_queueing(worker: Worker, need: Need) -> bool:
    return (
        worker.phase in SLEEPING
        and worker.sleeper.wake_seconds < need.wait_seconds
        and worker.seconds_in_phase >= worker.sleep_policy.min_sleep_seconds
    )
