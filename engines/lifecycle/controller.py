"""Decides which workers start, serve, sleep, park, restart and stop. Nothing else gives orders.

The controller is a loop. Each pass, called a review, looks at all workers and waiting requests, and
sets each worker's goal without awaiting anything. Since a review starts from the present state and
not from events, no order of events can make it forget a waiting request.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from engines.errors import SetupError
from engines.lifecycle import depth
from engines.lifecycle.claims import Claims
from engines.lifecycle.eviction import Eviction
from engines.lifecycle.gpu_memory import GpuMemory
from engines.lifecycle.orders import amend, order
from engines.lifecycle.peers import Peers
from engines.lifecycle.phases import AWAKE, RUNNING, SLEEPING, Goal, Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.rights import Right, WakeClaim
from engines.lifecycle.room import Room
from engines.lifecycle.step_down import StepDown
from engines.lifecycle.step_up import StepUp
from engines.lifecycle.traffic import Need, Traffic
from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import until_set

# The controller reviews the workers whenever one changes or a deadline passes. No event says that a
# queue has grown long, or that another program has freed GPU memory, so it also polls this often.
REVIEW_SECONDS = 0.25
_MIN_TIMER_SECONDS = 0.01

_BY_OPERATOR = "by an operator"
_IDLE = "idle"
_PREWARMED = "prewarmed"


class _ManualSleep(NamedTuple):
    level: int | None
    parks: bool

    def next_step(self, sleeper: Worker) -> Goal | None:
        """Return PARK or DROP_WEIGHTS, if the operator's order still needs it and it can work."""
        if self.parks:
            return Goal.PARK if depth.is_ready_to_park(sleeper) else None
        return Goal.DROP_WEIGHTS if self.level == 2 and depth.can_drop_weights(sleeper) else None


class WorkerController(WorkerListener):
    def __init__(
        self,
        workers: WorkerPool,
        needs: Callable[[], Iterable[Need]],
        gpu_memory: GpuMemory,
        peers: Peers,
    ) -> None:
        self._workers = workers
        self._needs = needs
        self._gpu_memory = gpu_memory
        room = Room(workers, gpu_memory)
        self._claims = Claims(workers, room)
        self._up = StepUp(room, peers, self._claims.prewarming)
        self._down = StepDown(room, peers, self.review_soon)
        self._peers = peers
        self._review_wanted = asyncio.Event()
        peers.on_news = self.review_soon
        # The workers that an operator is putting to sleep or parking.
        self._manual_sleeps: dict[Worker, _ManualSleep] = {}
        # The workers that an operator has asked to restart.
        self._manual_restarts: set[Worker] = set()
        # A front gateway puts a function here. In each review, it tells the joined hosts which
        # requests wait, and which of their workers to start or wake.
        self.tell_hosts: Callable[[Sequence[Need], Sequence[WakeClaim]], None] = lambda *_: None
        workers.subscribe(self)

    async def run(self) -> None:
        is_moving = False
        while True:
            # Free GPU memory is read from NVML only just before or after a worker changes phase.
            if has_read_memory := is_moving or self._gpu_memory.is_stale:
                await self._gpu_memory.refresh()
            traffic = self._traffic()
            claims = self._claims.in_order(traffic, self._peers.claims())
            self.tell_hosts(traffic.needs, [claim for claim in claims if claim.worker.is_remote])
            claims = [claim for claim in claims if not claim.worker.is_remote]
            is_moving = bool(claims or self._down.leaving)
            if has_read_memory or not is_moving:
                self._review(claims, traffic)
                seconds = min(REVIEW_SECONDS, max(_MIN_TIMER_SECONDS, traffic.next_due_seconds))
                await until_set(self._review_wanted, seconds)

    def review_soon(self) -> None:
        self._review_wanted.set()

    def begin_prewarming(self, requests_by_model: Mapping[str, int]) -> None:
        self._claims.popularity = requests_by_model

    def is_short_of_replicas(self, worker: Worker) -> bool:
        return self._claims.shortages.is_short(worker)

    def delays(self, worker: Worker) -> dict[Right, tuple[float, ...]]:
        """On a joined host, tell a front gateway how soon this worker could serve.

        That depends on whom the worker may evict, so there is a sort key for each `Right`.
        """
        traffic, rights = self._traffic(), [right for right in Right if right < Right.NOBODY]
        ranks = {each: self._claims.delay(traffic, WakeClaim(worker, 0, each)) for each in rights}
        return {right: tuple(map(float, rank)) for right, rank in ranks.items()}

    async def sleep(self, worker: Worker, level: int | None = None, *, parks: bool = False) -> bool:
        """Drain the worker, and put it to sleep or park it. Return False if it failed meanwhile."""
        incarnation = worker.incarnation
        self._manual_sleeps[worker] = _ManualSleep(level, parks)
        self.worker_changed(worker)
        try:
            await worker.until(lambda: worker not in self._manual_sleeps)
        finally:
            self._manual_sleeps.pop(worker, None)
            worker.announce_change()
        return worker.incarnation == incarnation or worker.phase in (Phase.STOPPING, Phase.DORMANT)

    def restart(self, worker: Worker) -> None:
        """Restart a launched worker once it is awake and drained, or at once if it can't serve."""
        if worker.phase is Phase.BACKING_OFF:
            amend(worker, goal=Goal.RESTART, error=None)
        elif worker.phase is Phase.STARTING or worker.is_silent:
            amend(worker, pid_to_kill=worker.pid)
        self._manual_restarts.add(worker)
        self.worker_changed(worker)

    def give_up(self, worker: Worker, error: SetupError) -> None:
        """End a launched worker's process, and leave it failed until an operator restarts it."""
        if not worker.status.error:
            amend(worker, error=error)

    def set_drained(self, worker: Worker, drained: bool) -> None:
        """Take the worker out of rotation for an operator, or put it back."""
        amend(worker, drained_by_operator=drained)

    def set_awaited(self, worker: Worker, awaited: bool) -> None:
        """Set whether requests can queue for a worker that a reload of the settings is starting."""
        amend(worker, awaited_by_reload=awaited)

    def is_putting_to_sleep(self, worker: Worker) -> bool:
        return self._down.leaving.get(worker) is Goal.REST

    def worker_changed(self, worker: Worker) -> None:
        if worker.phase not in RUNNING:
            self._manual_restarts.discard(worker)
        if worker.phase not in RUNNING or worker.phase in SLEEPING:
            self._down.leaving.pop(worker, None)
            manual = self._manual_sleeps.get(worker)
            if not (manual and manual.next_step(worker)):
                self._manual_sleeps.pop(worker, None)
        if worker.phase in (Phase.STARTING, Phase.WAKING):
            self._claims.idle_sleepers.discard(worker)
        self._review_wanted.set()

    worker_added = worker_changed

    def _traffic(self) -> Traffic:
        return Traffic([*self._needs(), *self._peers.needs()], self._workers)

    def _review(self, claims: Iterable[WakeClaim], traffic: Traffic) -> None:
        # An operator's order can take two steps, such as sleep and then park. A waiting request
        # must not wake the worker in between, or the order might never finish.
        claims = [claim for claim in claims if claim.worker not in self._manual_sleeps]
        evictions, leaving = self._up.admit(claims, traffic), self._down.leaving
        # Only one worker on a GPU may go to sleep or stop at a time. The least recently used goes
        # first.
        for worker in sorted(self._workers.local, key=lambda worker: worker.activity.last_used_at):
            eviction = evictions.get(worker)
            if worker not in self._claims.prewarming:
                self._down.allow_pinning(worker, traffic)
            if worker.phase in AWAKE and worker.desired.goal in (Goal.SERVE, Goal.DRAIN):
                self._direct_awake(worker, eviction, traffic)
                self._take_back_background_work(worker, eviction, traffic)
            elif worker.phase in SLEEPING:
                self._direct_sleeper(worker, eviction, traffic)
            worker.activity.ended = self._review_wanted if worker in leaving else None
        self._peers.announce_sleeps(frozenset(leaving))

    def _direct_awake(self, worker: Worker, eviction: Eviction | None, traffic: Traffic) -> None:
        policy, down = worker.sleep_policy, self._down
        may_sleep = worker.can_sleep and self._peers.may_idle(worker)
        # Parking would discard level 1's copy of the weights in RAM, so use level 2 before it.
        level_to_park = (
            2 if depth.can_park(worker) and depth.can_do_without_weights(worker) else None
        )
        if worker in self._manual_restarts:
            down.drain_for(worker, Goal.RESTART, f"restarting ({_BY_OPERATOR})")
        elif reason := worker.restart_reason():
            down.drain_for(worker, Goal.RESTART, f"restarting {reason}")
        elif manual := self._manual_sleeps.get(worker):
            level = level_to_park if manual.parks else manual.level
            down.put_to_sleep(worker, _BY_OPERATOR, traffic, level)
        elif eviction and (eviction.step is Goal.STOP or not worker.can_sleep):
            down.drain_for(worker, Goal.STOP, eviction.reason)
        elif eviction:
            down.put_to_sleep(worker, eviction.reason, traffic, successor=eviction.successor)
        elif self._is_idle(worker, policy.idle_stop_seconds, traffic):
            down.drain_for(worker, Goal.STOP, _IDLE)
        elif may_sleep and worker in self._claims.prewarming:
            down.put_to_sleep(worker, _PREWARMED, traffic, level_to_park, may_evict=False)
        elif may_sleep and self._is_idle(worker, policy.idle_park_seconds, traffic):
            self._claims.idle_sleepers.add(worker)
            down.put_to_sleep(worker, _IDLE, traffic, level_to_park)
        elif (
            may_sleep
            and not depth.is_pinning(worker)
            and self._is_idle(worker, policy.idle_seconds, traffic)
        ):
            self._claims.idle_sleepers.add(worker)
            down.put_to_sleep(worker, _IDLE, traffic)
        else:
            down.leaving.pop(worker, None)
            if worker.desired.drained_by_operator:
                order(worker, Goal.DRAIN, _BY_OPERATOR)
            elif self._peers.are_moving(worker):
                order(worker, Goal.DRAIN, "for another gateway")
            else:
                order(worker, Goal.SERVE)

    def _direct_sleeper(self, worker: Worker, eviction: Eviction | None, traffic: Traffic) -> None:
        if eviction:
            self._down.deepen(worker, eviction.step, eviction.reason)
        elif (manual := self._manual_sleeps.get(worker)) and (step := manual.next_step(worker)):
            self._down.deepen(worker, step, _BY_OPERATOR)
        elif worker.is_outdated:
            self._down.deepen(worker, Goal.STOP, "its model's files have changed")
        elif traffic.is_unused_for(worker, worker.sleep_policy.idle_stop_seconds):
            self._down.deepen(worker, Goal.STOP, _IDLE)
        elif depth.is_ready_to_park(worker) and (reason := self._reason_to_park(worker, traffic)):
            self._down.deepen(worker, Goal.PARK, reason)

    def _reason_to_park(self, worker: Worker, traffic: Traffic) -> str | None:
        if worker in self._claims.prewarming:
            return _PREWARMED
        if traffic.is_unused_for(worker, worker.sleep_policy.idle_park_seconds):
            return _IDLE
        is_awaited = any(w.is_resting and w.gpus == worker.gpus for w in traffic.wanted)
        if not is_awaited and self._gpu_memory.crowds_out_parked(worker):
            return "to make room for the next wake"
        return None

    def _take_back_background_work(
        self, worker: Worker, eviction: Eviction | None, traffic: Traffic
    ) -> None:
        """Requeue a draining worker's background requests, if people are waiting behind them."""
        holds_people_up = worker in self._down.leaving and worker in traffic.wanted_by_people
        if holds_people_up or (eviction and eviction.is_for_people):
            for work in [work for work in worker.activity.leases if work.is_background]:
                work.take_back()

    def _is_idle(self, worker: Worker, seconds: float | None, traffic: Traffic) -> bool:
        """Return whether the worker has idled this long, and enough other replicas stay awake."""
        if not (traffic.is_unused_for(worker, seconds) and self._gpu_memory.is_quiet(worker)):
            return False
        return self._workers.awake_siblings(worker) >= worker.sleep_policy.min_awake
