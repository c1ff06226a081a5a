"""Counts prompt tokens by where their KV came from: the GPU's cache, a KV tier, or recomputing.

It reads the engines' own counters, which also cover the replies that report no usage.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from engines.cache.tier import tier_of
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker, WorkerListener
from engines.vllm.metrics import EngineMetrics
from gateway.scheduler.router import Router


@dataclass
class _Counted:
    """The values of one worker's counters when its tokens were last counted."""

    stats: EngineMetrics
    tier_hits: Counter[str] = field(default_factory=Counter)
    check_tokens: Counter[str] = field(default_factory=Counter)


class TokenSources(WorkerListener):
    def __init__(self, workers: WorkerPool, router: Router) -> None:
        self._router = router
        self._counted: dict[Worker, _Counted] = {}
        workers.subscribe(self)

    def worker_probed(self, worker: Worker) -> None:
        # A worker's tokens are counted from the first reading of its metrics. That reading comes
        # before kvgate sends the worker any prompts to test its KV tiers.
        self._counted.setdefault(worker, _Counted(worker.stats))

    def worker_removed(self, worker: Worker) -> None:
        self._counted.pop(worker, None)

    def count_new_tokens(self) -> dict[str, float]:
        """Return the prompt tokens of all workers since the last call, by their source."""
        tokens: defaultdict[str, float] = defaultdict(float)
        for worker, counted in self._counted.items():
            if worker.has_started and (served := self._new_tokens_of(worker, counted)):
                for source, count in served.items():
                    tokens[source] += count
                if tier := tier_of(worker):
                    tier.record_tokens(served)
        return tokens

    def _new_tokens_of(self, worker: Worker, counted: _Counted) -> dict[str, float]:
        stats, before = worker.stats, counted.stats
        counted.stats = stats
        total = stats.prompt_tokens - before.prompt_tokens
        if total <= 0 or not stats.continues(before):
            return {}
        gpu = min(total, max(0, stats.gpu_hits - before.gpu_hits))
        loaded = min(total - gpu, max(0, (stats.external_hits or 0) - (before.external_hits or 0)))
        tokens = {"gpu": gpu, "loaded": loaded, "recomputed": total - gpu - loaded}
        # Subtract the prompts that kvgate itself sent to test the KV tiers.
        for source, count in tokens.items():
            own = worker.activity.check_tokens[source] - counted.check_tokens[source]
            own = min(int(count), own)
            counted.check_tokens[source] += own
            tokens[source] -= own
        loaded, hits = tokens.pop("loaded"), self._tier_hits(worker, counted)
        return tokens | {name: loaded * count / hits.total() for name, count in hits.items()}

    def _tier_hits(self, worker: Worker, counted: _Counted) -> Counter[str]:
        """Return weights for splitting the engine's external hits, which are one total, by tier.

        The weights are each tier's hits since the last call, or since start-up if there were none.
        """
        if not (index := self._router.load_of(worker).tiers):
            return Counter(["external"])
        before, counted.tier_hits = counted.tier_hits, index.hit_tokens()
        recent = counted.tier_hits - before
        return recent or +counted.tier_hits or Counter(index.tier.names[-1:] or ["ram"])
