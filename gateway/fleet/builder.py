"""Works out from the settings which workers to launch, on which GPUs, and with which commands.

This reads files, asks NVML and runs subprocesses, so it is called in a thread. It starts nothing.
"""

import itertools
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from engines.cache import configure
from engines.errors import SetupError
from engines.host import nvml
from engines.host.placement import Demand, Placement, place
from engines.host.resources import Host
from engines.lifecycle.host_memory import HostMemory
from engines.vllm import flags, lora
from engines.vllm.command import (
    Launch,
    Recipe,
    find_program,
    has_sleep_flag,
    refuses_sleep_mode,
    with_sleep_flag,
)
from engines.vllm.config_file import with_config_file
from gateway.config import ModelSettings, Settings
from gateway.config.environment import current_variables
from gateway.config.lmcache import MANAGED_VARIABLES, asks_for_tiers
from gateway.fleet.names import ModelNames
from gateway.fleet.outfitter import Outfitter
from gateway.fleet.run_dir import RunDir, new_log_folder
from gateway.fleet.worker_spec import LaunchedSpec, Signature, safe_name

log = logging.getLogger(__name__)


@dataclass
class LaunchPlan:
    """The launched workers that some settings ask for: those that run already, and new ones."""

    kept: dict[Signature, ModelSettings] = field(default_factory=dict)
    new: dict[Signature, LaunchedSpec] = field(default_factory=dict)


@dataclass
class _Draft:
    """An unfinished LaunchPlan, and the host's resources that all of its models share."""

    host: Host
    host_memory: HostMemory
    ram_bytes_per_gpu: int
    running_names: Mapping[Signature, str]
    plan: LaunchPlan = field(default_factory=LaunchPlan)
    _taken: set[str] = field(default_factory=set)

    def new_signature(self, traits: object) -> Signature:
        return self._numbered(repr(traits), in_use=())

    def new_name(self, entry: ModelSettings) -> str:
        stem = safe_name(entry.names[0].rstrip("/").rpartition("/")[2])
        return self._numbered(stem, in_use=self.running_names.values())

    def _numbered(self, stem: str, in_use: Collection[str]) -> str:
        names = (f"{stem}-{number}" for number in itertools.count())
        name = next(name for name in names if name not in self._taken and name not in in_use)
        self._taken.add(name)
        return name


class LaunchPlanner:
    def __init__(self, first_settings: Settings, run_dir: RunDir) -> None:
        """The settings at start-up decide the log folder, even after a reload."""
        self._first_settings = first_settings
        self._run_dir = run_dir
        self._socket_numbers = itertools.count()
        self._outfitter = Outfitter(first_settings)

    @cached_property
    def _log_folder(self) -> Path:
        return new_log_folder(self._first_settings.log_dir)

    def plan(self, settings: Settings, running_names: Mapping[Signature, str]) -> LaunchPlan:
        """Plan the workers for these settings, or raise SetupError if they can't be met."""
        _require_one_model_per_name([entry for entry in settings.deployments if entry.model])
        _check_spanning_models(settings)
        if not (entries := settings.launched_here):
            has_tiers = settings.s3_url or settings.cache_dir or settings.cache_ram
            if has_tiers and not settings.launches_any:
                raise SetupError(
                    "KV tiers are set, but no engine is launched to use them.",
                    "Attached engines need LMCache in their own settings.",
                )
            return LaunchPlan()
        host = Host.detect(os.environ)
        recipes = [self._recipe(entry) for entry in entries]
        _require_private_caches(settings, entries)
        placements = placements_of(entries, host)
        models = list(zip(entries, recipes, placements, strict=True))
        cached_gpus = sum(_gpu_count(own) for entry, _, own in models if not entry.no_cache)
        options = self._outfitter.cache_options if cached_gpus else None
        ram_bytes_per_gpu = configure.ram_per_gpu(options, cached_gpus, host) if options else 0
        host_memory = HostMemory(host.memory_bytes, ram_bytes_per_gpu * cached_gpus)
        draft = _Draft(host, host_memory, ram_bytes_per_gpu, running_names)
        for model in models:
            self._add_model(draft, *model)
        if draft.plan.new:
            host_memory.require_room()
            on_demand = sum(len(own) for entry, _, own in models if entry.on_demand)
            _log_placement(host, list(itertools.chain(*placements)), on_demand, self._log_folder)
        return draft.plan

    def _recipe(self, entry: ModelSettings) -> Recipe:
        return Recipe(
            find_program(entry.engine_command),
            str(entry.model),
            arguments_of(entry),
            entry.engine_env | ({lora.ALLOW_VARIABLE: "1"} if entry.runtime_lora else {}),
            withheld=MANAGED_VARIABLES if self._outfitter.cache_options else frozenset(),
            nodes=entry.nnodes,
            inherited=current_variables(),
        )

    def _add_model(
        self, draft: _Draft, entry: ModelSettings, recipe: Recipe, placements: Sequence[Placement]
    ) -> None:
        on_gpu = bool(placements[0].gpus)
        ram_bytes = 0 if entry.no_cache else draft.ram_bytes_per_gpu * _gpu_count(placements)
        if on_gpu and gets_sleep_mode(entry, placements):
            recipe = replace(recipe, arguments=with_sleep_flag(recipe.arguments))
        has_sleep_mode = on_gpu and has_sleep_flag(recipe.arguments)
        # A worker that may be stopped sleeps only while RAM allows, so it needs no reservation.
        if has_sleep_mode and entry.sleep_level == 1 and not entry.may_stop:
            for _ in placements:
                draft.host_memory.reserve(recipe)
        # A model's KV tiers are sized for all of its workers together, so a reload either keeps all
        # of those workers or replaces them all.
        tier_traits = (ram_bytes, placements) if ram_bytes else None

        launches: dict[Signature, list[Launch]] = {}
        for placement in placements:
            # A worker that starts on demand chooses its GPUs then, so its present ones don't count.
            is_unplaced = entry.on_demand and placement.choices
            gpus = () if is_unplaced else placement.gpus, sorted(placement.choices)
            traits = recipe, entry.kvcached, gpus, placement.share, placement.spares, tier_traits
            signature = draft.new_signature(traits)
            if signature in draft.running_names:
                draft.plan.kept[signature] = entry
            else:
                launches[signature] = self._launches(recipe, placement, draft, entry)
        if not launches:
            return
        plain = list(itertools.chain.from_iterable(launches.values()))
        specs = iter(self._outfitter.specs(entry, recipe, plain, draft.host_memory, ram_bytes))
        for signature, own in launches.items():
            spec, *spares = filter(None, itertools.islice(specs, len(own)))
            draft.plan.new[signature] = replace(spec, spares=spares)

    def _launches(
        self, recipe: Recipe, placement: Placement, draft: _Draft, entry: ModelSettings
    ) -> list[Launch]:
        """Describe how to start a worker, and then each of its spares."""

        def launch(name: str) -> Launch:
            socket = self._run_dir.path / f"{next(self._socket_numbers)}.sock"
            return recipe.launch(placement, draft.host, socket, self._log_folder / f"{name}.log")

        name = draft.new_name(entry)
        spares = (launch(f"{name}-spare{number}") for number in range(placement.spares))
        return [launch(name), *(replace(spare, is_spare=True) for spare in spares)]


def placements_of(entries: Sequence[ModelSettings], host: Host) -> list[list[Placement]]:
    return place(list(map(demand_of, entries)), host.gpus, nvml.describe_gpu)


def demand_of(entry: ModelSettings) -> Demand:
    """Say how many GPUs a model asks for, and which share of their memory."""
    given = with_config_file(flags.group(arguments_of(entry)))
    share = 0.0 if entry.kvcached else flags.memory_share(given)
    model, workers, nodes = str(entry.model), entry.workers, entry.nnodes
    if (width := flags.gpus_per_worker(given)) % nodes:
        raise SetupError(
            f"{model} has {width} GPU(s) in all, which {nodes} hosts can't share equally.",
            "Make --tensor-parallel-size times --pipeline-parallel-size a multiple of --nnodes.",
        )
    width, gpus = width // nodes, tuple(entry.gpus)
    return Demand(model, width, workers, gpus, share, entry.on_demand, entry.may_rest, nodes)


def gets_sleep_mode(entry: ModelSettings, placements: Sequence[Placement]) -> bool:
    """Return whether kvgate turns on vLLM's sleep mode for a model on GPUs."""
    if entry.idle_sleep or entry.idle_park:
        return True
    must_sleep = any(each.swaps for each in placements) or (entry.prewarm and entry.on_demand)
    return must_sleep and not (entry.may_stop and refuses_sleep_mode(entry.engine_args))


def arguments_of(entry: ModelSettings) -> list[str]:
    """Return the vLLM flags that a model's settings stand for, followed by its `engine_args`."""
    arguments = ["--served-model-name", *entry.names] if entry.served_model_name else []
    if entry.tensor_parallel_size > 1:
        arguments += ["--tensor-parallel-size", str(entry.tensor_parallel_size)]
    if entry.pipeline_parallel_size > 1:
        arguments += ["--pipeline-parallel-size", str(entry.pipeline_parallel_size)]
    if entry.nnodes > 1:
        # Except on CUDA, vLLM might choose Ray, which refuses --nnodes.
        arguments += ["--nnodes", str(entry.nnodes), "--distributed-executor-backend", "mp"]
    if entry.gpu_memory_utilization:
        arguments += ["--gpu-memory-utilization", str(entry.gpu_memory_utilization)]
    if entry.runtime_lora:
        arguments.append("--enable-lora")
    return arguments + entry.engine_args


def _check_spanning_models(settings: Settings) -> None:
    for entry in settings.deployments:
        if entry.model and entry.nnodes > 1:
            if settings.no_local_workers:
                raise SetupError(
                    f"{entry.model} spans hosts, and the gateway's own must be the first of them.",
                    "Leave out --no-local-workers, or attach to a gateway on that host.",
                )
            if asks_for_tiers(settings):
                log.warning("%s spans hosts, so it gets no KV tiers", entry.model)


def _require_private_caches(settings: Settings, entries: Sequence[ModelSettings]) -> None:
    names = ModelNames.of(settings)
    for entry in entries:
        if not configure.may_ignore_salt(entry.engine_args):
            continue
        for key in settings.keys:
            models = {names.target(name).model for name in key.models or entry.names}
            if key.private_cache and not models.isdisjoint(entry.names):
                raise SetupError(
                    f"The key {key.name} has a private cache, but {entry.model} has a KV connector "
                    "that may let other keys hit it.",
                    "Use kvgate's own KV tiers, leave that model out of the key's `models`, or "
                    "let the key share its cache with `cache_group: default`.",
                )


def names_of(entry: ModelSettings) -> dict[str, str]:
    """Say what each name of a launched model stands for: the model, or one of its adapters."""
    given = flags.group(entry.engine_args)
    revision = flags.value_of(given, "--revision")
    model = f"{entry.model} at revision {revision}" if revision else str(entry.model)
    adapters = {one.name: f"the adapter {one.path} of {model}" for one in lora.adapters_in(given)}
    return adapters | dict.fromkeys(entry.names, model)


def _require_one_model_per_name(entries: Sequence[ModelSettings]) -> None:
    meanings: dict[str, str] = {}
    for entry in entries:
        for name, meaning in names_of(entry).items():
            if meanings.setdefault(name, meaning) != meaning:
                cause = f"The name {name} would stand for both {meanings[name]} and {meaning}."
                raise SetupError(cause, "Give each a name of its own.")


def _gpu_count(placements: Sequence[Placement]) -> int:
    """Count the GPUs that these workers use. A CPU worker counts as one GPU."""
    return sum(len(placement.gpus) or 1 for placement in placements)


def _log_placement(
    host: Host, placements: Sequence[Placement], on_demand: int, log_folder: Path
) -> None:
    used = {gpu for placement in placements for gpu in placement.gpus}
    where = f"GPU {', '.join(sorted(used))}" if used else "the CPU, as no GPU is visible"
    count = f"{len(placements) - on_demand} worker(s)"
    if on_demand:
        count += f" now and {on_demand} on demand"
    log.info("Starting %s on %s; their logs are in %s", count, where, log_folder)
    if unused := [gpu for gpu in host.gpus if gpu not in used]:
        log.warning("No worker will use GPU %s", ", ".join(unused))
    if any(placement.choices for placement in placements):
        log.info(
            "Models start on the GPUs that cost least, and busy ones borrow those of idle ones"
        )
    elif any(placement.swaps for placement in placements):
        log.info("Some models do not fit on their GPU together; they will take turns")
    elif any(placement.gpus and placement.sharers > 1 for placement in placements):
        log.info("Workers that share a GPU split its memory, and start one at a time")
