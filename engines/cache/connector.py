"""The interface to LMCache that its in-process and multiprocess modes both implement."""

import json
import math
import re
import time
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

FAILED_WRITE_SECONDS = 60  # One failed write keeps the tier degraded for this long.
_FAILED_WRITE = re.compile(r"Failed to upload|S3 PUT failed|Failed to write file")

_REQUIRED_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # vLLM seeds the chain of chunk hashes from this variable.
    # With the V2 runner, a cached prompt of whole chunks reports a hit and loads nothing.
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}


@dataclass(frozen=True)
class TierConfig:
    """The settings, the RAM budget, the folder and the log file of one model's tiers."""

    options: CacheOptions
    ram_bytes: int
    disk: DiskStore | None
    log: Path


class Connector(ABC):
    """Connects one model's workers to LMCache, and controls LMCache while they run.

    The connector alone writes `ram_generation`, which advances whenever the RAM tier is emptied
    other than by a worker's restart, and `problem`, which says why LMCache is not working.
    """

    ram_is_shared: bool

    def __init__(self, config: TierConfig) -> None:
        self.config = config
        self.workers: list[LaunchedWorker] = []
        self.ram_generation = 0
        self.problem: str | None = None
        self._failed_write_at = -math.inf

    def writes_failed_since(self, since: float) -> bool:
        """Return whether LMCache logged a failed write recently, and after the time `since`."""
        return self._failed_write_at > max(since, time.monotonic() - FAILED_WRITE_SECONDS)

    @abstractmethod
    def attach(self, launch: Launch, workers: int) -> Launch:
        """Return `launch` connected to the tiers. `workers` is how many workers the model has."""

    @abstractmethod
    async def run(self) -> SetupError:
        """Keep LMCache's server running, if it has one. Return only with why it can't start."""

    @abstractmethod
    async def clear_ram(self, worker: Worker) -> None: ...

    @abstractmethod
    async def chunks_loaded(self) -> float | None:
        """Return how many chunks have been loaded from disk or S3, or None if RAM is not shared.

        Where workers share RAM, only this count proves that a hit came from a farther tier.
        """

    @abstractmethod
    async def pause_s3(self) -> None:
        """Keep requests from waiting for S3 while it is down."""

    @abstractmethod
    async def resume_s3(self) -> None:
        """Make LMCache use S3 again. After three failures it would otherwise never retry."""

    async def before_start(self, worker: LaunchedWorker) -> None:  # noqa: B027
        pass

    def restart_reason(self, worker: LaunchedWorker) -> str | None:
        """Say why LMCache needs the worker to be restarted, or return None if it does not."""
        return None

    def on_line(self, worker: LaunchedWorker, line: str) -> None:
        self._note_failed_write(line)

    def _note_failed_write(self, line: str) -> None:
        if _FAILED_WRITE.search(line):
            self._failed_write_at = time.monotonic()

    def _environment(self, launch: Launch) -> dict[str, str]:
        """Build an LMCache process's environment, without the user's LMCache config file.

        kvgate has already read that file, and LMCache would log the credentials in it.
        """
        environment = {k: v for k, v in launch.environment.items() if k != "LMCACHE_CONFIG_FILE"}
        s3 = self.config.options.s3
        if s3 and s3.credentials:
            environment.pop("AWS_SESSION_TOKEN", None)  # The token belongs to other keys.
            environment |= s3.credentials
        return environment | _REQUIRED_ENVIRONMENT

    def _connected(
        self, launch: Launch, name: str, extra: dict[str, Any], environment: dict[str, str]
    ) -> Launch:
        config = {
            "kv_connector": name,
            "kv_role": "kv_both",
            # By default a failed load fails the request.
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": extra,
        }
        command = (*launch.command, "--kv-transfer-config", json.dumps(config))
        return replace(launch, command=command, environment=self._environment(launch) | environment)
