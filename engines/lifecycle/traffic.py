"""Says which workers are wanted, and whether by people or only by background work.

In this package, any request that is not of background priority counts as a person's.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from engines.lifecycle.phases import AWAKE, RUNNING
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker
from engines.tasks import now

# People count as using a model for this long after its last reply to them. In coding sessions,
# nine in ten pauses are shorter.
PAUSE_SECONDS = 120
# A worker may be evicted for a replica of a model that has this many times its requests in flight.
LOAD_RATIO = 4


@dataclass(frozen=True)
class Need:
    """A group of waiting requests, and the workers of which any one could serve them."""

    workers: Sequence[Worker]
    since: float
    # How long the requests would wait if no further worker were started or woken.
    wait_seconds: float
    is_background: bool
    # On a joined host, whether the requests wait at the front, which then picks the worker to wake.
    waits_at_front: bool = False


class Traffic:
    """A snapshot of the running and waiting requests, for one review by the controller."""

    def __init__(self, needs: Iterable[Need], workers: WorkerPool) -> None:
        """kvgate's own wish to use a worker, a `Hold`, counts like a person's waiting request."""
        holds = [Need([w], hold.since, 0, False) for w in workers for hold in w.activity.holds]
        self.workers = workers
        self.needs = [*needs, *holds]
        # The seconds until the nearest deadline, when the controller must review again.
        self.next_due_seconds = math.inf
        self.wanted = {worker for need in self.needs for worker in need.workers}
        self.wanted_by_people = {
            worker for need in self.needs if not need.is_background for worker in need.workers
        }

    def has_lasted(self, elapsed_seconds: float, seconds: float) -> bool:
        """Return whether more than `seconds` have elapsed. If not, schedule a review for then."""
        if elapsed_seconds <= seconds:
            self.next_due_seconds = min(self.next_due_seconds, seconds - elapsed_seconds)
        return elapsed_seconds > seconds

    def idle_seconds(self, worker: Worker, *, counts_background: bool) -> float:
        """Return how long the worker has been without requests, running or waiting."""
        activity = worker.activity
        if counts_background:
            is_busy = worker in self.wanted or activity.in_flight > 0
            return 0 if is_busy else now() - activity.last_used_at
        is_busy = worker in self.wanted_by_people or activity.is_serving_people
        return 0 if is_busy else now() - activity.last_served_people_at

    def is_unused_for(self, worker: Worker, seconds: float | None) -> bool:
        if seconds is None:
            return False
        return self.has_lasted(self.idle_seconds(worker, counts_background=True), seconds)

    def is_used_by_people(self, worker: Worker) -> bool:
        return self.idle_seconds(worker, counts_background=False) < PAUSE_SECONDS

    def is_last_replica_of_people(self, worker: Worker) -> bool:
        return self.is_used_by_people(worker) and not self.workers.awake_siblings(worker)

    def can_spare(self, worker: Worker, rival_load: float = 0) -> bool:
        """Return whether the worker is idle, or has far fewer requests than `rival_load`."""
        min_awake = worker.sleep_policy.min_awake if worker.phase in AWAKE else 0
        if worker.phase not in RUNNING or (
            min_awake and self.workers.awake_siblings(worker) < min_awake
        ):
            return False
        is_busy = worker in self.wanted or worker.activity.is_busy
        is_idle = not is_busy and now() - worker.activity.last_served_at > PAUSE_SECONDS
        return is_idle or LOAD_RATIO * worker.activity.load < rival_load

    def is_used_only_in_background(self, worker: Worker) -> bool:
        activity = worker.activity
        has_worked = activity.in_flight > 0 or now() - activity.last_served_at < PAUSE_SECONDS
        return has_worked and not self.is_used_by_people(worker)
