"""A worker's state machine: what it is doing (`Status`), and what it should do next (`Desired`)."""

import time
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from engines.errors import SetupError


class Phase(StrEnum):
    PENDING = auto()  # A launched worker has no process, and waits for room to start one.
    DORMANT = auto()  # A launched worker has no process, and gets one when a request needs it.
    STARTING = auto()  # The engine is starting or restarting, or has not been reached yet.
    READY = auto()  # The engine takes requests.
    DRAINING = auto()  # The engine finishes its running requests, and gets no new ones.
    FALLING_ASLEEP = auto()  # The engine is giving its GPU memory back.
    ASLEEP = auto()  # The engine's process runs, but holds almost no GPU memory.
    SLEEPING_DEEPER = auto()  # A sleeping engine is freeing its weights' RAM, or is being parked.
    PARKED = auto()  # The driver keeps the engine's CUDA state in RAM, so it holds no GPU memory.
    WAKING = auto()  # The engine is taking its GPU memory again.
    STOPPING = auto()  # The engine's process is being ended until a request needs it again.
    FAILED = auto()  # The engine has crashed, or can't be reached.
    HUNG = auto()  # The engine takes requests, but computes nothing.
    BACKING_OFF = auto()  # A failed process is gone, and the worker waits before the next start.
    STOPPED = auto()  # The worker has left the fleet, or the gateway is shutting down.


class State(StrEnum):
    """The coarser names under which /engines and the metrics show a worker's phase."""

    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    ASLEEP = "asleep"
    PARKED = "parked"
    WAKING = "waking"
    FAILED = "failed"
    STOPPED = "stopped"


# Each row has a phase, the `State` that operators see for it, and the phases that may follow it.
# STOPPED may follow any phase.
_TABLE = """
PENDING         starting  STARTING
DORMANT         stopped   STARTING
STARTING        starting  READY ASLEEP STOPPING FAILED BACKING_OFF PENDING
READY           ready     DRAINING ASLEEP FAILED HUNG
DRAINING        draining  READY FALLING_ASLEEP ASLEEP STARTING STOPPING FAILED HUNG
FALLING_ASLEEP  draining  ASLEEP FAILED
ASLEEP          asleep    WAKING SLEEPING_DEEPER STOPPING FAILED
SLEEPING_DEEPER asleep    ASLEEP PARKED FAILED
PARKED          parked    WAKING STOPPING FAILED
WAKING          waking    READY FAILED
STOPPING        draining  PENDING DORMANT
FAILED          failed    READY ASLEEP BACKING_OFF
HUNG            failed    READY ASLEEP FAILED BACKING_OFF
BACKING_OFF     failed    PENDING DORMANT
STOPPED         stopped   STARTING PENDING DORMANT BACKING_OFF
"""
_ROWS = [row.split() for row in _TABLE.strip().splitlines()]
STATES = {Phase[phase]: State(state) for phase, state, *_ in _ROWS}
TRANSITIONS = {Phase[phase]: [Phase[name] for name in names] for phase, _, *names in _ROWS}

# In these phases the engine can compute, and has its weights and KV cache on the GPU.
AWAKE = frozenset({Phase.READY, Phase.DRAINING})
# In these phases the engine has a process, and is quick to wake.
SLEEPING = frozenset({Phase.ASLEEP, Phase.PARKED})
# In these phases the engine is on its way to being asleep or parked.
SINKING = frozenset({Phase.FALLING_ASLEEP, Phase.SLEEPING_DEEPER})
# In these phases the engine's process is healthy, whether it is awake or not.
RUNNING = AWAKE | SINKING | SLEEPING | {Phase.WAKING}
# In these phases the worker holds no GPU memory, and stays so until it is told to serve.
RESTING = SLEEPING | {Phase.PENDING, Phase.DORMANT}
# In these phases a launched worker has no process.
WITHOUT_PROCESS = frozenset({Phase.PENDING, Phase.DORMANT, Phase.BACKING_OFF, Phase.STOPPED})


class InvalidTransition(Exception):
    """A worker tried a move that the table of phases does not allow, which is a bug in kvgate."""


class LastFailure(NamedTuple):
    unix_time: float
    cause: str


@dataclass(frozen=True, slots=True)
class Status:
    """What a worker is doing. Only the worker's `WorkerRunner` changes this."""

    phase: Phase
    # This tells the operator why the worker is in this phase, or how far a start has come.
    detail: str
    since: float
    # Whether requests can queue for the worker. A failed one keeps its queue if it should be back
    # soon.
    keeps_queue: bool = False
    # Whether the worker has failed, and has been neither healthy nor dormant since.
    is_down: bool = False
    # When the engine last became ready, or was first found asleep.
    ready_at: float | None = None
    # Why kvgate has given up on the worker. It then stays failed until an operator restarts it.
    error: SetupError | None = None
    # This stays after the worker has recovered, so that an operator can see what happened.
    last_failure: LastFailure | None = None

    def moved_to(
        self,
        phase: Phase,
        detail: str,
        now: float,
        keeps_queue: bool | None = None,
        error: SetupError | None = None,
    ) -> "Status":
        """Return the next status.

        If `keeps_queue` is not given, it is true in a RUNNING phase, and unchanged in any other.
        """
        if phase not in (self.phase, Phase.STOPPED, *TRANSITIONS[self.phase]):
            raise InvalidTransition(f"{self.phase.name} to {phase.name}")
        is_failure = STATES[phase] is State.FAILED
        has_recovered = phase in RUNNING or phase is Phase.DORMANT
        wakes_up = phase in AWAKE and self.phase not in AWAKE
        last_failure = self.last_failure
        if is_failure and STATES[self.phase] is not State.FAILED:
            last_failure = LastFailure(time.time(), detail)
        elif last_failure and phase is self.phase is Phase.FAILED:
            last_failure = last_failure._replace(cause=detail)
        return Status(
            phase,
            detail,
            self.since if phase is self.phase else now,
            (self.keeps_queue or phase in RUNNING) if keeps_queue is None else keeps_queue,
            is_failure or (self.is_down and not has_recovered),
            now if wakes_up or (phase in RUNNING and self.ready_at is None) else self.ready_at,
            error,
            last_failure,
        )


class Goal(StrEnum):
    SERVE = auto()  # The worker should start or wake if it must, and take requests.
    DRAIN = auto()  # The worker should stay awake, but take no new request.
    REST = auto()  # The worker should sleep, or not start if it has no process.
    DROP_WEIGHTS = auto()  # A sleeping worker should free the RAM that holds its weights.
    PARK = auto()  # A sleeping worker should free the rest of its GPU memory.
    RESTART = auto()  # The worker should end its process and start another.
    STOP = auto()  # The worker should end its process, and become dormant.


@dataclass(frozen=True, slots=True)
class Desired:
    """What the controller wants of a worker.

    The goal is reset when the worker changes phase. So an order to start is good for one start:
    after a crash, the worker waits until the controller finds room for it again.
    """

    goal: Goal
    reason: str = ""
    sleep_level: int | None = None
    # The worker may allocate the pinned RAM for its weights now, ahead of a sleep at level 1.
    pins_weights: bool = False
    # An operator has taken the worker out of rotation, whatever its phase.
    drained_by_operator: bool = False
    # An operator wants this process replaced at once, because it is starting or frozen.
    pid_to_kill: int | None = None
    # A reload is starting the worker, so requests can queue for it even after a failed start.
    awaited_by_reload: bool = False
    # Why kvgate must stop the worker and not restart it, such as a KV tier that failed its check.
    error: SetupError | None = None
