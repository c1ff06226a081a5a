"""Counts prompt tokens by where their KV came from: the GPU's cache, a KV tier, or recomputing.

It reads the engines' own counters, which also cover the replies that report no usage.
"""

from collections import Counter, defaultdict

from engines.vllm.metrics import EngineMetrics
from engines.workers.pool import WorkerPool
from engines.workers.worker import Worker, WorkerListener
from gateway.routing.router import Router


class TokenSources(WorkerListener):
    def __init__(self, workers: WorkerPool, router: Router) -> None:
        self._workers = workers
        self._router = router
        self._last_stats: dict[Worker, EngineMetrics] = {}
        self._last_expected: dict[Worker, Counter[str]] = {}
        workers.subscribe(self)

    def worker_removed(self, worker: Worker) -> None:
        self._last_stats.pop(worker, None)
        self._last_expected.pop(worker, None)

    def count_new_tokens(self) -> dict[str, float]:
        """Return the prompt tokens of all workers since the last call, by their source."""
        tokens: defaultdict[str, float] = defaultdict(float)
        for worker in self._workers:
            if not worker.has_started:
                continue
            stats = worker.stats
            before = self._last_stats.get(worker, stats)
            self._last_stats[worker] = stats
            prompt_tokens = stats.prompt_tokens - before.prompt_tokens
            if prompt_tokens <= 0:
                continue
            gpu_tokens = min(prompt_tokens, max(0, stats.gpu_hits - before.gpu_hits))
            external_hits = (stats.external_hits or 0) - (before.external_hits or 0)
            loaded_tokens = min(prompt_tokens - gpu_tokens, max(0, external_hits))
            tokens["gpu"] += gpu_tokens
            tokens["recomputed"] += prompt_tokens - gpu_tokens - loaded_tokens
            for tier_name, share in self._tier_shares(worker).items():
                tokens[tier_name] += loaded_tokens * share
        return tokens

    def _tier_shares(self, worker: Worker) -> dict[str, float]:
        """Estimate each tier's share of the loaded tokens, which the engine does not report."""
        load = self._router.load_of(worker)
        if not load.tiers:
            return {"external": 1}
        shared_tier = load.tiers.tier.shared
        if not shared_tier:
            return {"ram": 1}
        expected = load.expected_tier_tokens - self._last_expected.get(worker, Counter())
        self._last_expected[worker] = load.expected_tier_tokens.copy()
        ram_share = expected["ram"] / expected.total() if expected.total() else 0
        return {"ram": ram_share, shared_tier: 1 - ram_share}
