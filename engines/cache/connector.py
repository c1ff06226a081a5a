"""The gateway's side of a KV connector, which is either LMCache or vLLM's own offload."""

import asyncio
import json
import math
import time
from abc import ABC, abstractmethod
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engines.cache.options import CacheOptions
from engines.cache.stores import Stores
from engines.errors import SetupError
from engines.lifecycle.launched import LaunchedWorker
from engines.lifecycle.phases import Phase
from engines.lifecycle.worker import Worker
from engines.tasks import now
from engines.versions import Mode
from engines.vllm.client import EngineClient, EngineFault
from engines.vllm.command import Launch
from engines.vllm.endpoint import Endpoint

# After the plugin fails to write a chunk, the KV tiers are reported as degraded for this long.
FAILED_WRITE_SECONDS = 60
# kvgate's plugin, inside the engine or the cache server, is asked for its report this often.
POLL_SECONDS = 0.5

# What kvgate's plugin reports: the counters and speeds of "ram", "disk" and "s3".
Report = dict[str, dict[str, Any]]


def safe_environment(launch: Launch) -> dict[str, str]:
    """Return a launch's environment, with the variables that a KV connector needs."""
    return {
        "LMCACHE_TRACK_USAGE": "false",  # Otherwise LMCache reports usage to its makers.
        **launch.environment,
        "PYTHONHASHSEED": "0",  # vLLM seeds the chain of chunk hashes from this variable.
    }


@dataclass(frozen=True)
class TierConfig:
    """The settings, the RAM budget, the stores and the log file of one model's tiers."""

    options: CacheOptions
    ram_bytes: int
    stores: Stores
    log: Path
    # Why kvgate chose the connector.
    reason: str = ""
    # An elastic RAM tier grows and shrinks with what the host can spare, up to `ram_bytes`.
    is_elastic: bool = False


class Connector(ABC):
    """Connects one model's workers to their KV tiers, and controls the tiers while they run."""

    mode: Mode
    ram_is_shared: bool
    # Whether the engine runs kvgate's plugin. The gateway then sends each request's estimated
    # prefill cost along with it, and the plugin loads from disk or S3 only if loading costs less.
    has_plugin = True
    # Whether the RAM tier of a GPU worker can grow and shrink while the engine runs.
    can_resize = False

    def __init__(self, config: TierConfig) -> None:
        self.config = config
        self.workers: list[LaunchedWorker] = []
        # Goes up whenever the RAM tier is emptied other than by a worker's restart, so that the
        # router stops expecting hits there.
        self.ram_generation = 0
        # Why LMCache's server can't answer now. A request that used the tiers would wait for it.
        self.problem: str | None = None
        # Whether that problem is only that the server is still starting.
        self.is_starting = False
        self.report: Report = {}
        self.last_shared_hit_at = -math.inf
        # The most RAM that the model's workers may use for KV together. If the user has set no
        # size, SpareRam keeps updating this from the host's free memory.
        self.ram_limit_bytes = 0 if config.is_elastic else config.ram_bytes
        # The size of each parked worker's RAM tier. A parked worker is asleep and has given up even
        # its CUDA context. Resizing needs CUDA, so the size is fixed until the worker wakes.
        self.frozen_bytes: dict[LaunchedWorker, int] = {}
        self._failed_write_at = -math.inf

    @property
    def ram_report(self) -> dict[str, Any]:
        return self.report.get("ram", {})

    @property
    def workers_in_use(self) -> list[LaunchedWorker]:
        """The workers among which the RAM limit is divided: all that are not stopped or parked."""
        return [
            worker
            for worker in self.workers
            if worker.phase not in (Phase.DORMANT, Phase.STOPPED)
            and worker not in self.frozen_bytes
        ]

    @property
    def gpus_in_use(self) -> int:
        return sum(len(worker.launch.gpus) for worker in self.workers_in_use)

    def forget(self, worker: LaunchedWorker) -> None:
        self.workers[:] = [other for other in self.workers if other is not worker]

    def writes_failed_since(self, since: float) -> bool:
        """Return whether the plugin logged a failed write recently, and after the time `since`."""
        return self._failed_write_at > max(since, time.monotonic() - FAILED_WRITE_SECONDS)

    @abstractmethod
    def attach(self, launch: Launch, workers: int) -> Launch:
        """Add the KV connector to one worker's command. `workers` is the model's replica count."""

    async def run(self) -> SetupError:
        """Keep LMCache's server running, if there is one. If it can't start, return the error."""
        return await asyncio.Future()

    @abstractmethod
    async def clear_ram(self, worker: Worker) -> None: ...

    async def freeze_ram(self, worker: LaunchedWorker) -> int:
        """Fix the size of a worker's RAM tier before it is parked, and return it in bytes."""
        return 0

    async def chunks_loaded(self) -> float | None:
        """Return how many chunks LMCache has loaded from disk or S3, or None if RAM is not shared.

        Where workers share RAM, only this count proves that a hit came from disk or S3.
        """
        return None

    def note_line(self, line: str) -> None:
        if "Failed to upload" in line:
            self._failed_write_at = time.monotonic()

    async def _read_report(self, socket: Path, limit_bytes: int) -> Report | None:
        """Fetch the plugin's report, or return None if the plugin does not answer.

        The same call tells an elastic RAM tier how large it may be now.
        """
        query = f"?ram_limit_bytes={limit_bytes}" * self.config.is_elastic
        try:
            return dict(json.loads(await call_plugin(socket, "GET", f"/kvgate{query}")))
        except (EngineFault, ValueError):
            return None

    def _take_report(self, report: Report) -> None:
        if _shared_hits(report) > _shared_hits(self.report):
            self.last_shared_hit_at = now()
        self.report = report

    def _environment(self, launch: Launch) -> dict[str, str]:
        """Build an LMCache process's environment, without the user's LMCache config file.

        kvgate has already read that file, and LMCache would log the credentials in it.
        """
        environment = safe_environment(launch)
        environment.pop("LMCACHE_CONFIG_FILE", None)
        s3 = self.config.options.s3
        if s3 and s3.credentials:
            # An inherited AWS session token would not match the configured access key.
            environment.pop("AWS_SESSION_TOKEN", None)
            environment |= s3.credentials
        return environment

    def _connected(self, launch: Launch, module: str, name: str, extra: dict[str, Any]) -> Launch:
        config = {
            "kv_connector": name,
            "kv_connector_module_path": module,
            "kv_role": "kv_both",
            # By default vLLM fails a request whose KV cache can't be loaded.
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": extra,
        }
        command = (*launch.command, "--kv-transfer-config", json.dumps(config))
        return replace(launch, command=command, environment=self._environment(launch))


async def call_plugin(socket: Path, method: str, path: str) -> bytes:
    async with aclosing(EngineClient(Endpoint(socket=socket))) as client:
        status, body = await client.call(method, path)
    if status != 200:
        raise EngineFault(f"the KV tiers answer {path} with {status}")
    return body


def _shared_hits(report: Report) -> int:
    return sum(counters["hits"] for name, counters in report.items() if name != "ram")
