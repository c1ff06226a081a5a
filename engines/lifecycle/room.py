"""Finds what keeps a worker from starting or waking, and the GPUs where that costs least."""

import math
from collections.abc import Set

from engines.lifecycle.eviction import is_leaving, last_use
from engines.lifecycle.gpu_memory import GpuMemory
from engines.lifecycle.phases import SINKING, SLEEPING, WITHOUT_PROCESS, Goal, Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.ram import HostRam
from engines.lifecycle.rights import WakeClaim
from engines.lifecycle.traffic import Traffic
from engines.lifecycle.worker import Worker

Gpus = tuple[str, ...]


class Room:
    def __init__(self, workers: WorkerPool, gpu_memory: GpuMemory) -> None:
        self.gpu = gpu_memory
        self.ram = HostRam(workers)
        self._workers = workers

    def is_blocked(self, claim: WakeClaim, traffic: Traffic) -> bool:
        """Return whether the worker needs memory that is held by workers which it may not evict."""
        in_ram = self.ram.obstacle_to_start(claim.worker)
        if in_ram and not claim.victims(in_ram, traffic):
            return True
        return all(self._is_taken(gpus, claim, traffic) for gpus in _choices(claim.worker))

    def cheapest_gpus(self, claim: WakeClaim, traffic: Traffic, reserved: Set[str]) -> Gpus:
        """Choose where a stopped worker starts. One that has a process stays where it is."""
        worker = claim.worker

        def cost(gpus: Gpus) -> tuple[float, ...]:
            neighbours = self._neighbours(worker, gpus)
            obstacle = self.gpu.obstacle(worker, gpus)
            holders = obstacle.holders if obstacle and obstacle.step is Goal.REST else []
            return (
                self._is_taken(gpus, claim, traffic),
                not reserved.isdisjoint(gpus),
                any(other.main_model == worker.main_model for other in neighbours),
                # Prefer the GPUs from which another worker is already being evicted for this one.
                not (gpus == worker.gpus and any(map(is_leaving, holders))),
                sum(map(traffic.is_last_replica_of_people, holders)),
                round(sum(other.activity.mean_in_flight for other in neighbours), 1),
                # Prefer GPUs whose workers were used longest ago, as they won't soon be back.
                max((last_use(other, traffic) for other in neighbours), default=-math.inf),
                gpus != worker.gpus,
            )

        choices = _choices(worker)
        return min(choices, key=cost) if len(choices) > 1 else worker.gpus

    def _is_taken(self, gpus: Gpus, claim: WakeClaim, traffic: Traffic) -> bool:
        worker = claim.worker
        if worker.phase is Phase.DORMANT and claim.is_optional:
            # No other worker can wake on a GPU during a start, which takes a minute. So a start
            # that no request depends on also avoids sleeping workers that it may not evict.
            for other in self._neighbours(worker, gpus):
                if other.main_model == worker.main_model:
                    is_barred = worker.is_spare
                else:
                    is_asleep = other.phase in SLEEPING | SINKING
                    is_barred = is_asleep and not claim.may_evict(other, Goal.REST, traffic)
                if is_barred:
                    return True
        obstacle = self.gpu.obstacle(worker, gpus)
        return bool(obstacle and not claim.victims(obstacle, traffic))

    def _neighbours(self, worker: Worker, gpus: Gpus) -> list[Worker]:
        """List the other workers that have a process on these GPUs, or are about to."""
        on_gpus = (other for gpu in gpus for other in self._workers if gpu in other.gpus)
        return [
            other
            for other in dict.fromkeys(on_gpus)
            if other is not worker
            and (other.phase not in WITHOUT_PROCESS or _is_due_to_start(other))
        ]


def _is_due_to_start(worker: Worker) -> bool:
    return not worker.starts_on_demand or (worker.phase is Phase.DORMANT and not worker.is_resting)


def _choices(worker: Worker) -> tuple[Gpus, ...]:
    may_move = worker.phase is Phase.DORMANT and worker.launch
    return (may_move and may_move.choices) or (worker.gpus,)
