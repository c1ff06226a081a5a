"""Divides the host's spare RAM among the RAM tiers for which the user has set no size.

These tiers have the lowest claim on memory. They shrink when a model starts, or when another
program needs the memory.
"""

import asyncio
from typing import NoReturn
from weakref import WeakSet

from engines.cache.connector import Connector
from engines.host.cgroup import available_memory_bytes
from engines.lifecycle.footprint import footprint_of
from engines.lifecycle.launched import LaunchedWorker, WorkerHook
from engines.lifecycle.phases import RUNNING, WITHOUT_PROCESS
from engines.lifecycle.ram import USABLE_SHARE, weight_bytes_of

# The tiers take at most this share of the host's RAM. The rest is left to the page cache, from
# which an engine reads its weights when it starts or wakes.
MAX_SHARE = 0.5
MEASURE_SECONDS = 1


class SpareRam(WorkerHook):
    """Watches every launched worker, with or without KV tiers, to leave it the RAM it will need."""

    def __init__(self, host_bytes: int) -> None:
        self.max_bytes = int(MAX_SHARE * host_bytes)
        self._host_bytes = host_bytes
        self._launched: WeakSet[LaunchedWorker] = WeakSet()
        self._connectors: set[Connector] = set()

    def attach(self, worker: LaunchedWorker) -> None:
        self._launched.add(worker)

    async def keep_sharing_with(self, connector: Connector) -> NoReturn:
        self._connectors.add(connector)
        try:
            while True:
                spare_bytes = self.spare_bytes(await asyncio.to_thread(available_memory_bytes))
                spare_bytes -= sum(sum(one.frozen_bytes.values()) for one in self._connectors)
                spare_bytes = max(0, spare_bytes)
                gpus = sum(one.gpus_in_use for one in self._connectors)
                connector.ram_limit_bytes = spare_bytes * connector.gpus_in_use // max(1, gpus)
                await asyncio.sleep(MEASURE_SECONDS)
        finally:
            self._connectors.remove(connector)

    def spare_bytes(self, available_bytes: int) -> int:
        """Return how much the tiers may hold together, including what they hold now."""
        needed_bytes = untaken_bytes = 0
        for worker in self._launched:
            if worker.phase in WITHOUT_PROCESS or not (footprint := footprint_of(worker)):
                continue
            weight_bytes = weight_bytes_of(worker)
            needed_bytes += footprint.process_bytes + weight_bytes
            untaken_bytes += 0 if worker.phase in RUNNING else footprint.process_bytes
            untaken_bytes += 0 if worker.sleeper.has_pinned_weights else weight_bytes
        held_bytes = sum(one.ram_report.get("capacity_bytes", 0) for one in self._connectors)
        # `available_bytes` does not reflect a Slurm job's memory limit unless a cgroup enforces
        # that limit, so the room is also computed from the job's total.
        room_bytes = min(
            self._host_bytes - needed_bytes, held_bytes + available_bytes - untaken_bytes
        )
        reserve_bytes = (1 - USABLE_SHARE) * self._host_bytes
        return int(max(0, min(self.max_bytes, room_bytes - reserve_bytes)))
