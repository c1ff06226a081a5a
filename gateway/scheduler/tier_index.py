"""Estimates which prompts a model's RAM, disk and S3 tiers hold, and plans a request's loads.

An entry for RAM lasts until the process that holds that RAM restarts. An entry for the disk or S3
survives restarts of workers. The plan only informs scheduling: kvgate's plugin makes the real
choice between loading and recomputing, and also finds the chunks that other gateways have stored.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from engines.cache.remote_tier import TierState
from gateway.request.fingerprint import Fingerprint
from gateway.scheduler.prefix_index import PrefixIndex
from gateway.scheduler.schedulable import Schedulable
from gateway.scheduler.tier_sizing import RamSizeEstimator

# The KV size of an 8B model, which is assumed if the model's own size is unknown.
TYPICAL_BYTES_PER_TOKEN = 144 << 10
MOSTLY = 0.75
# The gateway hears of a load from disk or S3 within this time.
REPORT_LAG_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class RecomputePrice:
    """What it would cost to recompute a prompt on one worker right now."""

    seconds_per_token: float
    # A prefill also delays other requests, so its full cost is its duration times this weight.
    weight: float
    # The request would wait this long for the GPU before its prefill began.
    wait_seconds: float


@dataclass(frozen=True, slots=True)
class TierPlan:
    """What a request is expected to load from the KV tiers, beyond the prefix on the GPU."""

    ram_tokens: int = 0
    shared_tokens: int = 0
    # The request waits this long for its KV from the tiers, while the GPU serves others.
    load_seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return self.ram_tokens + self.shared_tokens

    def is_most_of(self, uncached_tokens: float) -> bool:
        """Return whether loading from the KV tiers replaces most of the request's prefill.

        Such a request does not have to wait for the GPU's other prefills.
        """
        return self.load_seconds > 0 and self.tokens >= MOSTLY * uncached_tokens


NO_LOADS = TierPlan()


class TierIndex:
    def __init__(self, tier: TierState, same_bucket: "TierIndex | None" = None) -> None:
        """`same_bucket` is the index of another host that stores this model's KV in the same S3."""
        self.tier = tier
        self.sizing = RamSizeEstimator()
        self.planned_hits: Counter[str] = Counter()
        self.planned_tokens: Counter[str] = Counter()
        self._shared: PrefixIndex = same_bucket._shared if same_bucket else PrefixIndex()
        # Maps each worker to (generation, index of the prompts in its RAM tier). The generation
        # changes when that RAM is emptied. If the workers share one RAM tier, the only key is None.
        self._ram: dict[Schedulable | None, tuple[Hashable, PrefixIndex]] = {}
        self._link_free_at = -math.inf

    @property
    def bytes_per_token(self) -> int:
        return self.tier.bytes_per_token or TYPICAL_BYTES_PER_TOKEN

    @property
    def ram_capacity_tokens(self) -> int:
        """The tokens that fit in the RAM of all the model's workers together."""
        return self.tier.connector.ram_limit_bytes // self.bytes_per_token

    @property
    def _is_usable(self) -> bool:
        """Whether chunks can be stored and loaded. A failure to evict old ones prevents neither."""
        return self.tier.problem is None or self.tier.problem in self.tier.stores.problems.values()

    @property
    def ram_used_tokens(self) -> int:
        return sum(index.tokens for _, index in self._ram.values())

    def keeps_evicted(self, gpu_tokens: float) -> bool:
        """Return whether a conversation that leaves a worker's GPU will probably be loaded back."""
        tier = self.tier
        ram_tokens = self.ram_capacity_tokens / max(1, len(tier.connector.workers_in_use))
        has_store = self._is_usable and self._transfer_seconds(0) < math.inf
        return not tier.is_bypassed and (has_store or ram_tokens >= gpu_tokens)

    def hit_tokens(self) -> Counter[str]:
        """Return the tokens that each tier has supplied, estimated if there is no plugin."""
        if not self.tier.connector.has_plugin:
            return self.planned_tokens.copy()
        report = self.tier.connector.report
        return Counter({name: int(counters["hit_tokens"]) for name, counters in report.items()})

    def may_have_loaded_since(self, since: float) -> bool:
        """Return whether any KV may have been loaded from disk or S3 after the time `since`."""
        return self.tier.connector.last_shared_hit_at > since - REPORT_LAG_SECONDS

    def plan(
        self,
        worker: Schedulable,
        prompt: Fingerprint,
        gpu_tokens: int,
        price: RecomputePrice,
        now: float,
    ) -> TierPlan:
        tier, prices = self.tier, self.tier.prices
        if tier.is_bypassed:
            return NO_LOADS
        ram_end = max(gpu_tokens, self._whole_chunks(self._ram_of(worker), prompt))
        shared_end = self._expected_in_store(prompt)
        ram_tokens = ram_end - gpu_tokens
        shared_tokens = max(0, shared_end - ram_end)
        shared_seconds = 0.0
        if shared_tokens:
            queue_seconds = max(0.0, self._link_free_at - now)
            shared_seconds = queue_seconds + self._transfer_seconds(shared_tokens)
            budget = price.wait_seconds + price.weight * price.seconds_per_token * shared_tokens
            if shared_seconds >= budget:
                shared_tokens, shared_seconds = 0, 0.0
        ram_seconds = ram_tokens * price.seconds_per_token * prices.ram
        return TierPlan(ram_tokens, shared_tokens, ram_seconds + shared_seconds)

    def begin(self, plan: TierPlan, now: float) -> None:
        """Add a request's download from disk or S3 to the estimated queue of such downloads."""
        if plan.shared_tokens:
            start = max(now, self._link_free_at)
            self._link_free_at = start + self._transfer_seconds(plan.shared_tokens)

    def add(
        self, worker: Schedulable, prompt: Fingerprint, gpu_tokens: int, plan: TierPlan
    ) -> None:
        """Note that the worker has computed the prompt, which is then stored in each tier."""
        tier = self.tier
        for name, tokens in (("ram", plan.ram_tokens), (tier.shared, plan.shared_tokens)):
            if name and tokens:
                self.planned_hits[name] += 1
                self.planned_tokens[name] += tokens
        self.sizing.add(prompt, gpu_tokens, self.ram_capacity_tokens, tier.gpu_capacity_tokens)
        if tier.is_bypassed:
            return
        ram = self._ram_of(worker)
        ram_tiers = 1 if tier.connector.ram_is_shared else len(tier.workers)
        ram.capacity_tokens = self.ram_capacity_tokens // ram_tiers
        ram.add(prompt)
        if tier.shared and self._is_usable:
            store_tokens = tier.stores.by_name[tier.shared].max_bytes // self.bytes_per_token
            self._shared.capacity_tokens = store_tokens
            self._shared.add(prompt)

    def note_lost_gpu_cache(self, worker: Schedulable) -> None:
        # Without kvgate's plugin, vLLM empties its offload to RAM when a worker sleeps.
        if not self.tier.connector.has_plugin:
            self._ram.pop(worker, None)

    def remove(self, worker: Schedulable) -> None:
        self._ram.pop(worker, None)

    def _expected_in_store(self, prompt: Fingerprint) -> int:
        """Return how many of the prompt's tokens the folder or the bucket probably holds."""
        tier = self.tier
        if not self._is_usable:
            return 0
        # After a restart, or on a new host, the store holds prompts that this gateway has not seen.
        # So if most recent look-ups there were hits, assume that this prompt will be one too.
        link = tier.connector.report.get(tier.shared or "", {})
        if link.get("hit_rate", 0) >= MOSTLY:
            return prompt.tokens - prompt.tokens % tier.identity.chunk_tokens
        return self._whole_chunks(self._shared, prompt)

    def _transfer_seconds(self, tokens: int) -> float:
        link = self.tier.connector.report.get(self.tier.shared or "")
        if not link or link["stalled"]:
            return math.inf
        size_bytes = tokens * self.bytes_per_token
        return float(link["latency_seconds"] + size_bytes / link["bytes_per_second"])

    def _whole_chunks(self, index: PrefixIndex, prompt: Fingerprint) -> int:
        """Return how many of the prompt's tokens a tier holds, in whole LMCache chunks."""
        tokens = prompt.tokens_in(index.match(prompt))
        return tokens - tokens % self.tier.identity.chunk_tokens

    def _ram_of(self, worker: Schedulable) -> PrefixIndex:
        connector = self.tier.connector
        owner = None if connector.ram_is_shared else worker
        generation = connector.ram_generation, owner.incarnation if owner else None
        if owner not in self._ram or self._ram[owner][0] != generation:
            self._ram[owner] = generation, PrefixIndex()
        return self._ram[owner][1]
