"""LMCache inside each worker. Every GPU has RAM of its own, and the workers share only stores."""

import asyncio
import json
import logging
import shutil
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from engines.cache.connector import Connector, TierConfig
from engines.errors import SetupError
from engines.host.resources import GIB
from engines.vllm.client import EngineClient, EngineFault
from engines.vllm.command import Launch
from engines.vllm.endpoint import Endpoint
from engines.workers.launched import LaunchedWorker
from engines.workers.worker import State, Worker

log = logging.getLogger(__name__)

CONTROL_SECONDS = 30
_S3 = "RemoteBackend"


class InProcess(Connector):
    ram_is_shared = False

    def __init__(self, site: TierConfig) -> None:
        super().__init__(site)
        self._paused: set[LaunchedWorker] = set()
        self._disabled: set[LaunchedWorker] = set()

    def attach(self, launch: Launch, workers: int) -> Launch:
        ranks, own = max(1, len(launch.gpus)), _own_folder(launch)
        config = self._config(self.site.ram_bytes / (workers * ranks)) | {
            "internal_api_server_enabled": True,
            "internal_api_server_socket_path_prefix": str(own / "api"),
            "internal_api_server_include_index_list": list(range(1, ranks + 1)),
        }
        path = launch.socket.with_suffix(".yaml")
        path.write_text(json.dumps(config, indent=2))  # JSON is YAML
        # LMCache's own choice of a metrics folder is one for every user of the machine.
        environment = {"LMCACHE_CONFIG_FILE": str(path), "PROMETHEUS_MULTIPROC_DIR": str(own)}
        return self._connected(launch, "LMCacheConnectorV1", {}, environment)

    def _config(self, ram_bytes: float) -> dict[str, Any]:
        options, folder = self.site.options, self.site.folder
        extra: dict[str, Any] = {"save_chunk_meta": False}
        config: dict[str, Any] = {
            "chunk_size": options.chunk_tokens,
            "local_cpu": True,
            "max_local_cpu_size": ram_bytes / GIB,
            "remote_serde": "naive",
            # Python's own hash of None differs between processes, whatever the seed.
            "pre_caching_hash_algorithm": "sha256_cbor",
            "extra_config": extra,
        }
        if options.s3:
            config["remote_url"] = options.s3.url
            extra |= options.s3.lmcache_keys()
        # Its `local_disk` is private to one worker, and forgotten at a restart.
        if folder and options.s3:
            config["remote_storage_plugins"] = ["fs"]
            extra["remote_storage_plugin.fs.base_path"] = folder.location
        elif folder:
            config["remote_url"] = f"fs://localhost:0{folder.location}"
        for name, value in options.other.items():
            section = extra if name.startswith("extra_config.") else config
            section[name.removeprefix("extra_config.")] = value
        return config

    async def run(self) -> SetupError:
        return await asyncio.Future()

    def before_start(self, worker: LaunchedWorker) -> None:
        shutil.rmtree(own := _own_folder(worker.launch), ignore_errors=True)
        own.mkdir()
        self._paused.discard(worker)
        self._disabled.discard(worker)

    def on_line(self, worker: LaunchedWorker, line: str) -> None:
        if "S3 connection disabled" in line:
            self._disabled.add(worker)
            self.problem = f"LMCache has switched S3 off in {worker.name}"

    async def clear_ram(self, worker: Worker) -> None:
        if not await _tell(worker, "DELETE", "/cache/clear?locations=LocalCPUBackend"):
            raise EngineFault("this LMCache can't be asked to empty its RAM")
        self.ram_generation += 1

    async def chunks_loaded(self) -> None:
        return None

    async def pause_s3(self) -> None:
        for worker in set(self.workers) - self._paused:
            if await _tell(worker, "PUT", f"/bypass/add?backend_name={_S3}"):
                self._paused.add(worker)

    async def resume_s3(self) -> None:
        for worker in list(self._disabled):
            if await _tell(worker, "POST", f"/backends/{_S3}/recreate"):
                log.info("Switched S3 on again in %s", worker.name)
                self._disabled.discard(worker)
            elif not any(other.restart_reason for other in self.workers):
                worker.roll("to switch S3 on again")
        for worker in list(self._paused):
            if await _tell(worker, "PUT", f"/bypass/remove?backend_name={_S3}"):
                self._paused.discard(worker)
        waiting = sorted(worker.name for worker in self._disabled | self._paused)
        self.problem = f"S3 is not yet on again in {', '.join(waiting)}" if waiting else None


def _own_folder(launch: Launch) -> Path:
    return launch.socket.with_suffix("")


async def _tell(worker: Worker, method: str, path: str) -> bool:
    """Make a call to LMCache in each of the worker's GPU processes; return whether all obeyed."""
    assert worker.launch
    sockets = sorted(_own_folder(worker.launch).glob("api_*"))
    if worker.state in (State.STARTING, State.FAILED) or not sockets:
        return False
    with suppress(EngineFault):
        for socket in sockets:
            async with aclosing(EngineClient(Endpoint(socket=socket))) as client:
                if (await client.call(method, path, seconds=CONTROL_SECONDS))[0] != 200:
                    return False
        return True
    return False
