"""Prometheus metrics. Every label's values come from the settings or the engines, not clients."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from engines.vllm.client import EngineFault
from engines.workers.worker import State, Worker
from gateway.fleet.registry import Fleet
from gateway.proxy.record import RequestRecord
from gateway.routing.router import Router

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SCRAPE_SECONDS = 2
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_SAMPLE = re.compile(r"((?:vllm|lmcache):\w+)(?:\{(.*)\})?( .*)")


class Metrics:
    def __init__(self, fleet: Fleet, router: Router) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._fleet = fleet
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Workers(fleet, router))

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"kvgate_{name}", about, labels, registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(
                f"kvgate_{name}_seconds", about, ["model"], registry=registry, buckets=_BUCKETS
            )

        self._requests = counter(
            "requests", "Finished requests.", "route", "model", "key", "status"
        )
        self._errors = counter("errors", "Requests refused or failed by the gateway.", "code")
        self._tokens = counter("prompt_tokens", "Prompt tokens, by where they came from.", "source")
        self._ttft = seconds("time_to_first_token", "Of streamed requests, from their arrival.")
        self._queue = seconds("queue_wait", "In the gateway, waking included.")
        self._total = seconds("request_duration", "From arrival to the reply's end.")

    def count(self, records: Iterable[RequestRecord]) -> None:
        alike: defaultdict[tuple[str, str, str, int], list[RequestRecord]] = defaultdict(list)
        for record in records:
            alike[record.route, record.model or "", record.key or "", record.status].append(record)
            if record.error:
                self._errors.labels(record.error).inc()
        for labels, group in alike.items():
            self._requests.labels(*labels).inc(len(group))
            ttft, queue, total = (
                h.labels(labels[1]) for h in (self._ttft, self._queue, self._total)
            )
            for record in group:
                if record.worker:
                    queue.observe(record.queue)
                    total.observe(record.total)
                if record.streamed and record.first_token is not None:
                    ttft.observe(record.first_token)

    def count_tokens(self, tokens: Mapping[str, float]) -> None:
        for source, count in tokens.items():
            self._tokens.labels(source).inc(count)

    async def page(self) -> bytes:
        private = [w for w in self._fleet.workers if w.endpoint.socket and w.up_since]
        pages = await asyncio.gather(*map(_scrape, private))
        merged = await asyncio.to_thread(merge, [w.name for w in private], pages)
        return generate_latest(self._registry) + merged.encode()


class _Workers(Collector):
    def __init__(self, fleet: Fleet, router: Router) -> None:
        self._fleet = fleet
        self._router = router

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("kvgate_queued_requests", "Waiting now.", len(self._router.queued))
        states = GaugeMetricFamily(
            "kvgate_worker_state", "1 for each worker's state.", labels=["worker", "state"]
        )
        families = {
            name: kind(f"kvgate_{name}", about, labels=["worker"])
            for name, kind, about in (
                ("worker_requests", GaugeMetricFamily, "In flight from this gateway."),
                ("worker_kv_usage", GaugeMetricFamily, "The share of KV memory in use."),
                ("worker_tier_degraded", GaugeMetricFamily, "1 while its KV tier has a problem."),
                ("worker_wakes", CounterMetricFamily, "Wakes from sleep."),
                ("worker_restarts", CounterMetricFamily, "Restarts of its process."),
                ("predicted_cached_tokens", CounterMetricFamily, "For replies that report theirs."),
                ("reported_cached_tokens", CounterMetricFamily, "As those replies report them."),
                ("cached_tokens_error", CounterMetricFamily, "The sum of the differences' sizes."),
            )
        }
        # While one is replaced by another at the same address, the newer speaks for both.
        for name, worker in {worker.name: worker for worker in self._fleet.workers}.items():
            replica = self._router.replicas[worker]
            for state in State:
                states.add_metric([name, state], worker.state is state)
            values = (
                worker.activity.in_flight,
                worker.stats.kv_usage,
                bool(replica.tiers and replica.tiers.tier.problem),
                worker.sleeper.wakes,
                worker.restarts,
                replica.accuracy.predicted,
                replica.accuracy.actual,
                replica.accuracy.error,
            )
            for family, value in zip(families.values(), values, strict=True):
                family.add_metric([name], value)
        yield states
        yield from families.values()


async def _scrape(worker: Worker) -> str:
    with suppress(EngineFault):
        status, page = await worker.client.call("GET", "/metrics", seconds=SCRAPE_SECONDS)
        return page.decode(errors="replace") if status == 200 else ""
    return ""


def merge(workers: Sequence[str], pages: Sequence[str]) -> str:
    """The engines' own series, labelled by worker, with each family in one piece."""
    families: dict[str, tuple[dict[str, str], list[str]]] = {}
    for worker, page in zip(workers, pages, strict=True):
        family = "\0"
        for line in page.splitlines():
            if line.startswith(("# HELP ", "# TYPE ")):
                family = line.split(" ")[2]
                families.setdefault(family, ({}, []))[0].setdefault(line[:6], line)
            elif match := _SAMPLE.fullmatch(line):
                name, labels, value = match.groups()
                _, samples = families.setdefault(
                    family if name.startswith(family) else name, ({}, [])
                )
                samples.append(
                    f'{name}{{worker="{worker}"{"," if labels else ""}{labels or ""}}}{value}'
                )
    wanted = ((*notes.values(), *samples) for notes, samples in families.values() if samples)
    return "".join(f"{line}\n" for lines in wanted for line in lines)
