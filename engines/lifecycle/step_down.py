"""Tells a worker to sleep, park, stop or restart, as soon as that is safe.

It also decides which sleeping workers keep their weights in RAM, from where they wake fastest.
"""

from collections.abc import Callable

from engines.lifecycle import depth
from engines.lifecycle.eviction import choose_victim
from engines.lifecycle.orders import amend, order
from engines.lifecycle.peers import Peers
from engines.lifecycle.phases import AWAKE, RUNNING, Goal, Phase
from engines.lifecycle.room import Room
from engines.lifecycle.traffic import Traffic
from engines.lifecycle.worker import Worker


class StepDown:
    def __init__(self, room: Room, peers: Peers, review_soon: Callable[[], None]) -> None:
        # The workers that are draining or falling asleep, and whether each will sleep, stop or
        # restart.
        self.leaving: dict[Worker, Goal] = {}
        self._gpu, self._ram = room.gpu, room.ram
        self._peers = peers
        self._review_soon = review_soon

    def put_to_sleep(
        self,
        worker: Worker,
        reason: str,
        traffic: Traffic,
        level: int | None = None,
        successor: Worker | None = None,
        *,
        may_evict: bool = True,
    ) -> None:
        """Put the worker to sleep. Without a `level`, prefer level 1 if RAM and time allow."""
        is_pinned = worker.sleeper.is_fully_pinned
        missing_bytes = 0 if is_pinned else self._ram.missing_bytes_to_sleep(worker, successor)
        # A first sleep at level 1 spends about ten seconds allocating pinned RAM. That is too long
        # if requests are waiting for the worker that gets the GPU next.
        would_delay = not is_pinned and successor in traffic.wanted
        if not level and depth.can_do_without_weights(worker) and (missing_bytes or would_delay):
            level = 2
        # Level 2 discards LoRA adapters along with the weights, and does not reload the adapters.
        level = 1 if depth.has_adapters(worker) else level or worker.sleep_policy.level
        if level == 2 or not missing_bytes:
            self.drain_for(worker, Goal.REST, reason, level)
            return

        def ranks_lower(sleeper: Worker) -> bool:
            is_needed = traffic.is_used_by_people(sleeper) and not traffic.is_used_by_people(worker)
            return may_evict and sleeper is not successor and not is_needed

        if droppers := self._ram.weights_to_drop(missing_bytes, ranks_lower):
            step, sleepers = Goal.DROP_WEIGHTS, droppers
        else:
            step, sleepers = Goal.STOP, self._ram.sleepers_to_stop(missing_bytes, ranks_lower)
        if sleepers:
            order(worker, Goal.DRAIN, reason)
            self.deepen(choose_victim(sleepers, traffic), step, f"to make room for {worker.name}")
        else:
            self.drain_for(worker, Goal.STOP, reason)

    def drain_for(self, worker: Worker, goal: Goal, reason: str, level: int | None = None) -> None:
        """Drain an awake worker, and then tell it to sleep, stop or restart."""
        self.leaving[worker] = goal
        is_drained = not worker.activity.is_busy and self._peers.have_drained(worker)
        may_go = worker.desired.goal is Goal.DRAIN and is_drained and self._gpu.is_quiet(worker)
        if may_go and (goal is not Goal.REST or self._gpu.before_entering(Phase.ASLEEP, worker)):
            amend(worker, goal=goal, reason=reason, sleep_level=level)
        else:
            order(worker, Goal.DRAIN, reason)
            if may_go:
                self._review_soon()

    def deepen(self, sleeper: Worker, goal: Goal, reason: str) -> None:
        """Tell a sleeping worker to drop its weights, to park, or to stop."""
        if not sleeper.is_resting or sleeper.activity.is_busy or not self._gpu.is_quiet(sleeper):
            return
        if goal is Goal.PARK and not self._gpu.before_entering(Phase.PARKED, sleeper):
            self._review_soon()
            return
        amend(sleeper, goal=goal, reason=reason, pins_weights=False)

    def allow_pinning(self, worker: Worker, traffic: Traffic) -> None:
        """If RAM allows, let a worker allocate the pinned RAM for level 1 long before it sleeps."""
        policy, sleeper, is_allowed = (
            worker.sleep_policy,
            worker.sleeper,
            worker.desired.pins_weights,
        )
        if is_allowed and worker.phase not in RUNNING:
            amend(worker, pins_weights=False)
        if is_allowed or worker.phase not in AWAKE or not (worker.launch and sleeper.can_pin):
            return
        if policy.level != 1 or not (policy.idle_seconds or worker.launch.swaps):
            return
        # Leave enough RAM for a stopped model to start, or its start would stop another model. That
        # costs far more than having this worker do without pinned RAM and sleep at level 2.
        stopped = next((w for w in traffic.workers.local if w.phase is Phase.DORMANT), None)
        if not (missing_bytes := self._ram.missing_bytes_to_sleep(worker, stopped)):
            amend(worker, pins_weights=True)
        elif unused := self._ram.weights_to_drop(missing_bytes, traffic.can_spare):
            reason = f"to make room for {worker.name}"
            self.deepen(choose_victim(unused, traffic), Goal.DROP_WEIGHTS, reason)
