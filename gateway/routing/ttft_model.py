"""How long a worker takes to a first token, learnt from how long it has taken."""

import math
from dataclasses import dataclass

REFERENCE_TOKENS = 4096
TRUSTED_SAMPLES = 8

# Variances of logarithms.
_PRIOR, _PRIOR_SHARED = 6.0, 4.0  # a card that is slow in one way is likely slow in the other
_SAMPLE_NOISE = 0.12
_DRIFT = 5e-4  # per sample
_MAX_SURPRISE = 2.5  # standard deviations, so that one stall does not undo what has been learnt
_SHAPE_RATE = 0.05


@dataclass(frozen=True, slots=True)
class Prefill:
    """One prefill, and what stood before it."""

    tokens: float
    pairs: float  # of tokens, in attention
    ahead: float = 0.0  # seconds

    @classmethod
    def of(cls, tokens: float, cached: float, ahead: float = 0.0) -> "Prefill":
        return cls(tokens - cached, (tokens * tokens - cached * cached) / 2, ahead)


class TtftModel:
    """The starting values are a fast card's, so that an unknown engine is not kept waiting."""

    def __init__(self) -> None:
        self.fixed = 0.02
        self.per_token = 20e-6
        self.per_pair = 0.8e-9
        self.blocking = 1.0  # how far one prefill delays the next; less with several engines
        self.samples = 0
        self.sampled_at = -math.inf
        self._doubt = _PRIOR, _PRIOR_SHARED, _PRIOR  # of `fixed`, of both, and of the prefill

    @property
    def pace(self) -> float:
        return self.prefill(REFERENCE_TOKENS, 0)

    def prefill(self, tokens: float, cached: float) -> float:
        return (tokens - cached) * (self.per_token + self.per_pair * (tokens + cached) / 2)

    def first_token(self, work: Prefill) -> float:
        return self.fixed + self.per_token * work.tokens + self.per_pair * work.pairs + work.ahead

    def learn(self, work: Prefill, seconds: float, now: float, weight: int = 1) -> None:
        """A Kalman filter on the logarithms of the fixed cost and of the prefill's, each of which
        answers for its share of the estimate. `weight` is how many requests this is the mean of."""
        expected = self.first_token(work)
        fixed, quadratic = self.fixed / expected, self.per_pair * work.pairs / expected
        prefill = self.per_token * work.tokens / expected + quadratic
        ahead = work.ahead / expected

        of_fixed, of_both, of_prefill = self._doubt
        to_fixed, to_prefill = (
            of_fixed * fixed + of_both * prefill,
            of_both * fixed + of_prefill * prefill,
        )
        variance = to_fixed * fixed + to_prefill * prefill + _SAMPLE_NOISE / min(weight, 4)
        limit = _MAX_SURPRISE * math.sqrt(variance)
        surprise = max(-limit, min(limit, math.log(max(seconds, 1e-4) / expected)))
        self._doubt = (
            min(_PRIOR, of_fixed - to_fixed * to_fixed / variance + _DRIFT),
            of_both - to_fixed * to_prefill / variance,
            min(_PRIOR, of_prefill - to_prefill * to_prefill / variance + _DRIFT),
        )
        self.fixed *= math.exp(surprise * to_fixed / variance)
        scale = math.exp(surprise * to_prefill / variance)
        # The curve's shape, and how far prefills block each other, only creep.
        creep = _SHAPE_RATE * max(-1.0, min(1.0, surprise))
        self.per_token *= scale
        self.per_pair *= scale * math.exp(creep * quadratic)
        self.blocking = max(1 / 256, min(1.0, self.blocking * math.exp(2 * creep * ahead)))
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
