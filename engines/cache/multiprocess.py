"""Runs and restarts the cache server (`lmcache server`), whose RAM a model's workers share."""

import asyncio
import json
import logging
import re
import time
from itertools import chain
from pathlib import Path
from typing import Any

from engines.cache.connector import POLL_SECONDS, Connector, TierConfig, call_plugin
from engines.errors import SetupError, StartError
from engines.host.resources import GIB
from engines.lifecycle.worker import Worker
from engines.process.log_capture import LogCapture
from engines.process.restarts import keep_restarting
from engines.process.tree import run_process
from engines.tasks import first_of
from engines.versions import Mode
from engines.vllm import diagnosis
from engines.vllm.command import RUNNER_VARIABLE, Launch, has_sleep_flag

log = logging.getLogger(__name__)

START_SECONDS = 600
SILENT_SECONDS = 60
HEARTBEAT_SECONDS = 4
# A worker registers again with a restarted LMCache server only if it has noticed the outage through
# an unanswered heartbeat. So kvgate waits this long before it restarts the server.
DOWN_SECONDS = 2 * HEARTBEAT_SECONDS + 1
_STARTING = "the cache server is starting"
_KEY = re.compile("LMCACHE_(HTTP_)?API_KEY")


class Multiprocess(Connector):
    mode = Mode.MULTIPROCESS
    ram_is_shared = True
    can_resize = True

    def __init__(self, config: TierConfig, program: list[str], socket: Path) -> None:
        """`socket` is the Unix socket on which the server's HTTP API will listen."""
        super().__init__(config)
        self._set_problem(_STARTING)
        self._program = program
        self._socket = socket
        # LMCache builds its ZMQ address as HOST:PORT, so this gives the Unix socket "PATH:0".
        self._zmq_host = f"ipc://{socket}"
        self._server_environment: dict[str, str] = {}

    def attach(self, launch: Launch, workers: int) -> Launch:
        extra = {
            "lmcache.mp.heartbeat_interval": HEARTBEAT_SECONDS,
            # vLLM's sleep mode allocates with CUDA's VMM API, and CUDA IPC can't share such memory.
            "lmcache.mp.use_vmm_api": has_sleep_flag(launch.command),
            **{k: v for k, v in self.config.options.other.items() if k.startswith("lmcache.")},
            "lmcache.mp.host": self._zmq_host,
            "lmcache.mp.port": 0,
        }
        # The server copies from every worker's GPU, so it must see them all.
        seen = self._server_environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpus = ",".join(filter(None, dict.fromkeys(chain(seen, launch.gpus, *launch.choices))))
        self._server_environment = self._environment(launch) | {"CUDA_VISIBLE_DEVICES": gpus}
        return self._connected(launch, "kvgate_lmcache.connector", "KvgateConnector", extra)

    def command(self) -> list[str]:
        command, flags = [*self._program, "server"], self._server_flags()
        for name, value in flags.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                command.append(f"--{flag}={value}")
        config = {"stores": self.config.stores.settings(), "eviction": flags["eviction_policy"]}
        module = {"module_path": "kvgate_lmcache.server", "config": config}
        return [*command, "--server-module", json.dumps(module)]

    def _environment(self, launch: Launch) -> dict[str, str]:
        environment = super()._environment(launch)
        if not launch.gpus:
            environment.setdefault(RUNNER_VARIABLE, "0")  # vLLM's V2 runner is untested on a CPU.
        # With an API key in its environment, the server would demand that key from the gateway. It
        # needs none, because only this user can open its Unix sockets.
        return {name: value for name, value in environment.items() if not _KEY.match(name)}

    def _server_flags(self) -> dict[str, Any]:
        options = self.config.options
        flags: dict[str, Any] = {
            "l1_size_gb": self.config.ram_bytes / GIB,
            "l1_use_lazy": bool(self._server_environment["CUDA_VISIBLE_DEVICES"]),
            # The server starts with 1 GiB, and kvgate's plugin adds the rest in the background.
            "l1_init_size_gb": 1,
            "eviction_policy": "LRU",
            "supported_transfer_mode": "auto",
            "chunk_size": options.chunk_tokens,
            # The plugin evicts when it needs room, so LMCache must not evict ahead of it.
            "eviction_trigger_watermark": 1.0,
            # The plugin's report replaces LMCache's statistics, which slow each lookup.
            "disable_observability": True,
        }
        for name, value in options.other.items():
            if not name.startswith("lmcache."):
                flags[name.replace("-", "_")] = value
        # plugin/sitecustomize.py lets the server listen on these Unix sockets.
        return flags | {"host": self._zmq_host, "port": 0, "http_host": self._socket}

    async def run(self) -> SetupError:
        try:
            await keep_restarting(self._serve_once, self._pause)
        except StartError as error:
            self._set_problem(f"the cache server does not start; see {self.config.log}")
            return error.report("The cache server", self.config.log)
        except asyncio.CancelledError:
            self._set_problem(_STARTING)
            self.ram_generation += 1
            raise

    def _set_problem(self, problem: str | None) -> None:
        self.problem, self.is_starting = problem, problem is _STARTING

    async def _pause(self, seconds: float, error: StartError | None) -> None:
        if error:
            self._set_problem(f"the cache server does not start; see {self.config.log}")
        await asyncio.sleep(seconds if error else max(DOWN_SECONDS, seconds))

    async def _serve_once(self) -> float:
        """Run the server until it fails, and return for how many seconds it served."""
        output = LogCapture(self.config.log, self._server_environment)
        async with run_process(
            self.command(), self._server_environment, output, self.note_line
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
        while not await self._answers():
            await asyncio.sleep(POLL_SECONDS)

    async def _until_broken(self) -> str:
        answered = time.monotonic()
        while time.monotonic() - answered < SILENT_SECONDS:
            await asyncio.sleep(POLL_SECONDS)
            if has_answered := await self._answers():
                answered = time.monotonic()
            self._set_problem(None if has_answered else "the cache server does not answer")
        return "stopped answering"

    async def _answers(self) -> bool:
        if (report := await self._read_report(self._socket, self.ram_limit_bytes)) is not None:
            self._take_report(report)
        return report is not None

    async def clear_ram(self, worker: Worker) -> None:
        await call_plugin(self._socket, "POST", "/cache/clear")
        self.ram_generation += 1

    async def chunks_loaded(self) -> float:
        await self._answers()
        return float(sum(tier.get("loaded_objects", 0) for tier in self.report.values()))
