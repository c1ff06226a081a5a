"""Estimates the hit rate that past prompts would have had with more or less RAM, or fp8 KV."""

from gateway.request.fingerprint import Fingerprint
from gateway.scheduler.prefix_index import PrefixIndex

RAM_FACTORS = (0.5, 1, 2, 4)
# A token's KV takes half the bytes in fp8, so this many times the tokens fit everywhere.
FP8_FACTOR = 2


class RamSizeEstimator:
    """Simulates caches of several sizes, each as an LRU cache that sees every prompt."""

    def __init__(self) -> None:
        self._indexes = {factor: PrefixIndex() for factor in RAM_FACTORS}
        self._fp8_gpus = PrefixIndex()
        self._cached_tokens = dict.fromkeys(RAM_FACTORS, 0)
        self._fp8_cached_tokens = self._prompt_tokens = 0

    def add(
        self,
        prompt: Fingerprint,
        gpu_tokens: int,
        ram_capacity_tokens: int,
        gpu_capacity_tokens: int = 0,
    ) -> None:
        """Count a prompt that had `gpu_tokens` cached on its GPU. Capacities span all workers."""

        def serve(index: PrefixIndex, capacity_tokens: float) -> int:
            cached_tokens = max(gpu_tokens, prompt.tokens_in(index.match(prompt)))
            index.capacity_tokens = int(capacity_tokens)
            index.add(prompt)
            return cached_tokens

        self._prompt_tokens += prompt.tokens
        hits = {}
        for factor, index in self._indexes.items():
            hits[factor] = serve(index, factor * ram_capacity_tokens)
            self._cached_tokens[factor] += hits[factor]
        # The GPUs and RAM see the same prompts, so only the larger of the two decides the hit rate.
        if gpu_capacity_tokens > ram_capacity_tokens:
            self._fp8_cached_tokens += serve(self._fp8_gpus, FP8_FACTOR * gpu_capacity_tokens)
        else:
            self._fp8_cached_tokens += hits[FP8_FACTOR]

    def hit_rates(self) -> dict[float, float]:
        """Estimate the share of prompt tokens that would be cached if the RAM tier were resized.

        Each key is a size, where 2 means twice the present RAM. Hits on the GPU are included.
        """
        total = max(1, self._prompt_tokens)
        return {factor: tokens / total for factor, tokens in self._cached_tokens.items()}

    def fp8_hit_rate(self) -> float:
        """Estimate the share of prompt tokens that would be cache hits if the KV were fp8.

        This counts hits on the GPU and in a RAM tier of the present size.
        """
        return self._fp8_cached_tokens / max(1, self._prompt_tokens)
