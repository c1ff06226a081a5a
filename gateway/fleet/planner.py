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
from engines.host import nvml
from engines.host.placement import Placement, place
from engines.host.resources import Host
from engines.lifecycle.sleep_check import SleepCheck
from engines.vllm import lora
from engines.vllm.command import Launch, Recipe, find_program, has_sleep_flag, with_sleep_flag
from gateway.config import ModelSettings, Settings
from gateway.config.environment import current_variables
from gateway.config.lmcache import MANAGED_VARIABLES
from gateway.fleet.conflicts import refuse_conflicts
from gateway.fleet.model_entry import arguments_of, demand_of, gets_sleep_mode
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
    """A `LaunchPlan` that is being built, and the host's resources that its models share."""

    host: Host
    sleep_check: SleepCheck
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
        refuse_conflicts(settings)
        if not (entries := settings.launched_here):
            return LaunchPlan()
        host = Host.detect(os.environ)
        recipes = [self._recipe(entry) for entry in entries]
        placements = placements_of(entries, host)
        models = list(zip(entries, recipes, placements, strict=True))
        cached_gpus = sum(_gpu_count(own) for entry, _, own in models if not entry.no_cache)
        options = self._outfitter.cache_options if cached_gpus else None
        ram_bytes_per_gpu = configure.ram_per_gpu(options, cached_gpus, host) if options else 0
        sleep_check = SleepCheck(host.memory_bytes, ram_bytes_per_gpu * cached_gpus)
        draft = _Draft(host, sleep_check, ram_bytes_per_gpu, running_names)
        for model in models:
            self._add_model(draft, *model)
        if draft.plan.new:
            sleep_check.require_room()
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
        # Reserve RAM for sleeping weights, unless the worker can be stopped when RAM is short.
        if has_sleep_mode and entry.sleep_level == 1 and not entry.may_stop:
            for _ in placements:
                draft.sleep_check.reserve(recipe)
        # A model's KV tiers are sized for all of its workers together, so a reload either keeps all
        # of those workers or replaces them all.
        tier_traits = (ram_bytes, placements) if ram_bytes else None

        launches: dict[Signature, list[Launch]] = {}
        for placement in placements:
            # A worker that starts on demand picks its GPUs at each start. So its first placement is
            # left out of its signature, and a change of that does not restart it.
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
        specs = iter(self._outfitter.specs(entry, recipe, plain, draft.sleep_check, ram_bytes))
        for signature, own in launches.items():
            spec, *spares = filter(None, itertools.islice(specs, len(own)))
            draft.plan.new[signature] = replace(spec, spares=spares)

    def _launches(
        self, recipe: Recipe, placement: Placement, draft: _Draft, entry: ModelSettings
    ) -> list[Launch]:
        """Return the launch of one worker, followed by those of the spare replicas it may get."""

        def launch(name: str) -> Launch:
            socket = self._run_dir.path / f"{next(self._socket_numbers)}.sock"
            return recipe.launch(placement, draft.host, socket, self._log_folder / f"{name}.log")

        name = draft.new_name(entry)
        spares = (launch(f"{name}-spare{number}") for number in range(placement.spares))
        return [launch(name), *(replace(spare, is_spare=True) for spare in spares)]


def placements_of(entries: Sequence[ModelSettings], host: Host) -> list[list[Placement]]:
    return place(list(map(demand_of, entries)), host.gpus, nvml.describe_gpu)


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
