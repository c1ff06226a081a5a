"""LMCache as a supervised server, whose RAM all the workers of a model share."""

import asyncio
import json
import logging
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, aclosing, suppress
from typing import Any

from engines.cache.connector import Connector, TierConfig
from engines.errors import SetupError, StartError
from engines.host.resources import GIB
from engines.process.backoff import RestartBackoff
from engines.process.log_capture import LogCapture
from engines.process.tree import run_process
from engines.tasks import first_of
from engines.vllm import diagnosis
from engines.vllm.client import EngineClient, EngineFault
from engines.vllm.command import Launch
from engines.vllm.endpoint import Endpoint
from engines.workers.worker import Worker

log = logging.getLogger(__name__)

START_SECONDS = 600
SILENT_SECONDS = 60
HEARTBEAT_SECONDS = 4
# A worker registers with a new server only if it has seen a heartbeat to the old one go unanswered.
DOWN_SECONDS = 2 * HEARTBEAT_SECONDS + 1
_POLL_SECONDS = 0.5
_LOADED = re.compile(r"^lmcache_mp_l2_prefetch_load_completed\w*_total\S* (\S+)", re.MULTILINE)


class Multiprocess(Connector):
    ram_is_shared = True

    def __init__(
        self, site: TierConfig, program: list[str], on_line: Callable[[str], None]
    ) -> None:
        super().__init__(site)
        self.problem = "the cache server is starting"
        self._program = program
        self._on_line = on_line
        self._port, self._http_port = _free_ports(2)
        self._endpoint = Endpoint(f"http://127.0.0.1:{self._http_port}", key=secrets.token_hex(24))
        self._server_environment: dict[str, str] = {}
        self._restart = asyncio.Event()
        self._s3_disabled = False

    def attach(self, launch: Launch, workers: int) -> Launch:
        extra = {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": self._port,
            "lmcache.mp.heartbeat_interval": HEARTBEAT_SECONDS,
            **{k: v for k, v in self.site.options.other.items() if k.startswith("lmcache.")},
        }
        key = {"LMCACHE_API_KEY": str(self._endpoint.key)}
        # The server copies from every worker's GPU, so it must see them all.
        seen = self._server_environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpus = ",".join(filter(None, dict.fromkeys([*seen, *launch.gpus])))
        self._server_environment = self._environment(launch) | key | {"CUDA_VISIBLE_DEVICES": gpus}
        return self._connected(launch, "LMCacheMPConnector", extra, key)

    def command(self) -> list[str]:
        options, folder = self.site.options, self.site.folder
        flags: dict[str, Any] = {
            "host": "127.0.0.1",
            "port": self._port,
            "http_host": "127.0.0.1",
            "http_port": self._http_port,
            "l1_size_gb": self.site.ram_bytes / GIB,
            "l1_use_lazy": bool(self._server_environment["CUDA_VISIBLE_DEVICES"]),
            "eviction_policy": "LRU",
            "supported_transfer_mode": "auto",
            "chunk_size": options.chunk_tokens,
        }
        s3_keys = {}
        for name, value in options.other.items():
            if name.startswith("extra_config."):
                s3_keys[name.removeprefix("extra_config.")] = value
            elif not name.startswith("lmcache."):
                flags[name.replace("-", "_")] = value
        command = [*self._program, "server"]
        for name, value in flags.items():
            flag = name.replace("_", "-")
            is_switch = isinstance(value, bool)
            command += [f"--{'' if value else 'no-'}{flag}"] if is_switch else [f"--{flag}={value}"]
        if folder:
            command += ["--l2-adapter", json.dumps({"type": "fs", "base_path": folder.location})]
        if s3 := options.s3:
            adapter = {"type": "s3", "s3_endpoint": s3.url, **s3.lmcache_keys(), **s3_keys}
            command += ["--l2-adapter", json.dumps(adapter)]
        return command

    async def run(self) -> SetupError:
        restarts = RestartBackoff()
        while True:
            try:
                delay = max(DOWN_SECONDS, restarts.after_serving(await self._live_once()))
            except StartError as error:
                self.problem = f"the cache server does not start; see {self.site.log}"
                if (retry := restarts.after_failed_start(error.attempts)) is None:
                    return error.report("The cache server", self.site.log)
                delay = retry
            await asyncio.sleep(delay)

    async def _live_once(self) -> float:
        output = LogCapture(self.site.log, self._server_environment)
        async with run_process(
            self.command(), self._server_environment, output, self._on_line
        ) as tree:
            try:
                async with asyncio.timeout(START_SECONDS):
                    status = await first_of(self._until_up(), tree.wait())
            except TimeoutError:
                raise diagnosis.too_slow(START_SECONDS, "starting") from None
            if status is None:
                began, self.problem = time.monotonic(), None
                ending = await first_of(self._until_useless(), tree.wait())
                why = ending if isinstance(ending, str) else diagnosis.describe_exit(ending)
                self.problem = f"the cache server {why}, and is restarting"
                self.ram_generation += 1
                tree.kill()
                return time.monotonic() - began
        raise diagnosis.diagnose(output.tail, status)

    async def _until_up(self) -> None:
        self._restart.clear()
        while not await self._read_status():
            await asyncio.sleep(_POLL_SECONDS)

    async def _until_useless(self) -> str:
        answered = time.monotonic()
        while time.monotonic() - answered < SILENT_SECONDS:
            with suppress(TimeoutError):
                async with asyncio.timeout(4 * _POLL_SECONDS):
                    await self._restart.wait()
                return "had switched S3 off"
            if await self._read_status():
                answered = time.monotonic()
        return "stopped answering"

    async def _read_status(self) -> bool:
        """Its /healthcheck says healthy even with S3 off, so read the details."""
        try:
            details = await self._call("GET", "/status")
        except EngineFault:
            return False
        self._s3_disabled = bool(re.search(r'"connection_disabled": ?true', details))
        return True

    async def clear_ram(self, worker: Worker) -> None:
        await self._call("POST", "/cache/clear")
        self.ram_generation += 1

    async def chunks_loaded(self) -> float:
        return sum(map(float, _LOADED.findall(await self._call("GET", "/metrics"))))

    async def pause_s3(self) -> None:
        """The server does that by itself, after three failures."""

    async def resume_s3(self) -> None:
        if not self.problem and await self._read_status() and self._s3_disabled:
            self.problem = "the cache server has switched S3 off"
            self._restart.set()

    async def _call(self, method: str, path: str) -> str:
        async with aclosing(EngineClient(self._endpoint)) as client:
            status, body = await client.call(method, path)
        if status != 200:
            raise EngineFault(f"the cache server answers {path} with {status}")
        return body.decode(errors="replace")


def _free_ports(count: int) -> list[int]:
    """It has no Unix sockets. Its key keeps other users out."""
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
