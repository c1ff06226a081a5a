"""Predicts a worker's time to first token (TTFT), and learns from the times that it measures."""

import copy
import math
from collections.abc import Sequence

from msgspec import Struct

# A worker's speed is stated for a prefill of this many tokens.
REFERENCE_TOKENS = 4096
TRUSTED_SAMPLES = 8
# Workers whose TTFTs are within this factor of each other count as equally fast, so that noise
# favours none of them.
SPEED_TOLERANCE = 1.5
# A worker that seemed slow counts as fast again when it has not been measured for this long.
STALE_SECONDS = 60
# Each measured TTFT corrects the model by this share of its error.
LEARNING_RATE = 0.2


class MovingAverage:
    """A weighted mean in which about the last `memory` samples count."""

    def __init__(self, value: float, memory: int) -> None:
        self.value = value
        self._decay = 1 - 1 / memory
        self._weight = 0.0

    def add(self, value: float, weight: float = 1.0) -> None:
        if weight > 0:
            self._weight = self._weight * self._decay + weight
            self.value += (value - self.value) * weight / self._weight


class Prefill(Struct):
    """The size of one prefill, and how long it had to wait for earlier ones."""

    new_tokens: float
    # Attention compares each new token with all the tokens before it, so its cost is per pair.
    token_pairs: float
    backlog_seconds: float = 0.0
    expected_seconds: float = 0.0


class TtftModel:
    """Models TTFT as a fixed cost, a cost per new token, and attention's cost per token pair.

    It starts with a fast GPU's values, so that requests are not held back for an unknown engine.
    """

    def __init__(self) -> None:
        self.fixed_seconds = 0.02
        self.seconds_per_token = 20e-6
        self.seconds_per_pair = 0.8e-9
        self.samples = 0

    @property
    def reference_seconds(self) -> float:
        return self.prefill_seconds(REFERENCE_TOKENS, 0)

    @property
    def tokens_per_second(self) -> float:
        return REFERENCE_TOKENS / self.reference_seconds

    def scaled(self, factor: float) -> "TtftModel":
        model = copy.copy(self)
        model.fixed_seconds *= factor
        model.seconds_per_token *= factor
        model.seconds_per_pair *= factor
        return model

    def prefill_seconds(self, tokens: float, cached_tokens: float) -> float:
        per_token = self.seconds_per_token + self.seconds_per_pair * (tokens + cached_tokens) / 2
        return (tokens - cached_tokens) * per_token

    def prefill(self, tokens: int, cached_tokens: int, backlog_seconds: float = 0.0) -> Prefill:
        pairs = (tokens * tokens - cached_tokens * cached_tokens) / 2
        seconds = self.prefill_seconds(tokens, cached_tokens)
        return Prefill(tokens - cached_tokens, pairs, backlog_seconds, seconds)

    def first_token_seconds(self, prefill: Prefill) -> float:
        return (
            self.fixed_seconds
            + self.seconds_per_token * prefill.new_tokens
            + self.seconds_per_pair * prefill.token_pairs
            + prefill.backlog_seconds
        )

    def log_error(self, prefill: Prefill, seconds: float) -> float:
        """Return the logarithm of a measured TTFT over the predicted one.

        It is capped ever more tightly as samples come in, so that one stall does no harm.
        """
        limit = max(1, TRUSTED_SAMPLES / (1 + self.samples))
        error = math.log(max(seconds, 1e-4) / self.first_token_seconds(prefill))
        return error if abs(error) < limit else math.copysign(limit, error)

    def correct(self, prefill: Prefill, error: float, weight: int = 1) -> None:
        """Correct the model by the `log_error` of a TTFT that is the mean of `weight` requests.

        The first samples scale all three costs alike, since a slow GPU is slow at each. Later ones
        correct each cost by its share of the prediction.
        """
        expected = self.first_token_seconds(prefill)
        self.samples += weight
        common = error * weight / self.samples
        step = error * LEARNING_RATE * min(weight, 4) / expected
        self.fixed_seconds *= math.exp(common + step * self.fixed_seconds)
        self.seconds_per_token *= math.exp(
            common + step * self.seconds_per_token * prefill.new_tokens
        )
        self.seconds_per_pair *= math.exp(
            common + step * self.seconds_per_pair * prefill.token_pairs
        )


class Speed:
    """Learns how fast one of a model's workers prefills.

    The workers share one TTFT model, which is only scaled for a slow worker. With a model of its
    own, a busy worker could mistake its delays for fixed overhead. Its prefills would then look
    cheap, and it would attract even more of them.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # This worker's TTFT is predicted by the shared model, times `slowdown`.
        self.ttft = self._shared = TtftModel()
        self.slowdown = 1.0
        self.samples = 0
        self._sampled_at = -math.inf
        self._log_slowdown = MovingAverage(0.0, 50)
        self._replies = 0
        self._replied_at = -math.inf
        self._log_seconds_per_output_token = MovingAverage(0.0, 50)

    @property
    def tokens_per_second(self) -> float | None:
        if not self.samples:
            return None
        return self._shared.tokens_per_second / math.exp(self._log_slowdown.value)

    def learn(self, prefill: Prefill, seconds: float, now: float, weight: int = 1) -> None:
        """Learn from a measured TTFT, which is the mean over `weight` requests."""
        log_error = self.ttft.log_error(prefill, seconds)
        # While the shared model has few samples, a wrong prediction does not mean a slow worker.
        if self._shared.samples >= TRUSTED_SAMPLES:
            self._log_slowdown.add(math.log(self.slowdown) + log_error, min(weight, 4))
        if self.ttft is self._shared:
            self._shared.correct(prefill, log_error, weight)
        self.samples += weight
        self._sampled_at = now

    def note_whole_reply(self, seconds: float, output_tokens: int, now: float) -> None:
        """Learn from a reply whose first token was not timed."""
        self._log_seconds_per_output_token.add(math.log(max(seconds, 1e-4) / output_tokens))
        self._replies += 1
        self._replied_at = now

    @staticmethod
    def compare(speeds: Sequence["Speed"], now: float) -> None:
        """Give a model's workers one TTFT model, and scale it for those that are really slower."""
        shared = max((speed._shared for speed in speeds), key=lambda model: model.samples)
        measured = {
            speed: speed._log_slowdown.value
            for speed in speeds
            if speed.samples >= TRUSTED_SAMPLES and now - speed._sampled_at < STALE_SECONDS
        }
        if len(measured) < 2:
            measured = Speed._compare_whole_replies(speeds, now)
        limit = min(measured.values(), default=0.0) + math.log(SPEED_TOLERANCE)
        for speed in speeds:
            speed.ttft = speed._shared = shared
            speed.slowdown = 1.0
            if measured.get(speed, -math.inf) > max(0.0, limit):
                speed.slowdown = math.exp(measured[speed])
                speed.ttft = shared.scaled(speed.slowdown)

    @staticmethod
    def _compare_whole_replies(speeds: Sequence["Speed"], now: float) -> dict["Speed", float]:
        """Return the logarithm of each worker's time per output token, over the fastest one's.

        Nothing else shows a slow worker if requests are not streamed and engines have no metrics.
        """
        paces = {
            speed: speed._log_seconds_per_output_token.value
            for speed in speeds
            if speed._replies >= TRUSTED_SAMPLES and now - speed._replied_at < STALE_SECONDS
        }
        fastest = min(paces.values(), default=0.0)
        return {speed: pace - fastest for speed, pace in paces.items()}
