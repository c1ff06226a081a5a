"""Passes each finished request to the log, the metrics, the history and the dashboard."""

import asyncio
import logging
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import msgspec

from engines.lifecycle.pool import WorkerPool
from engines.tasks import now
from gateway.priority import Priority
from gateway.scheduler.router import Router
from gateway.telemetry import logs
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.token_sources import TokenSources
from gateway.usage.history import History
from gateway.usage.record import RequestRecord, first_token_times

log = logging.getLogger("gateway.requests")

FLUSH_SECONDS = 0.05
RECENT_REQUESTS = 100
# /status shows a hint, such as that vLLM lacks a flag, for this long after the last 400 with it.
HINT_SECONDS = 600
SAMPLE_SECONDS = 2
SAMPLES = 150
_QUEUE_READINGS_PER_SAMPLE = 8
_MAX_TTFTS_PER_SAMPLE = 10_000
# To bound its cost, TtftWindow keeps only this many quantiles of each sample's times.
_VALUES_PER_SAMPLE = 50


@dataclass(frozen=True, slots=True)
class Sample:
    """One point of the dashboard's charts."""

    time: float
    queued: int
    ttft_p50: float | None
    ttft_p95: float | None
    # This counts the prompt tokens by where their KV came from, such as "gpu" or "recomputed".
    tokens: dict[str, float]


class TtftWindow:
    """Gives the median and p95 time to first token over the dashboard's whole history."""

    def __init__(self, samples: int) -> None:
        # Each value is a time in seconds, with the number of streams that it stands for.
        self._samples: deque[list[tuple[float, float]]] = deque(maxlen=samples)

    def add_sample(self, ordered_seconds: Sequence[float]) -> None:
        count = min(len(ordered_seconds), _VALUES_PER_SAMPLE)
        weight = len(ordered_seconds) / max(1, count)
        picks = (ordered_seconds[int((index + 0.5) * weight)] for index in range(count))
        self._samples.append([(seconds, weight) for seconds in picks])

    def summary(self) -> dict[str, float] | None:
        values = sorted(value for sample in self._samples for value in sample)
        if not values:
            return None
        ranks = list(accumulate(weight for _, weight in values))

        def quantile(share: float) -> float:
            return values[bisect_right(ranks, share * ranks[-1])][0]

        return {"streams": round(ranks[-1]), "p50": quantile(0.5), "p95": quantile(0.95)}


class Observer:
    def __init__(
        self, workers: WorkerPool, router: Router, metrics: Metrics, requests: History
    ) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self.history: deque[Sample] = deque(maxlen=SAMPLES)
        # The latest requests of each priority waited for this many seconds in the queue.
        self.waits = {priority: deque[float](maxlen=RECENT_REQUESTS) for priority in Priority}
        self.ttft: dict[str, float] | None = None
        self._ttft_window = TtftWindow(SAMPLES)
        self._router = router
        self._metrics = metrics
        self._requests = requests
        self._token_sources = TokenSources(workers, router)
        self._ttfts: deque[float] = deque(maxlen=_MAX_TTFTS_PER_SAMPLE)
        self._unflushed: list[RequestRecord] = []
        self._hinted_at: dict[str, float] = {}

    @property
    def hints(self) -> list[str]:
        return [hint for hint, at in self._hinted_at.items() if now() - at < HINT_SECONDS]

    def finish(self, record: RequestRecord) -> None:
        """Queue a finished request for the log and the metrics. Batching them saves much CPU."""
        record.total = record.elapsed()
        if not self._unflushed:
            asyncio.get_running_loop().call_later(FLUSH_SECONDS, self.flush)
        self._unflushed.append(record)

    def flush(self) -> None:
        records, self._unflushed = self._unflushed, []
        self.recent += records
        self._metrics.count(records)
        self._requests.add(records)
        self._ttfts += first_token_times(records)
        for record in records:
            if record.worker:
                self.waits[record.priority].append(record.queue)
            if record.hint:
                if record.hint not in self._hinted_at:
                    log.warning("%s", record.hint)
                self._hinted_at[record.hint] = now()
        if records and log.isEnabledFor(logging.INFO):
            _log_requests(records)

    async def run(self) -> None:
        """Add a sample to the dashboard's history every SAMPLE_SECONDS."""
        while True:
            peak_queued = 0
            for _ in range(_QUEUE_READINGS_PER_SAMPLE):
                await asyncio.sleep(SAMPLE_SECONDS / _QUEUE_READINGS_PER_SAMPLE)
                peak_queued = max(peak_queued, self._router.queued_requests)
            ttfts = sorted(self._ttfts)
            self._ttfts.clear()
            self._ttft_window.add_sample(ttfts)
            self.ttft = self._ttft_window.summary()
            tokens = self._token_sources.count_new_tokens()
            self._metrics.count_tokens(tokens)
            median, p95 = _quantile(ttfts, 0.5), _quantile(ttfts, 0.95)
            tokens = {source: count for source, count in tokens.items() if count}
            self.history.append(Sample(time.time(), peak_queued, median, p95, tokens))


def _quantile(ordered: list[float], share: float) -> float | None:
    return ordered[int(share * len(ordered))] if ordered else None


def _log_requests(records: list[RequestRecord]) -> None:
    if logs.is_plain_text(log):
        logs.write_info(map(RequestRecord.line, records))
        return
    for record in records:
        # Most of what log.info costs is finding the caller's line, so the log record is made here.
        extra = {"fields": {"request": msgspec.to_builtins(record)}}
        made = log.makeRecord(log.name, logging.INFO, "", 0, record.line(), (), None, extra=extra)
        log.handle(made)
