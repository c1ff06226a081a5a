"""Turns the settings into workers."""

import asyncio
import logging
import os
import re
import socket
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from engines import flags
from engines.cache.plan import plan, ram_per_gpu
from engines.cache.tier import Tier
from engines.endpoint import Endpoint
from engines.errors import SetupError
from engines.host import Host
from engines.install import default_root, install
from engines.launch import Launch, Recipe, find_program
from engines.placement import Demand, Seat, place
from engines.versions import CPU_SET, GPU_SET
from engines.worker import Patience, Worker
from gateway.config import ModelSettings, Settings
from gateway.config.cache import cache_options
from gateway.folders import RunFolder, new_log_folder

log = logging.getLogger(__name__)


def install_engine(settings: Settings) -> Settings:
    """The settings with `install_engine` carried out. This blocks, for minutes the first time."""
    launched = [entry for entry in settings.deployments if entry.model]
    if not settings.install_engine or all(entry.engine_command for entry in launched):
        return settings
    engine_set = GPU_SET if Host.detect(os.environ).gpus else CPU_SET
    program = install(engine_set, default_root(), partial(print, file=sys.stderr))
    return settings.model_copy(update={"engine_command": str(program)})


@dataclass
class Assembly:
    workers: list[Worker] = field(default_factory=list)
    tiers: list[Tier] = field(default_factory=list)


def assemble(settings: Settings, run: RunFolder, gateway_key: str | None) -> Assembly:
    assembly = Assembly()
    if launched := [entry for entry in settings.deployments if entry.model]:
        _Launcher(launched, settings, run).add_to(assembly)
    elif settings.s3_url or settings.cache_dir or settings.cache_ram:
        raise SetupError(
            "KV tiers are set, but no engine is launched to use them.",
            "Attached engines need LMCache in their own settings.",
        )
    attached = {url: entry for entry in settings.deployments for url in entry.static_backends}
    for url, entry in attached.items():
        key = entry.backend_api_key.get_secret_value() if entry.backend_api_key else gateway_key
        name = _slug(url.partition("://")[2])
        assembly.workers.append(Worker(name, url, Endpoint(url, key=key), _patience(entry)))
    return assembly


class _Launcher:
    def __init__(
        self, entries: Sequence[ModelSettings], settings: Settings, run: RunFolder
    ) -> None:
        self._run = run
        self._cache = cache_options(settings) if run.leads else None
        self._host = Host.detect(os.environ)
        recipes = [_recipe(entry) for entry in entries]
        seating = place(list(map(_demand, entries, recipes)), self._host.gpus)
        self._models = list(zip(entries, recipes, seating, strict=True))
        cached = [seat for entry, _, seats in self._models if not entry.no_cache for seat in seats]
        self._ram_per_gpu = (
            ram_per_gpu(self._cache, _gpu_count(cached), self._host)
            if self._cache and cached
            else 0
        )
        self._logs = new_log_folder(settings.log_dir) if run.leads else run.path
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._numbers: Counter[str] = Counter()

    def add_to(self, assembly: Assembly) -> None:
        for entry, recipe, seats in self._models:
            launches = [self._launch(entry, recipe, seat) for seat in seats]
            tier = None
            if self._cache and not entry.no_cache:
                ram_bytes = self._ram_per_gpu * _gpu_count(seats)
                tier, launches = plan(recipe.model, launches, self._cache, ram_bytes)
                assembly.tiers.append(tier)
            workers = [
                self._worker(entry, *pair, tier) for pair in zip(seats, launches, strict=True)
            ]
            assembly.workers += workers
            if tier:
                tier.workers += workers
        if self._run.leads:
            _announce(self._host, [s for _, _, seats in self._models for s in seats], self._logs)

    def _launch(self, entry: ModelSettings, recipe: Recipe, seat: Seat) -> Launch:
        stem = _slug(entry.names[0].rstrip("/").rpartition("/")[2])
        path = self._run.path / f"{self._numbers.total()}.sock"
        log_path = self._logs / f"{stem}-{self._numbers[stem]}.log"
        self._numbers[stem] += 1
        return recipe.launch(seat, self._host, path, log_path)

    def _worker(
        self, entry: ModelSettings, seat: Seat, launch: Launch, tier: Tier | None
    ) -> Worker:
        return Worker(
            launch.log.stem,
            f"{socket.gethostname()}/{launch.log.stem}",
            Endpoint(socket=launch.socket, key=launch.environment.get("VLLM_API_KEY")),
            _patience(entry),
            launch=launch if self._run.leads else None,
            start_locks=[self._locks[gpu] for gpu in sorted(seat.gpus) if seat.sharers > 1],
            expected_models=entry.names,
            companion=tier,
        )


def _gpu_count(seats: Sequence[Seat]) -> int:
    return sum(len(seat.gpus) or 1 for seat in seats)


def _demand(entry: ModelSettings, recipe: Recipe) -> Demand:
    width = flags.gpus_per_worker(flags.group(recipe.arguments))
    return Demand(recipe.model, width, entry.workers, tuple(entry.gpus))


def _recipe(entry: ModelSettings) -> Recipe:
    assert entry.model
    arguments = ["--served-model-name", *entry.names] if entry.served_model_name else []
    if entry.tensor_parallel_size > 1:
        arguments += ["--tensor-parallel-size", str(entry.tensor_parallel_size)]
    if entry.pipeline_parallel_size > 1:
        arguments += ["--pipeline-parallel-size", str(entry.pipeline_parallel_size)]
    program = find_program(entry.engine_command)
    return Recipe(program, entry.model, arguments + entry.engine_args, entry.engine_env)


def _announce(host: Host, seats: Sequence[Seat], logs: Path) -> None:
    used = {gpu for seat in seats for gpu in seat.gpus}
    where = f"GPU {', '.join(sorted(used))}" if used else "the CPU, as no GPU is visible"
    log.info("Starting %d worker(s) on %s; their logs are in %s", len(seats), where, logs)
    if idle := [gpu for gpu in host.gpus if gpu not in used]:
        log.warning("No worker will use GPU %s", ", ".join(idle))
    if any(seat.gpus and seat.sharers > 1 for seat in seats):
        log.info("Workers that share a GPU split its memory, and start one at a time")


def _patience(entry: ModelSettings) -> Patience:
    return Patience(entry.start_timeout, entry.stall_timeout)


def _slug(text: str) -> str:
    """Safe in a header, a query and a file name."""
    return re.sub(r"[^A-Za-z0-9.:_]+", "-", text).strip("-.")[:100] or "worker"
