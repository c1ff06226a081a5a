"""Notices which models need one more replica, from how much of the time their requests wait."""

import math
from collections import defaultdict

from engines.lifecycle.phases import SLEEPING, Phase
from engines.lifecycle.traffic import Need, Traffic
from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import now

# A model needs another replica once it has had requests waiting for this long in total. That total
# decays exponentially, with MEMORY_SECONDS as its time constant.
SHORT_AFTER_SECONDS = 5.0
MEMORY_SECONDS = 60.0
# If a model has a worker awake, a wait shorter than this is normal, and is not counted.
ORDINARY_WAIT_SECONDS = 1.0


class Shortages(WorkerListener):
    def __init__(self) -> None:
        self._waited_seconds: defaultdict[str | None, float] = defaultdict(float)
        self._waiting: set[str | None] = set()
        self._starting: set[Worker] = set()
        self._observed_at = 0.0

    def is_short(self, worker: Worker) -> bool:
        return self._waited_seconds.get(worker.main_model, 0) > SHORT_AFTER_SECONDS

    def observe(self, traffic: Traffic) -> None:
        waited, seconds = self._waited_seconds, now() - self._observed_at
        kept = math.exp(-seconds / MEMORY_SECONDS)
        for activity in (worker.activity for worker in traffic.workers):
            activity.mean_in_flight += (1 - kept) * (activity.in_flight - activity.mean_in_flight)
        for model in waited:
            waited[model] *= kept
        for model in self._waiting:
            waited[model] = min(waited[model] + seconds, 2 * SHORT_AFTER_SECONDS)
        self._waiting = {need.workers[0].main_model for need in traffic.needs if _is_wait(need)}
        self._observed_at = now()

    def worker_changed(self, worker: Worker) -> None:
        """Forget a model's waits once a replica has started, which may have ended the shortage."""
        if worker.phase is Phase.STARTING:
            self._starting.add(worker)
        elif worker in self._starting:
            self._starting.remove(worker)
            if worker.phase is Phase.READY:
                self._waited_seconds.pop(worker.main_model, None)

    def worker_removed(self, worker: Worker) -> None:
        self._starting.discard(worker)


def _is_wait(need: Need) -> bool:
    """Return whether these requests wait in a long queue, or for another model to free the GPU."""
    if any(worker.accepts_requests for worker in need.workers):
        return need.wait_seconds > ORDINARY_WAIT_SECONDS
    is_waking = any(worker.phase is Phase.WAKING for worker in need.workers)
    return not is_waking and any(worker.phase in SLEEPING for worker in need.workers)
