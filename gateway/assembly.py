"""Turns the settings into workers."""

import logging
import os
import re
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from engines import flags, kvcached
from engines.bedding import Bedding, has_sleep_flag, with_sleep_flag
from engines.cache.plan import plan, ram_per_gpu
from engines.cache.tier import Tier
from engines.endpoint import Endpoint
from engines.errors import SetupError
from engines.host import Host
from engines.install import default_root, install
from engines.installed import inspect
from engines.launch import Launch, Recipe, find_program
from engines.launched import Companion, LaunchedWorker
from engines.placement import Demand, Seat, place
from engines.sleep import SleepPolicy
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
        endpoint, policy = Endpoint(url, key=key), _sleep_policy(entry)
        assembly.workers.append(Worker(name, url, endpoint, _patience(entry), sleep_policy=policy))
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
        self._bedding = Bedding(self._host.memory_bytes)
        self._bedding.cache_bytes = self._ram_per_gpu * _gpu_count(cached)
        self._numbers: Counter[str] = Counter()

    def add_to(self, assembly: Assembly) -> None:
        seats = [seat for _, _, seats in self._models for seat in seats]
        if self._run.is_shared and any(seat.swaps for seat in seats):
            raise SetupError(
                "Models that take turns on a GPU need one gateway process to keep order.",
                "Use `kvgate serve`, or uvicorn without --workers and --reload.",
            )
        for model in self._models:
            self._add_model(assembly, *model)
        if self._run.leads:
            self._bedding.require_room()
            _announce(self._host, seats, self._logs)

    def _add_model(
        self, assembly: Assembly, entry: ModelSettings, recipe: Recipe, seats: Sequence[Seat]
    ) -> None:
        on_gpu = bool(seats[0].gpus)
        if on_gpu and (entry.idle_sleep or any(seat.swaps for seat in seats)):
            recipe = replace(recipe, arguments=with_sleep_flag(recipe.arguments))
        sleeps = on_gpu and has_sleep_flag(recipe.arguments)
        policy = replace(_sleep_policy(entry), allowed=sleeps or not on_gpu)
        launches = [self._launch(entry, recipe, seat) for seat in seats]
        if not self._run.leads:
            assembly.workers += [_followed(launch, entry, policy) for launch in launches]
            return

        companions: list[Companion] = [self._bedding] if sleeps else []
        for launch in launches if sleeps and entry.sleep_level == 1 else ():
            self._bedding.reserve(recipe.model, launch)
        if entry.kvcached:
            installed = inspect(recipe.program, launches[0].environment)
            launches = [kvcached.attach(recipe.model, launch, installed) for launch in launches]
        tier = None
        if self._cache and not entry.no_cache:
            ram_bytes = self._ram_per_gpu * _gpu_count(seats)
            tier, launches = plan(recipe.model, launches, self._cache, ram_bytes)
            assembly.tiers.append(tier)
            companions.append(tier)
        for launch in launches:
            worker = LaunchedWorker(
                launch,
                _identity(launch),
                _patience(entry),
                sleep_policy=policy,
                expected_models=entry.names,
                companions=companions,
            )
            assembly.workers.append(worker)
            if tier:
                tier.workers.append(worker)

    def _launch(self, entry: ModelSettings, recipe: Recipe, seat: Seat) -> Launch:
        stem = _slug(entry.names[0].rstrip("/").rpartition("/")[2])
        path = self._run.path / f"{self._numbers.total()}.sock"
        log_path = self._logs / f"{stem}-{self._numbers[stem]}.log"
        self._numbers[stem] += 1
        return recipe.launch(seat, self._host, path, log_path)


def _followed(launch: Launch, entry: ModelSettings, policy: SleepPolicy) -> Worker:
    """An engine that a sibling process launches."""
    return Worker(
        launch.name,
        _identity(launch),
        launch.endpoint,
        _patience(entry),
        sleep_policy=policy,
        expected_models=entry.names,
    )


def _identity(launch: Launch) -> str:
    return f"{socket.gethostname()}/{launch.name}"


def _gpu_count(seats: Sequence[Seat]) -> int:
    return sum(len(seat.gpus) or 1 for seat in seats)


def _demand(entry: ModelSettings, recipe: Recipe) -> Demand:
    given = flags.group(recipe.arguments)
    share = 0.0 if entry.kvcached else flags.memory_share(given)
    return Demand(
        recipe.model, flags.gpus_per_worker(given), entry.workers, tuple(entry.gpus), share
    )


def _recipe(entry: ModelSettings) -> Recipe:
    assert entry.model
    arguments = ["--served-model-name", *entry.names] if entry.served_model_name else []
    if entry.tensor_parallel_size > 1:
        arguments += ["--tensor-parallel-size", str(entry.tensor_parallel_size)]
    if entry.pipeline_parallel_size > 1:
        arguments += ["--pipeline-parallel-size", str(entry.pipeline_parallel_size)]
    if entry.gpu_memory_utilization:
        arguments += ["--gpu-memory-utilization", str(entry.gpu_memory_utilization)]
    program = find_program(entry.engine_command)
    return Recipe(program, entry.model, arguments + entry.engine_args, entry.engine_env)


def _announce(host: Host, seats: Sequence[Seat], logs: Path) -> None:
    used = {gpu for seat in seats for gpu in seat.gpus}
    where = f"GPU {', '.join(sorted(used))}" if used else "the CPU, as no GPU is visible"
    log.info("Starting %d worker(s) on %s; their logs are in %s", len(seats), where, logs)
    if idle := [gpu for gpu in host.gpus if gpu not in used]:
        log.warning("No worker will use GPU %s", ", ".join(idle))
    if any(seat.swaps for seat in seats):
        log.info("Some models do not fit on their GPU together; they will sleep and take turns")
    elif any(seat.gpus and seat.sharers > 1 for seat in seats):
        log.info("Workers that share a GPU split its memory, and start one at a time")


def _patience(entry: ModelSettings) -> Patience:
    return Patience(entry.start_timeout, entry.stall_timeout)


def _sleep_policy(entry: ModelSettings) -> SleepPolicy:
    return SleepPolicy(True, entry.sleep_level, entry.idle_sleep, entry.min_awake, entry.min_sleep)


def _slug(text: str) -> str:
    """Safe in a header, a query and a file name."""
    return re.sub(r"[^A-Za-z0-9.:_]+", "-", text).strip("-.")[:100] or "worker"
