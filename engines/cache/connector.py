"""What LMCache's two modes have in common."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engines.cache.disk import DiskStore
from engines.cache.options import CacheOptions
from engines.errors import SetupError
from engines.vllm.command import Launch
from engines.workers.launched import LaunchedWorker
from engines.workers.worker import Worker

_AGREED = {
    "PYTHONHASHSEED": "0",  # vLLM seeds the chain of chunk hashes from it
    # With the V2 runner, a cached prompt of whole chunks reports a hit and loads nothing.
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}


@dataclass(frozen=True)
class TierConfig:
    """What one model's tiers have to work with."""

    options: CacheOptions
    ram_bytes: int
    folder: DiskStore | None
    log: Path


class Connector(ABC):
    """One model's way to LMCache."""

    ram_is_shared: bool

    def __init__(self, site: TierConfig) -> None:
        self.site = site
        self.workers: list[LaunchedWorker] = []
        self.ram_generation = 0  # advances whenever RAM is emptied, but for a worker's restart
        self.problem: str | None = None

    @abstractmethod
    def attach(self, launch: Launch, workers: int) -> Launch:
        """The launch of one of that many workers, connected to the tiers."""

    @abstractmethod
    async def run(self) -> SetupError:
        """Keep any process of our own running. Returns only to say why that can't be done."""

    @abstractmethod
    async def clear_ram(self, worker: Worker) -> None: ...

    @abstractmethod
    async def chunks_loaded(self) -> float | None:
        """A running count of loads from disk or S3, where shared RAM makes that proof necessary."""

    @abstractmethod
    async def pause_s3(self) -> None:
        """S3 is down: keep requests from waiting for it."""

    @abstractmethod
    async def resume_s3(self) -> None:
        """S3 is up: see to it that LMCache uses it, which after three failures it never would."""

    def before_start(self, worker: LaunchedWorker) -> None:  # noqa: B027
        pass

    def on_line(self, worker: LaunchedWorker, line: str) -> None:  # noqa: B027
        pass

    def _environment(self, launch: Launch) -> dict[str, str]:
        """The user's LMCache file has been read, and its credentials must not be logged."""
        environment = {k: v for k, v in launch.environment.items() if k != "LMCACHE_CONFIG_FILE"}
        s3 = self.site.options.s3
        if s3 and s3.credentials:
            environment.pop("AWS_SESSION_TOKEN", None)  # it belongs to other keys
            environment |= s3.credentials
        return environment | _AGREED

    def _connected(
        self, launch: Launch, name: str, extra: dict[str, Any], environment: dict[str, str]
    ) -> Launch:
        config = {
            "kv_connector": name,
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",  # by default a failed load fails the request
            "kv_connector_extra_config": extra,
        }
        command = (*launch.command, "--kv-transfer-config", json.dumps(config))
        return replace(launch, command=command, environment=self._environment(launch) | environment)
