"""Defines the gateway's Prometheus metrics. No client can choose the value of a label.

Counts are kept as plain numbers, because prometheus_client's counters take a lock for each update.
"""

import asyncio
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, cast

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from engines.cache.remote_tier import tier_state_of
from engines.lifecycle.phases import State
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker
from gateway.priority import Priority
from gateway.scheduler.router import Router
from gateway.telemetry import engine_metrics
from gateway.telemetry.problems import Kind, Problem
from gateway.usage.record import RequestRecord, first_token_times

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, math.inf)
# Each metric has a name, which gets the prefix kvgate_, its labels and its description.
_COUNTERS = {
    "requests": ("route model key status", "Finished requests."),
    "errors": ("code", "Requests refused or failed by the gateway."),
    "prompt_tokens": ("source", "Prompt tokens, by where they came from."),
    "tokens": ("model type", "Input, cached (a part of the input) and output tokens."),
    "worker_wakes": ("worker", "Wakes from sleep."),
    "worker_restarts": ("worker", "Restarts of the worker's process."),
    "predicted_cached_tokens": ("worker", "Predicted, for replies that report theirs."),
    "reported_cached_tokens": ("worker", "Cached tokens as replies report them."),
    "cached_tokens_error": ("worker", "The sum of the predictions' absolute errors."),
}
_GAUGES = {
    "problems": ("kind", "The problems that /status lists."),
    "queued_requests": ("", "Requests waiting in the gateway."),
    "priority_queued_requests": ("priority", "Waiting requests, by priority."),
    "wanted_replicas": ("model", "The workers that a model on joined hosts should have."),
    "worker_state": ("worker state", "1 for each worker's state."),
    "worker_requests": ("worker", "Requests in flight from this gateway."),
    "worker_kv_usage": ("worker", "The share of the KV memory that is in use."),
    "worker_tier_degraded": ("worker", "1 while the worker's KV tier has a problem."),
    "worker_outlier": ("worker", "1 while the worker is taken out for failing requests."),
}
_HISTOGRAMS = {
    "time_to_first_token": ("model", "From a streamed request's arrival to its first token."),
    "queue_wait": ("model", "Time in the gateway's queue, including any wake."),
    "priority_wait": ("priority", "Time in the gateway's queue, by priority."),
    "request_duration": ("model", "From a request's arrival to the end of its reply."),
}

_LABELS = attrgetter("route", "model", "key", "status", "error", "priority")
_TOKEN_COUNTS = {
    "input": attrgetter("prompt_tokens"),
    "cached": attrgetter("cached_tokens"),
    "output": attrgetter("output_tokens"),
}

# This maps a metric's name to its values, by the values of their labels.
_Series = defaultdict[str, dict[tuple[object, ...], float]]


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * len(_BUCKET_SECONDS)
        self.total_seconds = 0.0

    def add(self, seconds: list[float]) -> None:
        self.total_seconds += sum(seconds)
        for each in seconds:
            self.counts[bisect_left(_BUCKET_SECONDS, each)] += 1


class Metrics:
    def __init__(
        self, workers: WorkerPool, router: Router, wanted_replicas: Callable[[], Mapping[str, int]]
    ) -> None:
        self._wanted_replicas = wanted_replicas
        self._workers = workers
        self._router = router
        self._process = ProcessCollector(registry=None)
        self._counts: _Series = defaultdict(lambda: defaultdict(float))
        self._histograms = {name: defaultdict[str, _Histogram](_Histogram) for name in _HISTOGRAMS}
        self._histograms["priority_wait"].update((each, _Histogram()) for each in Priority)

    def count(self, records: list[RequestRecord]) -> None:
        """Count the records that have the same labels together, which is much faster."""
        groups = defaultdict[tuple[Any, ...], list[RequestRecord]](list)
        for record in records:
            groups[_LABELS(record)].append(record)
        ttft, queue_wait, priority_wait, duration = self._histograms.values()
        requests, tokens = self._counts["requests"], self._counts["tokens"]
        for (route, model, key, status, error, priority), group in groups.items():
            model = model or ""
            requests[route, model, key or "", status] += len(group)
            if error:
                self._counts["errors"][(error,)] += len(group)
            if counted := [each for each in group if each.prompt_tokens]:
                for kind, count_of in _TOKEN_COUNTS.items():
                    tokens[model, kind] += sum(filter(None, map(count_of, counted)))
            if sent := [each for each in group if each.worker]:
                queue_wait[model].add(waits := [each.queue for each in sent])
                priority_wait[priority].add(waits)
                duration[model].add([each.total for each in sent])
            if ttfts := first_token_times(group):
                ttft[model].add(ttfts)

    def count_tokens(self, tokens: Mapping[str, float]) -> None:
        for source, count in tokens.items():
            self._counts["prompt_tokens"][(source,)] += count

    async def page(self, problems: list[Problem]) -> bytes:
        """Return the gateway's metrics and its launched engines', in Prometheus's text format."""
        pages = await engine_metrics.scrape(self._workers)
        # The values are copied here on the event loop, and only the formatting runs in a thread.
        series, histograms = self._current_series(), list(self._histogram_families())
        series["problems"] = {(kind,): sum(p.kind is kind for p in problems) for kind in Kind}

        def render() -> bytes:
            families = [*self._process.collect(), *_families(series), *histograms]
            registry = cast(Any, SimpleNamespace(collect=lambda: families))
            return generate_latest(registry) + engine_metrics.merge(pages).encode()

        return await asyncio.to_thread(render)

    def _histogram_families(self) -> Iterator[Metric]:
        for name, (label, about) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"kvgate_{name}_seconds", about, labels=[label])
            for value, histogram in self._histograms[name].items():
                bounds = map(floatToGoString, _BUCKET_SECONDS)
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                family.add_metric([value], buckets, histogram.total_seconds)
            yield family

    def _current_series(self) -> _Series:
        series: _Series = defaultdict(dict, {name: {**each} for name, each in self._counts.items()})
        series["queued_requests"][()] = self._router.queued_requests
        for priority, waits in self._router.waits_by_priority().items():
            series["priority_queued_requests"][(priority,)] = len(waits)
        for model, replicas in self._wanted_replicas().items():
            series["wanted_replicas"][(model,)] = replicas
        # During a reload, two workers may share a name. The newer comes last, so its values win.
        for worker in self._workers:
            for state in State:
                series["worker_state"][worker.name, state] = worker.state is state
            for name, value in self._values_of(worker).items():
                series[name][(worker.name,)] = value
        return series

    def _values_of(self, worker: Worker) -> dict[str, float]:
        load = self._router.load_of(worker)
        accuracy = load.estimates.accuracy
        tier = tier_state_of(worker)
        return {
            "worker_requests": worker.activity.in_flight,
            "worker_kv_usage": worker.stats.kv_usage,
            "worker_tier_degraded": tier is not None and tier.problem is not None,
            "worker_outlier": load.outcomes.outlier_cause is not None,
            "worker_wakes": worker.sleeper.wakes,
            "worker_restarts": worker.restarts,
            "predicted_cached_tokens": accuracy.predicted,
            "reported_cached_tokens": accuracy.actual,
            "cached_tokens_error": accuracy.error,
        }


def _families(series: _Series) -> Iterator[Metric]:
    for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for name, (labels, about) in table.items():
            family = kind(f"kvgate_{name}", about, labels=labels.split())
            for label_values, value in series[name].items():
                family.add_metric(list(map(str, label_values)), value)
            yield family
