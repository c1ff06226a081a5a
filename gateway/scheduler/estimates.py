"""Learns a worker's speed from its replies, and corrects the gateway's guesses at token counts.

A time to first token (TTFT) says nothing about prefill speed if it includes a load from a KV tier,
the download and encoding of media, or a wait for room in the engine. Such times are left out.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct

from engines.vllm.metrics import EngineMetrics
from gateway.request.fingerprint import Fingerprint
from gateway.scheduler.capacity import FULL_KV_USAGE
from gateway.scheduler.prefix_index import PrefixIndex
from gateway.scheduler.tier_index import TierIndex, TierPlan
from gateway.scheduler.ttft_model import MovingAverage, Prefill, Speed

# An estimate of a prompt's cached tokens can be wrong by about this many, because of the chat
# template and rounding to whole KV blocks.
ESTIMATE_ERROR_TOKENS = 256
# Prompts are matched in whole blocks, so that estimate can also be wrong by this share of a prompt.
MATCH_ERROR = 0.15
# A reply of fewer tokens is mostly prefill, and says little about the time per output token.
MIN_PACED_TOKENS = 16
MAX_UNTIMED_PREFILLS = 1024


class Usage(Struct):
    """The token counts that an engine reports in a reply."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


class Forecast(Struct, eq=False):
    """What the scheduler expected of a request when it sent it to a worker."""

    prompt: Fingerprint
    began: float
    # A worker that crashes or sleeps gets a new index, so this request updates only the old one.
    cache: PrefixIndex
    matched_blocks: int
    match_idle_since: float
    predicted_cached_tokens: int
    prefill: Prefill
    tier_plan: TierPlan
    # The prompt has media, or the engine was nearly full, so the TTFT may be more than prefill.
    may_be_delayed: bool


@dataclass(slots=True)
class Accuracy:
    """Compares predicted with actual cached tokens, summed over the replies that report them."""

    prompt: int = 0
    predicted: float = 0.0
    actual: int = 0
    error: float = 0.0


class Estimates:
    def __init__(self, tiers: TierIndex | None) -> None:
        self.speed = Speed()
        self.accuracy = Accuracy()
        self.request_seconds = MovingAverage(0.0, 50)
        # A cached prefix typically lies idle for this long before a request uses it again.
        self.pause_seconds = 0.0
        self._log_pause_seconds = MovingAverage(0.0, 50)
        self._return_share = MovingAverage(0.0, 100)
        # The gateway sees no first token of an unstreamed request, so its prefill waits here until
        # vLLM's TTFT histogram counts it. None stands for a prefill whose time would mislead.
        self._untimed: deque[Prefill | None] = deque(maxlen=MAX_UNTIMED_PREFILLS)
        self._ratio = MovingAverage(1.0, 200)
        self._stats = EngineMetrics()
        self._tiers = tiers

    @property
    def ratio(self) -> float:
        """A prompt's real tokens divided by the gateway's estimate, which uses no tokenizer."""
        return self._ratio.value

    @property
    def return_share(self) -> float:
        """The share of prompt tokens that were found in idle KV, left by requests that had ended.

        Tokens that a prompt shared with a running request are left out of the calculation.
        """
        return self._return_share.value

    def note_start(self, forecast: Forecast, shows_first_token: bool) -> None:
        if forecast.prompt.tokens and not shows_first_token:
            is_left_out = forecast.may_be_delayed or forecast.tier_plan.tokens
            self._untimed.append(None if is_left_out else forecast.prefill)

    def note_reuse(self, idle_tokens: int, new_tokens: int, pause_seconds: float) -> None:
        """Learn from a prompt that reuses `idle_tokens` of KV, last used `pause_seconds` ago."""
        tokens = idle_tokens + new_tokens
        self._return_share.add(idle_tokens / max(1, tokens), weight=tokens)
        if idle_tokens:
            # The mean of the logarithms is near the median, which a few long pauses do not move.
            self._log_pause_seconds.add(math.log(max(pause_seconds, 1e-3)), weight=idle_tokens)
            self.pause_seconds = math.exp(self._log_pause_seconds.value)

    def note_first_token(self, forecast: Forecast, now: float) -> None:
        # A load from disk or S3 would distort the TTFT. If there may have been one, `note_reply`
        # learns the TTFT instead, once the reply's usage shows whether there was.
        if not (forecast.tier_plan.load_seconds or self._may_load_unplanned):
            self._learn_ttft(forecast, now - forecast.began, now)

    def note_reply(
        self, forecast: Forecast, first_token_at: float | None, usage: Usage | None, now: float
    ) -> None:
        """Learn from a reply that has ended. `first_token_at` is None unless it was streamed."""
        self.request_seconds.add(now - forecast.began)
        if forecast.prompt.tokens and not self._may_have_loaded(forecast, usage):
            if first_token_at is None:
                self._time_whole_reply(forecast, usage, now)
            elif self._may_load_unplanned:
                self._learn_ttft(forecast, first_token_at - forecast.began, now)
        if usage and forecast.prompt.hashes and not forecast.prompt.media:
            self._compare_tokens(forecast, usage)

    def note_metrics(self, stats: EngineMetrics, now: float) -> None:
        """Learn the TTFT of unstreamed prefills from the engine's histogram."""
        before, self._stats, untimed = self._stats, stats, self._untimed
        count = stats.first_tokens - before.first_tokens
        if not (stats.engines and stats.continues(before)):
            untimed.clear()
        counted = [untimed.popleft() for _ in range(min(count, len(untimed)))]
        timed = [prefill for prefill in counted if prefill]
        if not (stats.waiting or stats.running):
            untimed.clear()
        has_loads = self._tiers is not None and self._tiers.may_have_loaded_since(now - 1)
        # The histogram covers all requests, so its mean is used only if most were unstreamed.
        if not timed or len(timed) < count / 2 or has_loads or before.kv_usage > FULL_KV_USAGE:
            return
        if len(timed) == len(counted):
            mean = Prefill(
                fmean(each.new_tokens for each in timed),
                fmean(each.token_pairs for each in timed),
                fmean(each.backlog_seconds for each in timed),
            )
            seconds = (stats.first_token_seconds - before.first_token_seconds) / count
            self.speed.learn(mean, seconds, now, len(timed))

    def _time_whole_reply(self, forecast: Forecast, usage: Usage | None, now: float) -> None:
        speed, seconds = self.speed, now - forecast.began
        # Time per output token is a rough measure, so it is used only if the engine has no metrics.
        is_best_measure = not (self._stats.engines or forecast.may_be_delayed)
        if usage and usage.output_tokens >= MIN_PACED_TOKENS and is_best_measure:
            speed.note_whole_reply(seconds, usage.output_tokens, now)
        # An unstreamed reply's duration is an upper bound on its TTFT. It is learnt as a TTFT if
        # the reply has at most one token, or if it is below even a fast worker's predicted TTFT,
        # which shows that the prediction is too high.
        fast_seconds = speed.ttft.first_token_seconds(forecast.prefill) / speed.slowdown
        if (usage and usage.output_tokens <= 1) or seconds < fast_seconds:
            self._learn_ttft(forecast, seconds, now)

    def _learn_ttft(self, forecast: Forecast, seconds: float, now: float) -> None:
        if forecast.prompt.tokens and not forecast.may_be_delayed:
            self.speed.learn(forecast.prefill, seconds, now)

    def _compare_tokens(self, forecast: Forecast, usage: Usage) -> None:
        tokens, accuracy = forecast.prompt.tokens, self.accuracy
        if tokens >= ESTIMATE_ERROR_TOKENS:
            self._ratio.add(max(0.1, min(10, usage.prompt_tokens / tokens)))
        if usage.cached_tokens is None:
            return
        predicted = forecast.predicted_cached_tokens * usage.prompt_tokens / tokens
        accuracy.prompt += usage.prompt_tokens
        accuracy.predicted += predicted
        accuracy.actual += usage.cached_tokens
        accuracy.error += abs(predicted - usage.cached_tokens)
        # If an engine reports far fewer cached tokens than predicted, it has evicted that prefix,
        # and therefore everything older too. Only the matched blocks are compared, and not the
        # previous reply's tokens, which can miss merely because the chat template rewrote them.
        matched = forecast.prompt.tokens_in(forecast.matched_blocks) * usage.prompt_tokens / tokens
        if usage.cached_tokens < (matched - ESTIMATE_ERROR_TOKENS) / 2:
            forecast.cache.expire(forecast.match_idle_since)

    @property
    def _may_load_unplanned(self) -> bool:
        """Whether kvgate's plugin may load KV from disk or S3 that routing did not predict."""
        return self._tiers is not None and self._tiers.tier.connector.has_plugin

    def _may_have_loaded(self, forecast: Forecast, usage: Usage | None) -> bool:
        if forecast.tier_plan.load_seconds:
            return True
        if not (self._tiers and self._may_load_unplanned):
            return False
        if usage is None or usage.cached_tokens is None:
            return self._tiers.may_have_loaded_since(forecast.began)
        expected_share = forecast.predicted_cached_tokens / forecast.prompt.tokens
        return usage.cached_tokens > (expected_share + MATCH_ERROR) * usage.prompt_tokens
