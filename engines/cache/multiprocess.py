"""LMCache as a supervised server, whose RAM all the workers of a model share."""

import asyncio
import json
import logging
import re
import time
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from engines.cache.connector import Connector, TierConfig
from engines.errors import SetupError, StartError
from engines.host.resources import GIB
from engines.process.backoff import RestartBackoff
from engines.process.log_capture import LogCapture
from engines.process.tree import run_process
from engines.tasks import first_of
from engines.versions import Mode
from engines.vllm import diagnosis
from engines.vllm.client import EngineClient, EngineFault
from engines.vllm.command import Launch
from engines.vllm.endpoint import Endpoint
from engines.workers.worker import Worker

log = logging.getLogger(__name__)

START_SECONDS = 600
SILENT_SECONDS = 60
HEARTBEAT_SECONDS = 4
# A worker registers with a restarted LMCache server only after one of its heartbeats has gone
# unanswered, so the server stays down for this long.
DOWN_SECONDS = 2 * HEARTBEAT_SECONDS + 1
_POLL_SECONDS = 0.5
_KEY = re.compile("LMCACHE_(HTTP_)?API_KEY")
_LOADED = "lmcache_mp_l2_prefetch_load_completed"


class Multiprocess(Connector):
    mode = Mode.MULTIPROCESS
    ram_is_shared = True

    def __init__(self, config: TierConfig, program: list[str], socket: Path) -> None:
        """`socket` is the path, in the run folder, of the server's HTTP API."""
        super().__init__(config)
        self._set_starting()
        self._program = program
        self._endpoint = Endpoint(socket=socket)
        # LMCache appends ":" and the port to this host, which completes the socket's path.
        self._zmq_host = f"ipc://{socket}"
        self._server_environment: dict[str, str] = {}
        self._restart = asyncio.Event()
        self._s3_disabled = False

    @property
    def is_down(self) -> bool:
        return self.problem is not None

    def attach(self, launch: Launch, workers: int) -> Launch:
        extra = {
            "lmcache.mp.heartbeat_interval": HEARTBEAT_SECONDS,
            **{k: v for k, v in self.config.options.other.items() if k.startswith("lmcache.")},
            "lmcache.mp.host": self._zmq_host,
            "lmcache.mp.port": 0,
        }
        # The server copies from every worker's GPU, so it must see them all.
        seen = self._server_environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpus = ",".join(gpu for gpu in dict.fromkeys([*seen, *launch.gpus]) if gpu)
        self._server_environment = self._environment(launch) | {"CUDA_VISIBLE_DEVICES": gpus}
        return self._connected(launch, self._connector_names(), extra, {})

    def command(self) -> list[str]:
        command = [*self._program, "server"]
        for name, value in self._server_flags().items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                command.append(f"--{flag}={value}")
        return command + self._store_arguments()

    def _environment(self, launch: Launch) -> dict[str, str]:
        """The server's sockets are private, so it must not ask the gateway for a key."""
        environment = super()._environment(launch)
        return {name: value for name, value in environment.items() if not _KEY.match(name)}

    def _connector_names(self) -> dict[str, str]:
        return {"kv_connector": "LMCacheMPConnector"}

    def _server_flags(self) -> dict[str, Any]:
        options = self.config.options
        flags: dict[str, Any] = {
            "l1_size_gb": self.config.ram_bytes / GIB,
            "l1_use_lazy": bool(self._server_environment["CUDA_VISIBLE_DEVICES"]),
            "eviction_policy": "LRU",
            "supported_transfer_mode": "auto",
            "chunk_size": options.chunk_tokens,
        }
        for name, value in options.other.items():
            if not name.startswith(("extra_config.", "lmcache.")):
                flags[name.replace("-", "_")] = value
        # plugin/sitecustomize.py lets the server listen on these Unix sockets.
        return flags | {"host": self._zmq_host, "port": 0, "http_host": self._endpoint.socket}

    def _adapters(self) -> dict[str, dict[str, Any]]:
        """Return the settings of LMCache's adapter for each shared tier, nearest first."""
        options = self.config.options
        adapters: dict[str, dict[str, Any]] = {}
        if disk := self.config.disk:
            adapters["disk"] = {"type": "fs", "base_path": disk.location}
        if s3 := options.s3:
            adapters["s3"] = {"type": "s3", "s3_endpoint": s3.url, **s3.lmcache_keys()}
            for name, value in options.other.items():
                if name.startswith("extra_config."):
                    adapters["s3"][name.removeprefix("extra_config.")] = value
        return adapters

    def _store_arguments(self) -> list[str]:
        arguments = [f"--l2-adapter={json.dumps(one)}" for one in self._adapters().values()]
        if self.config.options.keeps_ram and "l2_prefetch_policy" not in self._server_flags():
            # By default a chunk that was loaded from a store does not stay in RAM.
            arguments.append("--l2-prefetch-policy=retain")
        return arguments

    async def run(self) -> SetupError:
        try:
            return await self._keep_serving()
        except asyncio.CancelledError:
            self._set_starting()
            self.ram_generation += 1
            raise

    def _set_starting(self) -> None:
        self.problem, self.is_starting = "the cache server is starting", True

    def _set_problem(self, problem: str | None) -> None:
        self.problem, self.is_starting = problem, False

    async def _keep_serving(self) -> SetupError:
        restarts = RestartBackoff()
        while True:
            try:
                delay = max(DOWN_SECONDS, restarts.after_serving(await self._serve_once()))
            except StartError as error:
                self._set_problem(f"the cache server does not start; see {self.config.log}")
                if (retry := restarts.after_failed_start(error.attempts)) is None:
                    return error.report("The cache server", self.config.log)
                delay = retry
            await asyncio.sleep(delay)

    async def _serve_once(self) -> float:
        """Run the server until it fails, and return for how many seconds it served."""
        output = LogCapture(self.config.log, self._server_environment)
        async with run_process(
            self.command(), self._server_environment, output, self._note_failed_write
        ) as tree:
            try:
                async with asyncio.timeout(START_SECONDS):
                    status = await first_of(self._until_up(), tree.wait())
            except TimeoutError:
                raise diagnosis.too_slow(START_SECONDS, "starting") from None
            if status is None:
                began = time.monotonic()
                self._set_problem(None)
                ending = await first_of(self._until_broken(), tree.wait())
                why = ending if isinstance(ending, str) else diagnosis.describe_exit(ending)
                self._set_problem(f"the cache server {why}, and is restarting")
                self.ram_generation += 1
                tree.kill()
                return time.monotonic() - began
        raise diagnosis.diagnose(output.tail, status)

    async def _until_up(self) -> None:
        self._restart.clear()
        while not await self._read_status():
            await asyncio.sleep(_POLL_SECONDS)

    async def _until_broken(self) -> str:
        answered = time.monotonic()
        while time.monotonic() - answered < SILENT_SECONDS:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._restart.wait()
                return "had switched S3 off"
            if await self._read_status():
                answered = time.monotonic()
        return "stopped answering"

    async def _read_status(self) -> bool:
        """Return whether the server answers, and note whether it has switched S3 off.

        The server's /healthcheck says healthy even with S3 off, so this reads /status.
        """
        try:
            details = json.loads(await self._call("GET", "/status"))
        except (EngineFault, ValueError):
            return False
        adapters = details.get("storage_manager", {}).get("l2_adapters", [])
        self._s3_disabled = any(adapter.get("connection_disabled") for adapter in adapters)
        return True

    async def clear_ram(self, worker: Worker) -> None:
        await self._call("POST", "/cache/clear")
        self.ram_generation += 1

    async def chunks_loaded(self) -> float:
        families = text_string_to_metric_families(await self._call("GET", "/metrics"))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name.startswith(_LOADED) and sample.name.endswith("_total")
        )

    async def resume_s3(self) -> None:
        if not self.problem and await self._read_status() and self._s3_disabled:
            self._set_problem("the cache server has switched S3 off")
            self._restart.set()

    async def _call(self, method: str, path: str) -> str:
        async with aclosing(EngineClient(self._endpoint)) as client:
            status, body = await client.call(method, path)
        if status != 200:
            raise EngineFault(f"the cache server answers {path} with {status}")
        return body.decode(errors="replace")
