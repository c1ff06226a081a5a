"""Decides whether the host's RAM has room for a worker to start, or to sleep at level 1.

To make room, a sleeping worker frees the RAM that holds its weights, or else is stopped. A worker
whose settings don't allow a stop is always counted with the most RAM that it could use.

`sleep_check.py` has already refused settings that could never fit. The RAM that the workers leave
goes to the KV tiers that have no set size, in `cache/spare_ram.py`.
"""

from collections.abc import Callable

from engines.lifecycle import depth
from engines.lifecycle.eviction import MemoryObstacle
from engines.lifecycle.footprint import footprint_of
from engines.lifecycle.phases import WITHOUT_PROCESS, Goal, Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker

# Workers may use this share of the host's RAM. The rest is left to the gateway and the system.
USABLE_SHARE = 0.9


class HostRam:
    def __init__(self, workers: WorkerPool) -> None:
        self._workers = workers

    def obstacle_to_start(self, worker: Worker) -> MemoryObstacle | None:
        """Return which workers hold the RAM that this one needs to start, or None if it may start.

        If no other worker could be stopped, it may start even though it seems not to fit, because
        the estimate may be too high.
        """
        holders = [other for other in self._workers.local if other.may_stop and _has_process(other)]
        if not holders or _has_process(worker):
            return None
        missing_bytes = -self._spare_bytes(starting=worker)
        if missing_bytes <= 0:
            return None
        droppers = self.weights_to_drop(missing_bytes, lambda _: True)
        step = Goal.DROP_WEIGHTS if droppers else Goal.STOP
        return MemoryObstacle("waiting for room in RAM", droppers or holders, step)

    def missing_bytes_to_sleep(self, worker: Worker, successor: Worker | None = None) -> float:
        """Return how much RAM is lacking for the worker's weights, once `successor` has started."""
        if not worker.may_stop:
            return 0
        return max(0, -self._spare_bytes(starting=successor, sleeping=worker))

    def weights_to_drop(
        self, missing_bytes: float, may_ask: Callable[[Worker], bool]
    ) -> list[Worker]:
        """List the sleepers that can free their weights' RAM, or none if that is not enough."""
        sleepers = [
            worker
            for worker in self._workers.local
            if worker.may_stop and depth.beats_a_stop(worker) and may_ask(worker)
            if depth.can_drop_weights(worker) or worker.phase is Phase.SLEEPING_DEEPER
        ]
        return sleepers if sum(map(weight_bytes_of, sleepers)) >= missing_bytes else []

    def sleepers_to_stop(
        self, missing_bytes: float, may_ask: Callable[[Worker], bool]
    ) -> list[Worker]:
        """List the sleepers that may be stopped, or none if that would not free enough RAM."""
        sleepers = [w for w in self._workers.local if depth.is_stoppable_sleeper(w) and may_ask(w)]
        return sleepers if sum(map(_bytes_of, sleepers)) >= missing_bytes else []

    def _spare_bytes(self, *, starting: Worker | None, sleeping: Worker | None = None) -> float:
        """Return the RAM that is left once `starting` has started and `sleeping` is asleep."""
        host_bytes = used_bytes = 0
        for worker in self._workers.local:
            if footprint := footprint_of(worker):
                host_bytes = footprint.host_bytes
                if worker is starting or _has_process(worker) or not worker.may_stop:
                    used_bytes += _bytes_of(worker, will_sleep=worker is sleeping)
        return USABLE_SHARE * host_bytes - used_bytes


def _has_process(worker: Worker) -> bool:
    """Return whether the worker has a process, or has been told to start one."""
    if worker.phase in (Phase.PENDING, Phase.DORMANT):
        return not worker.is_resting
    return worker.phase not in WITHOUT_PROCESS


def _bytes_of(worker: Worker, *, will_sleep: bool = False) -> int:
    footprint = footprint_of(worker)
    if not footprint:
        return 0
    weight_bytes = weight_bytes_of(worker, will_sleep=will_sleep)
    tier_bytes = footprint.parked_tier_bytes if worker.phase is Phase.PARKED else 0
    return footprint.process_bytes + weight_bytes + tier_bytes


def weight_bytes_of(worker: Worker, *, will_sleep: bool = False) -> int:
    """Return the RAM that the worker has pinned for its weights, or is about to."""
    policy, desired, footprint = worker.sleep_policy, worker.desired, footprint_of(worker)
    may_sleep_unchecked = policy.allowed and policy.level == 1 and not worker.may_stop
    will_pin = will_sleep or desired.pins_weights or desired.sleep_level == 1 or may_sleep_unchecked
    is_pinned = worker.sleeper.has_pinned_weights or will_pin
    return footprint.sleeping_weight_bytes if footprint and is_pinned else 0
