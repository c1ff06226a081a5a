import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.cache.connector import TierConfig
from engines.cache.multiprocess import Multiprocess
from engines.cache.offload import Offload
from engines.cache.options import CacheOptions, S3Options
from engines.cache.spare_ram import SpareRam
from engines.cache.stores import Stores
from engines.cache.tier import Tier
from engines.lifecycle.phases import Phase
from engines.versions import Mode
from gateway.scheduler.estimates import Usage
from gateway.scheduler.tier_index import NO_LOADS, RecomputePrice, TierIndex
from gateway.scheduler.tier_sizing import RamSizeEstimator
from tests.gateway.scheduler.harness import Harness, prompt_of

TOKEN_BYTES = 144 << 10
DOCUMENT = ("document", 8192)
PROMPT = prompt_of(DOCUMENT)
STORED = PROMPT.ends[-1] // 256 * 256
IDLE = RecomputePrice(seconds_per_token=30e-6, weight=1, wait_seconds=0)


class Worker:
    incarnation = 0
    starts_on_demand = False
    phase = Phase.READY
    launch = SimpleNamespace(gpus=["0"])


def index_of(mode, ram_tokens=0, bytes_per_second=None):
    identity = SimpleNamespace(mode=mode, device="gpu", chunk_tokens=256)
    options = CacheOptions(s3=S3Options("b.h"))
    stores = Stores(identity, options, Path())
    config = TierConfig(options, ram_tokens * TOKEN_BYTES, stores, Path())
    connector = Offload(config) if mode is Mode.NATIVE else Multiprocess(config, [], Path("s"))
    connector.problem = None
    link = {"bytes_per_second": bytes_per_second, "latency_seconds": 0.001, "stalled": False}
    connector.report = {"s3": link}
    return TierIndex(Tier(identity, connector, SpareRam(1 << 40)))


def harness_with(index):
    harness = Harness(1, tiers=index)
    index.add(harness.workers[0], PROMPT, 0, NO_LOADS)
    return harness


def test_a_workers_own_ram_lasts_through_its_sleep_but_not_through_its_restart():
    writer, other = Worker(), Worker()
    index = index_of(Mode.NATIVE, ram_tokens=1 << 20, bytes_per_second=1e12)
    index.tier.workers += [writer, other]
    index.add(writer, PROMPT, 0, NO_LOADS)

    def loads(worker, gpu_tokens=0):
        plan = index.plan(worker, PROMPT, gpu_tokens, IDLE, 0)
        return plan.ram_tokens, plan.shared_tokens

    assert (loads(writer, STORED), loads(other)) == ((0, 0), (0, STORED))
    index.note_lost_gpu_cache(writer)
    assert loads(writer) == (STORED, 0)
    writer.incarnation += 1
    assert loads(writer) == (0, STORED)
    index.tier.stores.problems["s3"] = "The bucket can't be listed."
    assert loads(writer) == (0, STORED)
    asyncio.run(index.tier.record_check("it missed"))
    assert loads(writer) == (0, 0)


def test_a_removed_workers_own_ram_no_longer_counts():
    index, spare = index_of(Mode.NATIVE, ram_tokens=1 << 20), Worker()
    index.tier.workers.append(spare)
    index.add(spare, PROMPT, 0, NO_LOADS)
    assert index.ram_used_tokens >= STORED
    scheduler = Harness(1).scheduler
    scheduler.loads[spare] = SimpleNamespace(tiers=index)
    scheduler.remove(spare)
    assert index.ram_used_tokens == 0


def test_a_load_is_planned_only_while_the_link_and_its_queue_beat_recomputing():
    index, worker = index_of(Mode.MULTIPROCESS, bytes_per_second=12e9), Worker()
    index.add(worker, PROMPT, 0, NO_LOADS)
    planned = []
    for _ in range(3):
        plan = index.plan(worker, PROMPT, 0, IDLE, now=0)
        index.begin(plan, now=0)
        planned.append(plan.shared_tokens)
    assert planned == [STORED, STORED, 0]
    assert index.plan(worker, PROMPT, 0, RecomputePrice(30e-6, 2, 0), now=0).shared_tokens
    assert index.plan(worker, PROMPT, 0, IDLE, now=1).shared_tokens
    asyncio.run(index.tier.record_check("it answered wrongly", is_wrong=True))
    assert index.plan(worker, PROMPT, 0, IDLE, now=1) == NO_LOADS


@pytest.mark.parametrize(("bytes_per_second", "starts_at_once"), [(5e9, True), (1e8, False)])
def test_a_request_that_will_load_does_not_queue_behind_prefills(bytes_per_second, starts_at_once):
    harness = harness_with(index_of(Mode.MULTIPROCESS, bytes_per_second=bytes_per_second))
    running, queued = harness.submit(("a", 8000)), harness.submit(("b", 8000))
    backlog = harness.ranks[0].backlog.seconds(harness.now)
    assert (bool(running.lease), bool(queued.lease)) == (True, False)
    assert bool(harness.submit(DOCUMENT, ("question", 50)).lease) == starts_at_once
    assert harness.ranks[0].backlog.seconds(harness.now) == backlog


@pytest.mark.parametrize(("hit_rate", "starts_at_once"), [(0.9, True), (0.5, False)])
def test_unseen_prompts_count_as_loads_while_the_bucket_has_most(hit_rate, starts_at_once):
    index = index_of(Mode.MULTIPROCESS, bytes_per_second=2e10)
    index.tier.connector.report["s3"]["hit_rate"] = hit_rate
    harness = harness_with(index)
    first, second = harness.submit(("a", 8000)), harness.submit(("b", 8000))
    assert (bool(first.lease), bool(second.lease)) == (True, starts_at_once)


@pytest.mark.parametrize(("request_seconds", "starts_at_once"), [(0.2, True), (60, False)])
def test_a_download_begins_while_the_request_waits_for_memory(request_seconds, starts_at_once):
    harness = harness_with(index_of(Mode.MULTIPROCESS, bytes_per_second=1e10))
    harness.poll(kv_tokens=20_000)
    harness.first_token(harness.submit(("running", 16_000)))
    harness.loads[0].estimates.request_seconds.add(request_seconds)
    assert bool(harness.submit(DOCUMENT, ("question", 50)).lease) == starts_at_once


def test_a_prefill_costs_more_on_a_busy_gpu_and_less_again_afterwards():
    harness = harness_with(index_of(Mode.MULTIPROCESS, bytes_per_second=1e9))
    [load] = harness.loads
    assert load.ranks[0].planner.recompute_price(8000, harness.now).weight == 1
    for number in range(30):
        harness.finish(harness.submit((number, 8000)))
    assert load.ranks[0].planner.recompute_price(8000, harness.now).weight > 4
    assert load.ranks[0].planner.recompute_price(8000, harness.now + 30).weight == pytest.approx(
        1, abs=0.01
    )


@pytest.mark.parametrize(("cached_tokens", "samples"), [(0, 1), (7936, 0)])
def test_a_load_that_nobody_planned_is_not_mistaken_for_a_fast_prefill(cached_tokens, samples):
    harness = harness_with(index_of(Mode.MULTIPROCESS, bytes_per_second=1e9))
    harness.finish(harness.submit(("another host's", 8000)), Usage(8000, 5, cached_tokens))
    assert harness.loads[0].speed.ttft.samples == samples


def test_the_hit_rate_is_estimated_for_other_sizes_of_ram():
    estimator = RamSizeEstimator()
    prompts = [prompt_of((number, 1024)) for number in range(15)]
    for prompt in prompts * 10:
        estimator.add(prompt, gpu_tokens=0, ram_capacity_tokens=10 * 1024)
    assert estimator.hit_rates() == pytest.approx({0.5: 0, 1: 0, 2: 0.9, 4: 0.9}, abs=0.03)
