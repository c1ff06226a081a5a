"""Says how urgently a worker is needed, and so whom it may evict."""

from dataclasses import dataclass
from enum import IntEnum, auto

from engines.lifecycle.eviction import MemoryObstacle
from engines.lifecycle.phases import Goal
from engines.lifecycle.traffic import Traffic
from engines.lifecycle.worker import Worker


class Right(IntEnum):
    """Whom a worker may evict in order to start or wake. The most urgent case comes first.

    Each member's name says who may be evicted. The comment above it says when that applies.
    """

    # People wait for a model of which no worker is awake.
    ANYBODY = auto()
    # People wait for a model that needs one more replica. Idle workers may be evicted too.
    BACKGROUND_WORK = auto()
    # Background work waits for a model of which no worker is awake.
    ALL_BUT_PEOPLE = auto()
    # Background work waits for a model that needs one more replica.
    IDLE_WORKERS = auto()
    # No request depends on this worker, so it evicts nobody.
    NOBODY = auto()
    # --prewarm is starting the worker ahead of use. Idle workers may be put to sleep, not stopped.
    WHOEVER_MAY_SLEEP = auto()


@dataclass(frozen=True)
class WakeClaim:
    """A wish to start or wake a worker, for which others may have to sleep, park or stop."""

    worker: Worker
    since: float
    right: Right
    # If people keep the model busy, this is the mean number of requests on its busiest replica, and
    # otherwise 0. To add a replica, the claim may evict a worker whose own load is far below this.
    rival_load: float = 0

    @property
    def is_for_people(self) -> bool:
        return self.right in (Right.ANYBODY, Right.BACKGROUND_WORK)

    @property
    def is_essential(self) -> bool:
        """Whether requests can't be served at all without the worker."""
        return self.right in (Right.ANYBODY, Right.ALL_BUT_PEOPLE)

    @property
    def is_optional(self) -> bool:
        """Whether this only adds a replica to a model that serves, or starts one for --prewarm."""
        return not self.is_essential and self.right is not Right.NOBODY

    def victims(self, obstacle: MemoryObstacle, traffic: Traffic) -> list[Worker]:
        """List the workers that hold the needed memory, and that this claim may evict."""
        return [w for w in obstacle.evictable() if self.may_evict(w, obstacle.step, traffic)]

    def may_evict(self, holder: Worker, step: Goal, traffic: Traffic) -> bool:
        if self.right is Right.ANYBODY or step is Goal.PARK:
            return True
        if self.right is Right.ALL_BUT_PEOPLE:
            return not traffic.is_used_by_people(holder)
        if self.right is Right.NOBODY or holder.main_model == self.worker.main_model:
            return False
        if self.right is Right.WHOEVER_MAY_SLEEP and not (step is Goal.REST and holder.can_sleep):
            return False
        is_background = self.is_for_people and traffic.is_used_only_in_background(holder)
        return is_background or traffic.can_spare(holder, self.rival_load)
