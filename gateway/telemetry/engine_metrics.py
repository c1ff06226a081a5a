"""Passes on launched engines' own metrics, which Prometheus can't reach on their sockets."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from engines.vllm.client import EngineFault
from engines.workers.worker import Worker

SCRAPE_SECONDS = 2
_PREFIXES = ("vllm:", "lmcache:")


async def scrape(workers: Iterable[Worker]) -> dict[str, str]:
    """Fetch each launched worker's metrics page, by worker name. A failed fetch gives no text."""
    launched = [worker for worker in workers if worker.endpoint.socket and worker.has_started]
    pages = await asyncio.gather(*map(_fetch_page, launched))
    return {worker.name: page for worker, page in zip(launched, pages, strict=True)}


def merge(pages: Mapping[str, str]) -> list[Metric]:
    """Join the pages' vLLM and LMCache series, and label each series with its worker's name."""
    merged: dict[str, Metric] = {}
    for worker_name, page in pages.items():
        # A line that can't be parsed costs the rest of that worker's page, and no other's.
        with suppress(ValueError):
            for family in text_string_to_metric_families(page):
                if family.name.startswith(_PREFIXES):
                    empty = Metric(family.name, family.documentation, family.type)
                    merged.setdefault(family.name, empty).samples.extend(
                        sample._replace(labels={**sample.labels, "worker": worker_name})
                        for sample in family.samples
                    )
    return list(merged.values())


async def _fetch_page(worker: Worker) -> str:
    with suppress(EngineFault):
        status, page = await worker.client.call("GET", "/metrics", seconds=SCRAPE_SECONDS)
        if status == 200:
            return page.decode(errors="replace")
    return ""
