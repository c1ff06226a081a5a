"""Turns the settings into workers."""

import itertools
import logging
import os
import re
import socket
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from engines.cache.configure import plan, ram_per_gpu
from engines.cache.options import CacheOptions
from engines.cache.tier import Tier
from engines.errors import SetupError
from engines.host.placement import Demand, Placement, place
from engines.host.resources import Host
from engines.sleep.host_memory import HostMemory
from engines.versions import CPU_SET, GPU_SET
from engines.vllm import flags, kvcached
from engines.vllm.command import Launch, Recipe, find_program, has_sleep_flag, with_sleep_flag
from engines.vllm.endpoint import Endpoint
from engines.vllm.install import default_root, install
from engines.vllm.packages import inspect
from engines.vllm.sleep import SleepPolicy
from engines.workers.launched import LaunchedWorker, WorkerHook
from engines.workers.worker import Timeouts, Worker
from gateway.config import ModelSettings, Settings
from gateway.config.lmcache import cache_options
from gateway.fleet.run_dir import RunDir, new_log_folder

log = logging.getLogger(__name__)


def install_engine(settings: Settings) -> Settings:
    """The settings with `install_engine` carried out. This blocks, for minutes the first time."""
    launched = [entry for entry in settings.deployments if entry.model]
    if not settings.install_engine or all(entry.engine_command for entry in launched):
        return settings
    engine_set = GPU_SET if Host.detect(os.environ).gpus else CPU_SET
    program = install(engine_set, default_root(), partial(print, file=sys.stderr))
    return settings.model_copy(update={"engine_command": str(program)})


@dataclass(frozen=True)
class Member:
    worker: Worker
    tier: Tier | None = None


# Each is filed under all that would make it another worker, so that a reload can keep it.
Members = dict[str, Member]


def attach(
    entry: ModelSettings, url: str, model: str | None, key: str | None, old: Members
) -> Members:
    key = entry.backend_api_key.get_secret_value() if entry.backend_api_key else key
    if kept := old.get(signature := repr((url, key))):
        return {signature: _retuned(kept, entry)}
    worker = Worker(
        _slug(url.partition("://")[2]),
        url,
        Endpoint(url, key=key),
        _timeouts(entry),
        sleep_policy=_sleep_policy(entry),
        expected_models=[model] if model else (),
    )
    return {signature: Member(worker)}


class Launcher:
    def __init__(self, settings: Settings, run: RunDir) -> None:
        self._settings = settings
        self._run = run
        self._sockets = itertools.count()

    @cached_property
    def _cache(self) -> CacheOptions | None:
        return cache_options(self._settings) if self._run.leads else None

    @cached_property
    def _logs(self) -> Path:
        return new_log_folder(self._settings.log_dir) if self._run.leads else self._run.path

    def assemble(self, settings: Settings, old: Members) -> Members:
        """The launched workers that these settings ask for. None is started."""
        if not (entries := [entry for entry in settings.deployments if entry.model]):
            if settings.s3_url or settings.cache_dir or settings.cache_ram:
                raise SetupError(
                    "KV tiers are set, but no engine is launched to use them.",
                    "Attached engines need LMCache in their own settings.",
                )
            return {}
        host, recipes = Host.detect(os.environ), list(map(_recipe, entries))
        seating = place(list(map(demand_of, entries)), host.gpus)
        models = list(zip(entries, recipes, seating, strict=True))
        seats = [seat for own in seating for seat in own]
        if self._run.is_shared and any(seat.swaps for seat in seats):
            raise SetupError(
                "Models that take turns on a GPU need one gateway process to keep order.",
                "Use `kvgate serve`, or uvicorn without --workers and --reload.",
            )
        gpus = _gpu_count([seat for entry, _, own in models if not entry.no_cache for seat in own])
        ram = ram_per_gpu(self._cache, gpus, host) if self._cache and gpus else 0
        draft = _Draft(host, HostMemory(host.memory_bytes, ram * gpus), ram, old)
        for model in models:
            self._add_model(draft, *model)
        if self._run.leads and draft.members.keys() - old.keys():
            draft.host_memory.require_room()
            _announce(host, seats, self._logs)
        return draft.members

    def _add_model(
        self, draft: "_Draft", entry: ModelSettings, recipe: Recipe, seats: Sequence[Placement]
    ) -> None:
        on_gpu = bool(seats[0].gpus)
        if on_gpu and (entry.idle_sleep or any(seat.swaps for seat in seats)):
            recipe = replace(recipe, arguments=with_sleep_flag(recipe.arguments))
        sleeps = on_gpu and has_sleep_flag(recipe.arguments)
        for _ in seats if sleeps and entry.sleep_level == 1 else ():
            draft.host_memory.reserve(recipe)
        ram_bytes = 0 if entry.no_cache else draft.ram_per_gpu * _gpu_count(seats)

        launches: dict[str, Launch] = {}
        for seat in seats:
            # A tier is laid out for all of its workers, so they stay or go together.
            traits = (
                recipe,
                entry.kvcached,
                seat.gpus,
                seat.share,
                ram_bytes and (ram_bytes, seats),
            )
            signature = draft.new_signature(traits)
            if kept := draft.old.get(signature):
                draft.members[signature] = _retuned(kept, entry)
            else:
                name = draft.new_name(_slug(entry.names[0].rstrip("/").rpartition("/")[2]))
                socket_path = self._run.path / f"{next(self._sockets)}.sock"
                launches[signature] = recipe.launch(
                    seat, draft.host, socket_path, self._logs / f"{name}.log"
                )
        if launches:
            policy = replace(_sleep_policy(entry), allowed=sleeps or not on_gpu)
            hooks = [draft.host_memory] if sleeps else []
            members = self._members(entry, list(launches.values()), policy, hooks, ram_bytes)
            draft.members |= dict(zip(launches, members, strict=True))

    def _members(
        self,
        entry: ModelSettings,
        launches: list[Launch],
        policy: SleepPolicy,
        hooks: Sequence[WorkerHook],
        ram_bytes: int,
    ) -> list[Member]:
        assert entry.model
        if not self._run.leads:
            return [Member(_followed(launch, entry, policy)) for launch in launches]
        if entry.kvcached:
            installed = inspect(Path(launches[0].command[0]), launches[0].environment)
            launches = [kvcached.attach(entry.model, launch, installed) for launch in launches]
        tier = None
        if self._cache and ram_bytes:
            tier, launches = plan(entry.model, launches, self._cache, ram_bytes)
        workers = [
            LaunchedWorker(
                launch,
                _identity(launch),
                _timeouts(entry),
                sleep_policy=policy,
                expected_models=entry.names,
                hooks=[*hooks, *filter(None, [tier])],
            )
            for launch in launches
        ]
        if tier:
            tier.workers += workers
        return [Member(worker, tier) for worker in workers]


@dataclass
class _Draft:
    host: Host
    host_memory: HostMemory
    ram_per_gpu: int
    old: Members
    members: Members = field(default_factory=dict)
    _taken: set[str] = field(default_factory=set)

    def new_signature(self, traits: object) -> str:
        return self._first_free(repr(traits), ())

    def new_name(self, stem: str) -> str:
        return self._first_free(stem, {member.worker.name for member in self.old.values()})

    def _first_free(self, stem: str, in_use: Collection[str]) -> str:
        names = (f"{stem}-{number}" for number in itertools.count())
        self._taken.add(free := next(n for n in names if n not in self._taken and n not in in_use))
        return free


def _retuned(member: Member, entry: ModelSettings) -> Member:
    worker = member.worker
    worker.sleep_policy = replace(_sleep_policy(entry), allowed=worker.sleep_policy.allowed)
    worker.timeouts = _timeouts(entry)
    worker.monitor.stall_seconds = entry.stall_timeout
    return member


def _followed(launch: Launch, entry: ModelSettings, policy: SleepPolicy) -> Worker:
    """An engine that a sibling process launches."""
    return Worker(
        launch.name,
        _identity(launch),
        launch.endpoint,
        _timeouts(entry),
        sleep_policy=policy,
        expected_models=entry.names,
    )


def _identity(launch: Launch) -> str:
    """Its socket's folder tells it from a namesake under another gateway of this host."""
    return f"{socket.gethostname()}/{launch.socket.parent.name}/{launch.name}"


def _gpu_count(seats: Sequence[Placement]) -> int:
    return sum(len(seat.gpus) or 1 for seat in seats)


def demand_of(entry: ModelSettings) -> Demand:
    given = flags.group(arguments_of(entry))
    share = 0.0 if entry.kvcached else flags.memory_share(given)
    width = flags.gpus_per_worker(given)
    return Demand(str(entry.model), width, entry.workers, tuple(entry.gpus), share)


def arguments_of(entry: ModelSettings) -> list[str]:
    arguments = ["--served-model-name", *entry.names] if entry.served_model_name else []
    if entry.tensor_parallel_size > 1:
        arguments += ["--tensor-parallel-size", str(entry.tensor_parallel_size)]
    if entry.pipeline_parallel_size > 1:
        arguments += ["--pipeline-parallel-size", str(entry.pipeline_parallel_size)]
    if entry.gpu_memory_utilization:
        arguments += ["--gpu-memory-utilization", str(entry.gpu_memory_utilization)]
    return arguments + entry.engine_args


def _recipe(entry: ModelSettings) -> Recipe:
    program = find_program(entry.engine_command)
    return Recipe(program, str(entry.model), arguments_of(entry), entry.engine_env)


def _announce(host: Host, seats: Sequence[Placement], logs: Path) -> None:
    used = {gpu for seat in seats for gpu in seat.gpus}
    where = f"GPU {', '.join(sorted(used))}" if used else "the CPU, as no GPU is visible"
    log.info("Starting %d worker(s) on %s; their logs are in %s", len(seats), where, logs)
    if idle := [gpu for gpu in host.gpus if gpu not in used]:
        log.warning("No worker will use GPU %s", ", ".join(idle))
    if any(seat.swaps for seat in seats):
        log.info("Some models do not fit on their GPU together; they will sleep and take turns")
    elif any(seat.gpus and seat.sharers > 1 for seat in seats):
        log.info("Workers that share a GPU split its memory, and start one at a time")


def _timeouts(entry: ModelSettings) -> Timeouts:
    return Timeouts(entry.start_timeout, entry.stall_timeout)


def _sleep_policy(entry: ModelSettings) -> SleepPolicy:
    return SleepPolicy(True, entry.sleep_level, entry.idle_sleep, entry.min_awake, entry.min_sleep)


def _slug(text: str) -> str:
    """Safe in a header, a query and a file name."""
    return re.sub(r"[^A-Za-z0-9.:_]+", "-", text).strip("-.")[:100] or "worker"
