"""LMCache inside each worker. Every GPU has its own RAM tier; workers share only disk and S3."""

import asyncio
import json
import logging
import shutil
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from engines.cache.connector import Connector, TierConfig
from engines.host.resources import GIB
from engines.versions import Mode
from engines.vllm import flags as vllm_flags
from engines.vllm.client import EngineClient, EngineFault
from engines.vllm.command import Launch
from engines.vllm.endpoint import Endpoint
from engines.workers.launched import LaunchedWorker
from engines.workers.phases import AWAKE, State
from engines.workers.worker import Worker

log = logging.getLogger(__name__)

CONTROL_SECONDS = 30
# One load from disk or S3 may fill at most this share of a worker's RAM tier.
MAX_LOAD_SHARE = 0.75
_S3 = "RemoteBackend"


class InProcess(Connector):
    mode = Mode.IN_PROCESS
    ram_is_shared = False

    def __init__(self, config: TierConfig, bytes_per_token: int | None) -> None:
        super().__init__(config)
        self._bytes_per_token = bytes_per_token
        self._paused: set[LaunchedWorker] = set()
        self._disabled: set[LaunchedWorker] = set()
        # The worker that was last chosen to restart so that its LMCache uses S3 again.
        self._restarting: LaunchedWorker | None = None

    def attach(self, launch: Launch, workers: int) -> Launch:
        ranks = max(1, len(launch.gpus))
        folder = _socket_folder(launch)
        config = self._lmcache_config(self.config.ram_bytes / (workers * ranks)) | {
            "internal_api_server_enabled": True,
            "internal_api_server_socket_path_prefix": str(folder / "api"),
            "internal_api_server_include_index_list": list(range(1, ranks + 1)),
        }
        path = launch.socket.with_suffix(".yaml")
        # LMCache reads this file as YAML, of which JSON is a subset.
        path.write_text(json.dumps(config, indent=2))
        # By default LMCache keeps its metrics in one folder for every user of the machine.
        environment = {"LMCACHE_CONFIG_FILE": str(path), "PROMETHEUS_MULTIPROC_DIR": str(folder)}
        extra = {}
        if self.config.disk or self.config.options.s3:
            launch = _without_async_scheduling(launch)
            if self._bytes_per_token:
                # A load that does not fit in the worker's RAM would never end.
                ram_tokens = self.config.ram_bytes // workers // self._bytes_per_token
                extra["lmcache.max_tokens_per_load"] = max(1, int(MAX_LOAD_SHARE * ram_tokens))
        return self._connected(launch, {"kv_connector": "LMCacheConnectorV1"}, extra, environment)

    def _lmcache_config(self, ram_bytes: float) -> dict[str, Any]:
        options, disk = self.config.options, self.config.disk
        extra: dict[str, Any] = {"save_chunk_meta": False}
        config: dict[str, Any] = {
            "chunk_size": options.chunk_tokens,
            "local_cpu": True,
            "max_local_cpu_size": ram_bytes / GIB,
            "remote_serde": "naive",
            # LMCache's default is Python's hash(), but hash(None) differs between processes
            # whatever the seed, so workers would not find each other's chunks.
            "pre_caching_hash_algorithm": "sha256_cbor",
            "extra_config": extra,
        }
        if options.s3:
            config["remote_url"] = options.s3.url
            extra |= options.s3.lmcache_keys()
        # LMCache's `local_disk` is private to one worker and lost at a restart, so use `fs`.
        if disk and options.s3:
            config["remote_storage_plugins"] = ["fs"]
            extra["remote_storage_plugin.fs.base_path"] = disk.location
        elif disk:
            config["remote_url"] = f"fs://localhost:0{disk.location}"
        for name, value in options.other.items():
            section = extra if name.startswith("extra_config.") else config
            section[name.removeprefix("extra_config.")] = value
        return config

    async def before_start(self, worker: LaunchedWorker) -> None:
        folder = _socket_folder(worker.launch)
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        await asyncio.to_thread(folder.mkdir)
        self._paused.discard(worker)
        self._disabled.discard(worker)

    def restart_reason(self, worker: LaunchedWorker) -> str | None:
        if worker is self._restarting and worker in self._disabled:
            return "to switch S3 on again"
        return None

    def on_line(self, worker: LaunchedWorker, line: str) -> None:
        super().on_line(worker, line)
        if "S3 connection disabled" in line:
            self._disabled.add(worker)
            self.problem = f"LMCache has switched S3 off in {worker.name}"

    async def clear_ram(self, worker: Worker) -> None:
        if not await _call_lmcache(worker, "DELETE", "/cache/clear?locations=LocalCPUBackend"):
            raise EngineFault("this LMCache can't be asked to empty its RAM")
        self.ram_generation += 1

    async def pause_s3(self) -> None:
        for worker in set(self.workers) - self._paused:
            if await _call_lmcache(worker, "PUT", f"/bypass/add?backend_name={_S3}"):
                self._paused.add(worker)

    async def resume_s3(self) -> None:
        for worker in list(self._disabled):
            if await _call_lmcache(worker, "POST", f"/backends/{_S3}/recreate"):
                log.info("Switched S3 on again in %s", worker.name)
                self._disabled.discard(worker)
            elif worker.phase in AWAKE and not self._is_restarting_one():
                self._restarting = worker
        for worker in list(self._paused):
            if await _call_lmcache(worker, "PUT", f"/bypass/remove?backend_name={_S3}"):
                self._paused.discard(worker)
        waiting = sorted(worker.name for worker in self._disabled | self._paused)
        self.problem = f"S3 is not yet on again in {', '.join(waiting)}" if waiting else None

    def _is_restarting_one(self) -> bool:
        """Return whether a restart is under way. Workers restart in turn, so that others serve."""
        if (worker := self._restarting) is None:
            return False
        if worker.phase in AWAKE:
            return worker in self._disabled
        return worker.state is State.STARTING


def _without_async_scheduling(launch: Launch) -> Launch:
    """With async scheduling, vLLM answers wrongly or hangs after a reported hit fails to load."""
    if vllm_flags.is_set(vllm_flags.group(launch.command), "--async-scheduling"):
        return launch
    return replace(launch, command=(*launch.command, "--no-async-scheduling"))


def _socket_folder(launch: Launch) -> Path:
    return launch.socket.with_suffix("")


async def _call_lmcache(worker: Worker, method: str, path: str) -> bool:
    """Call LMCache in each of the worker's GPU processes. Return whether every call succeeded."""
    assert worker.launch
    pattern = _socket_folder(worker.launch).glob("api_*")
    sockets = await asyncio.to_thread(lambda: sorted(pattern))
    if worker.state in (State.STARTING, State.FAILED) or not sockets:
        return False
    with suppress(EngineFault):
        for socket in sockets:
            async with aclosing(EngineClient(Endpoint(socket=socket))) as client:
                status, _ = await client.call(method, path, seconds=CONTROL_SECONDS)
                if status != 200:
                    return False
        return True
    return False
