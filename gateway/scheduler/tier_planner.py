"""Prices a prefill on one worker, and so predicts what a request would load from the KV tiers."""

from gateway.request.fingerprint import Fingerprint
from gateway.scheduler.backlog import PrefillBacklog, PrefillShare
from gateway.scheduler.estimates import Estimates
from gateway.scheduler.schedulable import Schedulable
from gateway.scheduler.tier_index import RecomputePrice, TierIndex, TierPlan
from gateway.scheduler.ttft_model import TRUSTED_SAMPLES

PREFILL_SHARE_SECONDS = 3.0
MAX_PREFILL_SHARE = 0.8
# A prefill pauses every reply that the worker is generating. Each paused reply adds this share of
# the prefill's duration to its cost, because a pause matters less than a late first token.
PAUSED_REPLY_WEIGHT = 0.05


class TierPlanner:
    def __init__(
        self, index: TierIndex, worker: Schedulable, estimates: Estimates, backlog: PrefillBacklog
    ) -> None:
        self._index = index
        self._worker = worker
        self._estimates = estimates
        self._backlog = backlog
        self._prefill_share = PrefillShare()

    def recompute_price(self, prompt_tokens: int, now: float) -> RecomputePrice:
        """Say what a prefill would cost now, including the delay that it would cause others.

        On a GPU that spends the share p of its time on prefills, one more delays the later ones by
        p / (1 - p) times its own length in all.
        """
        tokens, ttft = max(1, prompt_tokens), self._estimates.speed.ttft
        seconds_per_token = ttft.prefill_seconds(tokens, 0) / tokens
        # After a restart nearly every prompt may come from a KV tier, which gives the TTFT model no
        # samples. Until it has enough, use the prefill speed that the tier's check measured.
        checked = self._index.tier.prefill_seconds_per_token
        if checked and ttft.samples < TRUSTED_SAMPLES:
            seconds_per_token = checked * self._estimates.ratio
        share = min(MAX_PREFILL_SHARE, self._prefill_share.at(now))
        weight = 1 / (1 - share) + PAUSED_REPLY_WEIGHT * self._worker.activity.in_flight
        return RecomputePrice(seconds_per_token, weight, self._backlog.seconds(now))

    def plan(self, prompt: Fingerprint, gpu_tokens: int, now: float) -> TierPlan:
        price = self.recompute_price(prompt.tokens, now)
        return self._index.plan(self._worker, prompt, gpu_tokens, price, now)

    def begin(self, plan: TierPlan, prefill_seconds: float, now: float) -> None:
        self._index.begin(plan, now)
        self._prefill_share.add(prefill_seconds, PREFILL_SHARE_SECONDS, now)
