"""How long a worker takes to a first token, learnt from how long it has taken."""

import math
from dataclasses import dataclass

REFERENCE_TOKENS = 4096
TRUSTED_SAMPLES = 8
_SETTLED_RATE = 0.08
_MAX_SURPRISE = math.log(2)  # once settled, one stall must not undo what has been learnt


@dataclass(frozen=True, slots=True)
class Work:
    """One prefill, and what stood before it."""

    tokens: float
    pairs: float  # of tokens, in attention
    ahead: float = 0.0  # seconds

    @classmethod
    def of(cls, tokens: float, cached: float, ahead: float = 0.0) -> "Work":
        return cls(tokens - cached, (tokens * tokens - cached * cached) / 2, ahead)


class Costs:
    """The starting values are a fast card's, so that an unknown engine is not kept waiting."""

    def __init__(self) -> None:
        self.fixed = 0.02
        self.per_token = 20e-6
        self.per_pair = 0.8e-9
        self.blocking = 1.0  # how far one prefill delays the next; less with several engines
        self.samples = 0
        self.sampled_at = -math.inf

    @property
    def pace(self) -> float:
        return self.prefill(REFERENCE_TOKENS, 0)

    def prefill(self, tokens: float, cached: float) -> float:
        return (tokens - cached) * (self.per_token + self.per_pair * (tokens + cached) / 2)

    def first_token(self, work: Work) -> float:
        return self.fixed + self.per_token * work.tokens + self.per_pair * work.pairs + work.ahead

    def learn(self, work: Work, seconds: float, now: float, weight: int = 1) -> None:
        """Each term takes the blame for the error in proportion to its part in the estimate. The
        steps are multiplicative, so a card ten times slower is learnt as quickly as any."""
        expected = self.first_token(work)
        surprise = math.log(max(seconds, 1e-4) / expected)
        if self.samples >= TRUSTED_SAMPLES:
            surprise = max(-_MAX_SURPRISE, min(_MAX_SURPRISE, surprise))
        rate = max(weight / (self.samples / 2 + weight), min(0.5, _SETTLED_RATE * weight))
        step = rate * surprise / expected
        linear, quadratic = self.per_token * work.tokens, self.per_pair * work.pairs
        self.fixed *= math.exp(step * self.fixed)
        # The two prefill terms move together, and only slowly apart.
        self.per_token *= math.exp(step * (linear + quadratic / 2))
        self.per_pair *= math.exp(step * (linear + quadratic * 2))
        self.blocking = max(1 / 256, min(1.0, self.blocking * math.exp(step * work.ahead)))
        self.samples, self.sampled_at = self.samples + weight, now


class Average:
    """A weighted mean that forgets."""

    def __init__(self, value: float, memory: int) -> None:
        self.value = value
        self._keep = 1 - 1 / memory
        self._weight = 0.0

    def add(self, value: float, weight: float = 1.0) -> None:
        if weight > 0:
            self._weight = self._weight * self._keep + weight
            self.value += (value - self.value) * weight / self._weight
