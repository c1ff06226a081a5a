"""Tells a hung engine from a busy or an idle one. Pure: the caller brings the clock.

/health stays 200 when vLLM's engine core freezes, and a busy engine can miss a probe. So an engine
is judged by progress, and only while it owes some. Silence alone convicts nobody, since a slow
reader or a client that left looks the same: it earns a one-token test, whose answer is progress.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

TEST_AFTER = 1 / 8  # shares of the stall timeout
SUSPECT_AFTER = 1 / 4


class Verdict(Enum):
    FINE = auto()
    TEST = auto()  # silent for a while: ask it for one token
    SUSPECT = auto()  # prefer other workers
    HUNG = auto()


@dataclass
class Activity:
    """What the relay sees of a worker. Counters, so that noting an event costs next to nothing."""

    in_flight: int = 0
    output: int = 0  # pieces of generated output
    abandoned: int = 0  # requests whose client left
    last_served: float = 0.0  # when a request of ours last ended
    last_used: float = 0.0  # when it last had work, from anyone


class Watchdog:
    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self._progress: Hashable = None
        self._silent_since: float | None = None

    def observe(self, now: float, progress: Hashable, *, busy: bool, left_owing: bool) -> Verdict:
        """`progress` changes when the engine computes. `left_owing` marks a debt that stays until
        then, so that clients who keep timing out can't hide a hang."""
        if progress != self._progress:
            self._progress, self._silent_since = progress, None
            left_owing = False
        if self._silent_since is None:
            if not (busy or left_owing):
                return Verdict.FINE
            self._silent_since = now
        silence = (now - self._silent_since) / self.stall_seconds
        if silence >= 1:
            return Verdict.HUNG
        if silence >= SUSPECT_AFTER:
            return Verdict.SUSPECT
        return Verdict.TEST if silence >= TEST_AFTER else Verdict.FINE
