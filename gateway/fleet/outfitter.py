"""Completes the plan for a model's new workers, with their KV tiers and their `WorkerHook`s."""

import asyncio
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

from engines.cache import configure
from engines.cache.options import CacheOptions
from engines.cache.spare_ram import SpareRam
from engines.cache.tier import Tier
from engines.host import gpu_specs
from engines.host.resources import Host
from engines.lifecycle.footprint import Footprint
from engines.lifecycle.launched import WorkerHook
from engines.lifecycle.model_facts import ModelFacts
from engines.lifecycle.read_ahead import ReadAhead
from engines.lifecycle.shortcuts import Shortcuts
from engines.lifecycle.sleep_check import SleepCheck
from engines.lifecycle.weights import Weights
from engines.vllm import kvcached, parking
from engines.vllm.command import Launch, Recipe, has_sleep_flag
from engines.vllm.packages import Installed, inspect
from gateway.config import ModelSettings, Settings
from gateway.config.lmcache import cache_options
from gateway.fleet.leader import Leader
from gateway.fleet.worker_spec import LaunchedSpec


class Outfitter:
    def __init__(self, first_settings: Settings) -> None:
        """The settings at start-up decide the KV tiers, even after a reload."""
        self._first_settings = first_settings
        # A replica that a reload adds gets the same `Weights` as its model's running replicas, so
        # that kvgate notices if it loads other files than they did.
        self._weights_by_recipe: WeakValueDictionary[str, Weights] = WeakValueDictionary()
        self._dormant_reading = asyncio.Lock()
        self._asking_hub = asyncio.Lock()

    @cached_property
    def cache_options(self) -> CacheOptions | None:
        return cache_options(self._first_settings)

    @cached_property
    def _host(self) -> Host:
        return Host.detect(os.environ)

    @cached_property
    def _spare_ram(self) -> SpareRam:
        return SpareRam(self._host.memory_bytes)

    def specs(
        self,
        entry: ModelSettings,
        recipe: Recipe,
        launches: list[Launch],
        sleep_check: SleepCheck,
        ram_bytes: int,
    ) -> list[LaunchedSpec | None]:
        """Return each launch's spec, or None for a spare replica that is ruled out. This blocks."""
        installed = inspect(recipe.program, launches[0].environment)
        tier, launches = self._connect_caches(entry, launches, installed, ram_bytes)
        on_gpu = bool(launches[0].gpus)
        has_sleep_mode = on_gpu and has_sleep_flag(recipe.arguments)
        # `Weights` must be the first hook, since `Leader` and the tier use the digest that it
        # computes.
        weights = self._weights_by_recipe.setdefault(repr(recipe), Weights(self._dormant_reading))
        hooks: list[WorkerHook] = [weights, Leader(entry)] if entry.nnodes > 1 else [weights]
        if has_sleep_mode and (entry.idle_sleep or not entry.may_stop):
            hooks.append(sleep_check)
        hooks += [self._spare_ram, tier] if tier else [self._spare_ram]
        hooks += self._start_hooks(launches[0], installed)
        has_kv_connector = bool(tier) or configure.uses_lmcache_only_as_cache(recipe.arguments)
        why_not_park = parking.why_not_park(
            launches[0].gpus, has_sleep_mode=has_sleep_mode, kvcached=entry.kvcached
        )
        fixed_bytes = ram_bytes if tier and not tier.config.is_elastic else 0
        tier_bytes = fixed_bytes // sum(not launch.is_spare for launch in launches)

        def spec(launch: Launch) -> LaunchedSpec | None:
            # If each worker has its own RAM tier, a spare replica's would exceed --cache-ram.
            if launch.is_spare and tier and fixed_bytes and not tier.connector.ram_is_shared:
                return None
            footprint = self._footprint(launch, 0 if launch.is_spare else tier_bytes)
            # On a CPU, vLLM answers /sleep and /wake_up even without --enable-sleep-mode, although
            # sleeping frees no memory there.
            can_sleep = (has_sleep_mode or not on_gpu) and entry.nnodes == 1
            own_hooks = [*hooks, footprint]
            return LaunchedSpec(entry, launch, can_sleep, own_hooks, has_kv_connector, why_not_park)

        return list(map(spec, launches))

    def _connect_caches(
        self, entry: ModelSettings, launches: list[Launch], installed: Installed, ram_bytes: int
    ) -> tuple[Tier | None, list[Launch]]:
        """Add kvcached and the KV tiers to the commands and environments of a model's workers."""
        if entry.kvcached:
            launches = [kvcached.attach(launch.model, launch, installed) for launch in launches]
        options, tier = self.cache_options, None
        if not options and launches[0].gpus:
            verify = not self._first_settings.no_cache_verify
            options = CacheOptions(is_default=True, verify=verify, may_ask_hub=not entry.on_demand)
        if options and not entry.no_cache:
            spare_ram = self._spare_ram
            tier, launches = configure.plan(launches, installed, options, ram_bytes, spare_ram)
        return tier, launches if tier else list(map(configure.guard_own_connector, launches))

    def _start_hooks(self, launch: Launch, installed: Installed) -> Sequence[WorkerHook]:
        is_on_hub = "/" in launch.model and not Path(launch.model).exists()
        # If `vllm` is a wrapper script, it may use another Hugging Face cache, so download nothing.
        may_use_hub = is_on_hub and bool(installed.python)
        facts = ModelFacts(launch, self._asking_hub if may_use_hub else None)
        return Shortcuts(launch, installed), facts, ReadAhead(may_download=may_use_hub)

    def _footprint(self, launch: Launch, tier_bytes: int) -> Footprint:
        card = gpu_specs.smallest_of(launch.gpus) if launch.swaps else None
        gpu_bytes = int(launch.share * card.memory_bytes) if card else 0
        host_bytes = self._host.memory_bytes
        footprint = Footprint(host_bytes=host_bytes, tier_bytes=tier_bytes, gpu_bytes=gpu_bytes)
        footprint.measure(launch)
        return footprint
