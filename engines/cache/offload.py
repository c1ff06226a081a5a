"""The gateway's side of vLLM's own offload to RAM, to which kvgate's plugin adds disk and S3.

Unlike LMCache, it works with LoRA adapters, recurrent layers and the newest vLLM. Each worker, and
each of its data-parallel ranks, has a RAM tier of its own.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from engines.cache.connector import POLL_SECONDS, Connector, Report, call_plugin
from engines.errors import SetupError
from engines.host.resources import GIB
from engines.lifecycle.launched import LaunchedWorker
from engines.lifecycle.phases import RUNNING, WITHOUT_PROCESS, Phase
from engines.lifecycle.worker import Worker
from engines.versions import Mode
from engines.vllm.client import EngineFault
from engines.vllm.command import Launch

# A RAM tier shrinks in pieces of this size. Before a worker is parked, its tier shrinks to the
# bytes in use plus one piece, so that the last, partly filled piece is not evicted.
KEPT_FREE_BYTES = 256 << 20
# How to merge the entries of the workers' reports that must not simply be added up.
_COMBINE: dict[str, Any] = {
    **dict.fromkeys(["bytes_per_second", "latency_seconds", "queue_seconds", "hit_rate"], fmean),
    **dict.fromkeys(["stalled", "is_ready"], all),
    "bytes_per_token": max,
}


class Offload(Connector):
    mode = Mode.NATIVE
    ram_is_shared = False
    _plugin = "kvgate_lmcache.offload", "KvgateOffload"

    def attach(self, launch: Launch, workers: int) -> Launch:
        sharers = 1 if self.config.is_elastic else workers * launch.ranks
        extra = {
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": self.config.ram_bytes // sharers,
            "kvgate": {
                "chunk_tokens": self.config.options.chunk_tokens,
                "is_default": self.config.options.is_default,
                "socket": _socket_prefix(launch),
                "stores": self.config.stores.settings(),
            },
        }
        return self._connected(launch, *self._plugin, extra)

    async def run(self) -> SetupError:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for worker in list(self.frozen_bytes):
                if worker.phase not in (Phase.SLEEPING_DEEPER, Phase.PARKED):
                    del self.frozen_bytes[worker]
            # An engine that sends no report is skipped, since the health checks detect a dead one.
            reads = [
                self._read_report(socket, self.frozen_bytes.get(worker, self._share_bytes))
                for worker in self.workers
                if worker.phase in RUNNING
                for socket in _sockets_of(worker.launch)
            ]
            self._take_report(merged([one for one in await asyncio.gather(*reads) if one]))

    async def freeze_ram(self, worker: LaunchedWorker) -> int:
        """Shrink an elastic RAM tier to what its chunks take, and wait until it has shrunk."""
        [socket], limit_bytes = _sockets_of(worker.launch), self._share_bytes
        while self.config.is_elastic and (report := await self._read_report(socket, limit_bytes)):
            used_bytes, capacity_bytes = (report["ram"][f"{n}_bytes"] for n in ("used", "capacity"))
            wanted_bytes = min(limit_bytes, capacity_bytes, used_bytes + KEPT_FREE_BYTES)
            # Finish once the plugin has been sent the final limit, and has shrunk to fit it.
            is_settled = capacity_bytes <= limit_bytes == wanted_bytes
            self.frozen_bytes[worker] = limit_bytes = wanted_bytes
            if is_settled:
                break
            await asyncio.sleep(POLL_SECONDS / 10)
        return self.frozen_bytes.get(worker, 0)

    @property
    def _share_bytes(self) -> int:
        ranks = sum(worker.launch.ranks for worker in self.workers_in_use)
        return self.ram_limit_bytes // max(1, ranks)

    async def clear_ram(self, worker: Worker) -> None:
        if worker.launch and worker.phase not in WITHOUT_PROCESS:
            for socket in _sockets_of(worker.launch):
                await call_plugin(socket, "POST", "/cache/clear")
        self.ram_generation += 1


class ElasticOffload(Offload):
    """An offload whose RAM grows after the engine has started, and needs no room in /dev/shm."""

    can_resize = True
    _plugin = "kvgate_lmcache.elastic_offload", "KvgateElasticOffload"


class Native(Connector):
    """vLLM's offload without kvgate's plugin, for versions that the plugin does not know."""

    mode = Mode.NATIVE
    ram_is_shared = has_plugin = False

    def attach(self, launch: Launch, workers: int) -> Launch:
        gibibytes = self.config.ram_bytes / (workers * launch.ranks) / GIB
        flags = ("--kv-offloading-size", f"{gibibytes:g}", "--kv-offloading-backend", "native")
        return replace(launch, command=(*launch.command, *flags))

    async def clear_ram(self, worker: Worker) -> None:
        if worker.phase in RUNNING:
            # The reply's `success` is ignored, since it covers only the GPU's prefix cache. A busy
            # vLLM refuses to empty that cache, but still empties RAM.
            status, _ = await worker.client.call("POST", "/reset_prefix_cache?reset_external=true")
            if status != 200:
                raise EngineFault(f"{worker.name} answers /reset_prefix_cache with {status}")
            self.ram_generation += 1


def merged(reports: Sequence[Report]) -> Report:
    """Add up the reports of a model's workers."""
    return {
        tier: {
            name: _COMBINE.get(name, sum)(one[tier][name] for one in reports) for name in counters
        }
        for tier, counters in (reports[0] if reports else {}).items()
    }


def _socket_prefix(launch: Launch) -> str:
    return str(launch.socket.with_suffix(".tiers"))


def _sockets_of(launch: Launch) -> list[Path]:
    return [Path(f"{_socket_prefix(launch)}{rank}") for rank in range(launch.ranks)]
