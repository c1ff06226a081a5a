"""Takes each finished request to the log, the metrics, the trace and the dashboard."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from dataclasses import asdict, dataclass

from engines.vllm.metrics import EngineMetrics
from engines.workers.worker import Worker
from gateway.fleet.registry import Fleet
from gateway.proxy.record import RequestRecord
from gateway.routing.router import Router
from gateway.telemetry import logs, tracing
from gateway.telemetry.metrics import Metrics

log = logging.getLogger("gateway.requests")

BOOK_SECONDS = 0.05
RECENT_REQUESTS = 100
SAMPLE_SECONDS = 2
SAMPLES = 150
_MAX_WAITS = 10_000  # in one sample


@dataclass(frozen=True, slots=True)
class Sample:
    time: float
    queued: int
    ttft_p50: float | None
    ttft_p95: float | None
    tokens: dict[str, float]  # of prompts, by where they came from


class Observer:
    def __init__(self, fleet: Fleet, router: Router) -> None:
        self.metrics = Metrics(fleet, router)
        self.tracer = tracing.from_environment()
        self.recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self.history: deque[Sample] = deque(maxlen=SAMPLES)
        self._fleet = fleet
        self._router = router
        self._waits: deque[float] = deque(maxlen=_MAX_WAITS)
        self._seen: dict[Worker, EngineMetrics] = {}
        self._unbooked: list[RequestRecord] = []
        self._hinted: set[str] = set()

    def finish(self, record: RequestRecord) -> None:
        """Records are booked in batches, which costs a fraction of booking each by itself."""
        record.total = record.elapsed()
        if not self._unbooked:
            asyncio.get_running_loop().call_later(BOOK_SECONDS, self.book)
        self._unbooked.append(record)

    def book(self) -> None:
        records, self._unbooked = self._unbooked, []
        self.recent += records
        self.metrics.count(records)
        self._waits += (r.first_token for r in records if r.streamed and r.first_token is not None)
        for hint in {record.hint for record in records if record.hint} - self._hinted:
            self._hinted.add(hint)
            log.warning("%s", hint)
        for record in records if log.isEnabledFor(logging.INFO) else ():
            # Made by hand, since finding the caller's line is most of what a log call costs.
            fields = {"fields": {"request": asdict(record)}} if logs.wants_fields() else None
            line = record.line()
            log.handle(log.makeRecord(log.name, logging.INFO, "", 0, line, (), None, extra=fields))

    async def run(self) -> None:
        while True:
            peak = 0
            for _ in range(4 * SAMPLE_SECONDS):
                await asyncio.sleep(0.25)
                peak = max(peak, len(self._router.queued))
            waits = sorted(self._waits)
            self._waits.clear()
            p50, p95 = (waits[int(share * len(waits))] if waits else None for share in (0.5, 0.95))
            self.history.append(Sample(time.time(), peak, p50, p95, self._count_tokens()))

    def close(self) -> None:
        self.book()
        if self.tracer:
            self.tracer.close()

    def _count_tokens(self) -> dict[str, float]:
        """By the engines' own counters, which also cover replies that report no usage."""
        tokens: defaultdict[str, float] = defaultdict(float)
        before, self._seen = self._seen, {w: w.stats for w in self._fleet.workers if w.up_since}
        for worker, stats in self._seen.items():
            old = before.get(worker, stats)
            if (prompt := stats.prompt_tokens - old.prompt_tokens) <= 0:
                continue
            gpu = min(prompt, max(0, stats.gpu_hits - old.gpu_hits))
            loaded = min(
                prompt - gpu, max(0, (stats.external_hits or 0) - (old.external_hits or 0))
            )
            tokens["gpu"] += gpu
            tokens["recomputed"] += prompt - gpu - loaded
            for tier, share in self._split(worker).items():
                tokens[tier] += loaded * share
        self.metrics.count_tokens(tokens)
        return {source: count for source, count in tokens.items() if count}

    def _split(self, worker: Worker) -> dict[str, float]:
        """An engine does not say which of LMCache's tiers it loaded from, so the index does."""
        replica = self._router.replicas[worker]
        if not replica.tiers:
            return {"external": 1}
        if not (shared := replica.tiers.tier.shared):
            return {"ram": 1}
        expected, replica.tier_tokens = replica.tier_tokens, Counter()
        in_ram = expected["ram"] / expected.total() if expected.total() else 0
        return {"ram": in_ram, shared: 1 - in_ram}
