import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.cache import spare_ram
from engines.cache.connector import TierConfig
from engines.cache.offload import ElasticOffload
from engines.cache.options import CacheOptions
from engines.cache.spare_ram import SpareRam
from engines.lifecycle.footprint import Footprint
from engines.lifecycle.phases import Desired, Goal, Phase
from engines.tasks import background
from engines.vllm.command import Launch


class Worker:
    launch = True

    def __init__(self, phase=Phase.READY, level=None, is_pinned=False, may_stop=False, pins=False):
        self.phase, self.hooks = phase, [Footprint(host_bytes=1000)]
        self.hooks[0].process_bytes, self.hooks[0].sleeping_weight_bytes = 50, 300
        self.sleep_policy = SimpleNamespace(allowed=bool(level), level=level)
        self.sleeper = SimpleNamespace(has_pinned_weights=is_pinned)
        self.may_stop, self.desired = may_stop, Desired(Goal.SERVE, pins_weights=pins)


class Connector:
    def __init__(self, gpus, held_bytes=0):
        self.gpus_in_use, self.ram_report = gpus, {"capacity_bytes": held_bytes}
        self.frozen_bytes = {}


@pytest.mark.parametrize(
    ("workers", "available", "spare"),
    [
        ([Worker()], 950, 500),
        ([Worker()], 400, 300),
        ([Worker()], 80, 0),
        ([Worker(Phase.STARTING)], 400, 250),
        ([Worker(Phase.DORMANT, level=1)], 400, 300),
        ([Worker(level=1)], 600, 200),
        ([Worker(level=1, is_pinned=True)], 300, 200),
        ([Worker(level=2)], 400, 300),
        # A model on demand keeps its weights only once it is given the room.
        ([Worker(Phase.PARKED, level=1, may_stop=True)], 400, 300),
        ([Worker(level=1, may_stop=True, pins=True)], 600, 200),
        # The kernel shows the whole machine to a job whose limit it does not enforce.
        ([Worker(level=1), Worker(level=1)], 9000, 200),
    ],
)
def test_the_tiers_get_what_workers_and_other_programs_leave(workers, available, spare):
    ram = SpareRam(1000)
    for worker in workers:
        ram.attach(worker)
    assert ram.spare_bytes(available) == pytest.approx(spare, abs=1)


async def test_models_that_run_share_by_gpus_and_keep_what_they_hold(monkeypatch):
    monkeypatch.setattr(spare_ram, "available_memory_bytes", lambda: 201)
    monkeypatch.setattr(spare_ram, "MEASURE_SECONDS", 0.001)
    ram, small, large = SpareRam(1000), Connector(1, held_bytes=300), Connector(3)

    async def until_limit(connector, limit_bytes):
        while getattr(connector, "ram_limit_bytes", None) not in (limit_bytes, limit_bytes + 1):
            await asyncio.sleep(0.001)

    async with asyncio.timeout(10), background(ram.keep_sharing_with(small)):
        await until_limit(small, 400)
        async with background(ram.keep_sharing_with(large)):
            await until_limit(small, 100)
            await until_limit(large, 300)
        await until_limit(small, 400)


@pytest.mark.parametrize(("used_mib", "capacity_mib", "kept_mib"), [(0, 0, 0), (1000, 9216, 1024)])
async def test_a_tier_shrinks_to_its_chunks_and_is_told_so_before_its_worker_is_parked(
    used_mib, capacity_mib, kept_mib
):
    offload = ElasticOffload(TierConfig(CacheOptions(), 0, None, None, is_elastic=True))
    offload.ram_limit_bytes, limits = 40 << 30, []
    ram = {"used_bytes": used_mib << 20, "capacity_bytes": capacity_mib << 20}

    async def read_report(_socket, limit_bytes):
        limits.append(limit_bytes)
        ram["capacity_bytes"] = min(ram["capacity_bytes"], limit_bytes // (256 << 20) * (256 << 20))
        return {"ram": ram}

    offload._read_report, worker = read_report, Worker()
    worker.launch = Launch((), {}, Path("0.sock"), Path("0.log"))
    assert await offload.freeze_ram(worker) == limits[-1] == kept_mib << 20
