"""When models don't fit in memory together, decides which worker must give way, and when."""

from collections.abc import Iterable
from dataclasses import dataclass

from engines.lifecycle.phases import AWAKE, RUNNING, SINKING, SLEEPING, Goal, Phase
from engines.lifecycle.traffic import Traffic
from engines.lifecycle.worker import Worker
from engines.tasks import now

# When two busy models share a GPU, each serves for this many times as long as a swap takes, so that
# little time is lost to swapping. The next two constants bound that turn.
TURN_FACTOR = 5
MIN_TURN_SECONDS = 2.0
MAX_TURN_SECONDS = 30.0
# A worker is evicted as idle only after this long, since a script's next request may be on its way.
MIN_GRACE_SECONDS = 0.1


@dataclass(frozen=True)
class MemoryObstacle:
    """Says why a worker can't start or wake, and which workers hold the memory that it needs."""

    reason: str
    holders: list[Worker]
    # What one of the `holders` must do to free the memory. If it can't sleep, it is stopped.
    step: Goal = Goal.REST

    def evictable(self) -> list[Worker]:
        if self.step is Goal.REST:
            return [w for w in self.holders if w.can_sleep or w.may_stop or w.phase not in RUNNING]
        return [w for w in self.holders if w.may_stop or self.step is not Goal.STOP]


@dataclass(frozen=True)
class Eviction:
    """An order for a worker to make room for `successor`."""

    successor: Worker
    step: Goal
    is_for_people: bool

    @property
    def reason(self) -> str:
        return f"to make room for {self.successor.name}"


def is_leaving(worker: Worker) -> bool:
    """Return whether the worker is already giving memory back, or has been told to."""
    if worker.phase in SLEEPING:
        return worker.desired.goal not in (Goal.REST, Goal.SERVE)
    return worker.phase in (*SINKING, Phase.STOPPING) or worker.desired.goal is not Goal.SERVE


def last_use(worker: Worker, traffic: Traffic) -> float:
    is_in_use = worker.activity.is_busy or worker.phase in (Phase.STARTING, Phase.WAKING)
    is_awaited = worker.phase in SLEEPING and worker in traffic.wanted
    return now() if is_in_use or is_awaited else worker.activity.last_used_at


def choose_victim(workers: Iterable[Worker], traffic: Traffic) -> Worker:
    """Choose whom to evict: one that is leaving anyway, or serves no people, or has idled most."""

    def rank(worker: Worker) -> tuple[bool, bool, float, float]:
        used_at, ready_at = last_use(worker, traffic), worker.status.ready_at or 0
        return not is_leaving(worker), traffic.is_used_by_people(worker), used_at, ready_at

    return min(workers, key=rank)


def must_give_way(worker: Worker, eviction: Eviction, traffic: Traffic) -> bool:
    """Return whether the worker must now make room: it has had its turn, or it is idle."""
    if worker.phase in SLEEPING:
        return worker.is_resting
    if worker.phase not in AWAKE or worker.status.ready_at is None:
        return False
    is_surplus = traffic.workers.awake_siblings(worker) and worker not in traffic.wanted_by_people
    if worker.desired.goal is Goal.DRAIN or is_surplus:
        return True
    restart_seconds = 0.0
    if eviction.step is Goal.STOP or not worker.can_sleep:
        restart_seconds = worker.start_seconds
    swap_seconds = worker.sleeper.sleep_seconds + eviction.successor.sleeper.wake_seconds
    swap_seconds = restart_seconds or swap_seconds
    # The GPU is underused while a worker drains, so draining counts as part of a swap. A worker
    # that must be stopped serves for at least as long as it took to start.
    turn_seconds = max(_turn_seconds(swap_seconds + worker.drain_seconds), restart_seconds)
    if traffic.has_lasted(now() - worker.status.ready_at, turn_seconds):
        return True
    # An agent pauses briefly between a reply and its next request. If the last pause was shorter
    # than a swap, the worker keeps its memory for up to twice that pause.
    longest_seconds = _turn_seconds(swap_seconds) / TURN_FACTOR
    pause_seconds = worker.activity.pause_seconds
    grace_seconds = (
        min(2 * pause_seconds, longest_seconds) if pause_seconds < longest_seconds else 0
    )
    # If people wait for the other model, a worker that has only background work counts as idle.
    idle_seconds = traffic.idle_seconds(worker, counts_background=not eviction.is_for_people)
    return traffic.has_lasted(idle_seconds, max(grace_seconds, MIN_GRACE_SECONDS))


def _turn_seconds(swap_seconds: float) -> float:
    return min(max(TURN_FACTOR * swap_seconds, MIN_TURN_SECONDS), MAX_TURN_SECONDS)
