"""Estimates which prompts a model's RAM, disk and S3 tiers hold, and how much time they save.

An entry for RAM lasts until the process that holds that RAM restarts. An entry for the disk or S3
survives restarts of workers.
"""

from collections.abc import Hashable

from engines.cache.tier import Tier
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.prefix_index import PrefixIndex
from gateway.routing.schedulable import Schedulable

# This is the KV size of an 8B model, and is used when the model's own size is unknown.
TYPICAL_BYTES_PER_TOKEN = 144 << 10
_UNLIMITED_TOKENS = 1 << 62


class TierIndex:
    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self._shared = PrefixIndex()
        # Maps each worker, or None where workers share their RAM, to a generation and its index.
        self._ram: dict[Schedulable | None, tuple[Hashable, PrefixIndex]] = {}

    def add(self, worker: Schedulable, prompt: Fingerprint) -> None:
        """Note that the worker has computed the prompt, which LMCache then stores in each tier."""
        tier, config = self.tier, self.tier.config
        token_bytes = tier.bytes_per_token or TYPICAL_BYTES_PER_TOKEN
        ram = self._ram_of(worker)
        ram_tiers = 1 if tier.connector.ram_is_shared else len(tier.workers)
        ram.capacity_tokens = config.ram_bytes // ram_tiers // token_bytes
        ram.add(prompt)
        if tier.shared and not tier.problem:
            if tier.s3:
                self._shared.capacity_tokens = _UNLIMITED_TOKENS
            else:
                self._shared.capacity_tokens = config.options.folder_bytes // token_bytes
            self._shared.add(prompt)

    def saved_tokens(self, worker: Schedulable, prompt: Fingerprint, gpu_tokens: int) -> float:
        """Return the prefill that the tiers would save beyond the GPU's own cache, in tokens.

        LMCache loads whatever it finds, so a tier that is slower than recomputing saves less
        than nothing.
        """
        prices = self.tier.prices
        ram_tokens, shared_tokens = self.held_tokens(worker, prompt, gpu_tokens)
        return ram_tokens * (1 - prices.ram) + shared_tokens * (1 - prices.shared)

    def held_tokens(
        self, worker: Schedulable, prompt: Fingerprint, gpu_tokens: int
    ) -> tuple[int, int]:
        """Return how many of the prompt's tokens would come from RAM, and from the shared tier."""
        ram_end = max(gpu_tokens, self._whole_chunks(self._ram_of(worker), prompt))
        shared_end = 0 if self.tier.problem else self._whole_chunks(self._shared, prompt)
        return ram_end - gpu_tokens, max(0, shared_end - ram_end)

    def _whole_chunks(self, index: PrefixIndex, prompt: Fingerprint) -> int:
        """Return the matched tokens, rounded down, because LMCache stores only whole chunks."""
        tokens = prompt.tokens_in(index.match(prompt))
        return tokens - tokens % self.tier.identity.chunk_tokens

    def _ram_of(self, worker: Schedulable) -> PrefixIndex:
        connector = self.tier.connector
        owner = None if connector.ram_is_shared else worker
        generation = connector.ram_generation, owner.incarnation if owner else None
        if owner not in self._ram or self._ram[owner][0] != generation:
            self._ram[owner] = generation, PrefixIndex()
        return self._ram[owner][1]
