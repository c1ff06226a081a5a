"""What a model's tiers under the GPU are believed to hold, and what that is worth.

Each kind of entry lives as long as its tier: the GPU's until a sleep, RAM's until the process that
holds it restarts, and those on disk or in S3 for good.
"""

from collections.abc import Hashable

from engines.cache.tier import Tier
from engines.workers.worker import Worker
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.prefix_index import PrefixIndex

TYPICAL_BYTES_PER_TOKEN = 144 << 10


class TierIndex:
    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self._stored = PrefixIndex()
        self._ram: dict[Worker | None, tuple[Hashable, PrefixIndex]] = {}

    def add(self, worker: Worker, prompt: Fingerprint) -> None:
        tier, config = self.tier, self.tier.config
        token_bytes = tier.bytes_per_token or TYPICAL_BYTES_PER_TOKEN
        ram = self._ram_of(worker)
        owners = 1 if tier.connector.ram_is_shared else len(tier.workers)
        ram.capacity = config.ram_bytes // owners // token_bytes
        ram.add(prompt)
        if tier.shared and not tier.problem:
            self._stored.capacity = (
                1 << 62 if tier.s3 else config.options.folder_bytes // token_bytes
            )
            self._stored.add(prompt)

    def saving(self, worker: Worker, prompt: Fingerprint, on_gpu: int) -> float:
        """Tokens of prefill saved beyond the GPU's. LMCache loads whatever it finds, so a tier that
        is slower than recomputing makes this negative."""
        prices, (in_ram, stored) = self.tier.prices, self.holdings(worker, prompt, on_gpu)
        return in_ram * (1 - prices.ram) + stored * (1 - prices.shared)

    def holdings(self, worker: Worker, prompt: Fingerprint, on_gpu: int) -> tuple[int, int]:
        """The tokens that RAM would add to the GPU's, and the shared tier to those."""
        in_ram = max(on_gpu, self._whole_chunks(self._ram_of(worker), prompt))
        stored = 0 if self.tier.problem else self._whole_chunks(self._stored, prompt)
        return in_ram - on_gpu, max(0, stored - in_ram)

    def _whole_chunks(self, prefix_index: PrefixIndex, prompt: Fingerprint) -> int:
        tokens = prompt.tokens_in(prefix_index.match(prompt))
        return tokens - tokens % self.tier.identity.chunk_tokens

    def _ram_of(self, worker: Worker) -> PrefixIndex:
        connector = self.tier.connector
        owner = None if connector.ram_is_shared else worker
        generation = connector.ram_generation, owner and owner.incarnation
        if owner not in self._ram or self._ram[owner][0] != generation:
            self._ram[owner] = generation, PrefixIndex()
        return self._ram[owner][1]
