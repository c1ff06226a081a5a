"""Chooses and installs the versions of vLLM and LMCache for each model. Its functions block.

kvgate installs them if --install-engine is given, or if a model's KV tiers need older versions than
the ones that came with kvgate's `vllm` extra.
"""

import importlib.metadata
import logging
import os
import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from engines.cache import configure
from engines.cache.old_chunks import store_of_old_set
from engines.cache.options import CacheOptions
from engines.errors import SetupError
from engines.host.placement import Placement, place
from engines.host.resources import Host
from engines.versions import GPU_SET, OLD_GPU_SET, EngineSet, Mode, engine_set
from engines.vllm import flags
from engines.vllm.command import find_program, has_sleep_flag
from engines.vllm.install import default_root, install
from gateway.config import ModelSettings, Settings
from gateway.config.lmcache import asks_for_tiers, cache_options
from gateway.fleet.builder import arguments_of, demand_of, gets_sleep_mode

log = logging.getLogger(__name__)

# For each model, the folder or bucket that has KV chunks which only the older vLLM can read, if
# any. This is looked up once, so that a reload never moves the model to another vLLM version.
_old_stores: dict[str, str | None] = {}


class Choice(NamedTuple):
    engine_set: EngineSet
    # Why the model gets the older vLLM and LMCache, although its settings name no version.
    reason: str | None = None


def install_engine(settings: Settings, *, for_capture: bool = False) -> Settings:
    """Install vLLM if the settings ask for that, and return settings that use it.

    The first installation of each pair of vLLM and LMCache versions takes minutes.
    """
    if not settings.install_engine:
        _refuse_versions_to_install(settings)
    choices = choose_engines(settings, for_capture=for_capture)
    if not any(choices):
        return settings
    programs: list[str | None] = []
    for entry, choice in zip(settings.deployments, choices, strict=True):
        if choice is None:
            programs.append(entry.engine_command)
            continue
        if choice.reason:
            log.warning(
                "%s runs on vLLM %s, because %s", entry.model, OLD_GPU_SET.vllm, choice.reason
            )
        installer = _install if settings.install_engine else _install_or_keep_the_extra
        programs.append(installer(choice.engine_set))
    has_top_level_entry = len(programs) > len(settings.models)
    top_level = programs.pop(0) if has_top_level_entry else settings.engine_command
    models = [
        entry.model_copy(update={"engine_command": program})
        for entry, program in zip(settings.models, programs, strict=True)
    ]
    return settings.model_copy(update={"engine_command": top_level, "models": models})


def choose_engines(settings: Settings, *, for_capture: bool = False) -> list[Choice | None]:
    """Return the vLLM and LMCache to install for each model, or None where none is needed."""
    if settings.install_engine:
        return _choose(settings, for_capture=for_capture)
    if for_capture or not (_runs_the_vllm_extra() and _needs_lmcache(settings)):
        return [None] * len(settings.deployments)
    return [one if one and one.reason else None for one in _choose(settings, for_capture=False)]


def _choose(settings: Settings, *, for_capture: bool) -> list[Choice | None]:
    launched = [entry for entry in settings.deployments if entry.model]
    if all(entry.engine_command for entry in launched):
        return [None] * len(settings.deployments)
    gpus = Host.detect(os.environ).gpus
    cache = None
    if gpus and asks_for_tiers(settings) and not for_capture:
        cache = cache_options(settings)
    # A model with KV tiers needs the older vLLM if it sleeps to share a GPU with other models. So
    # the workers' GPUs are worked out only if tiers are configured.
    placements = iter(place([demand_of(entry) for entry in launched], gpus) if cache else ())
    choices: list[Choice | None] = []
    for entry in settings.deployments:
        own_placements = next(placements, ()) if entry.model else ()
        if not entry.model or entry.engine_command:
            choices.append(None)
        elif entry.engine_version or not gpus:
            choices.append(Choice(engine_set("gpu" if gpus else "cpu", entry.engine_version)))
        elif for_capture:
            choices.append(Choice(OLD_GPU_SET, "captures on a GPU have been checked only there"))
        else:
            reason = _reason_for_old_set(entry, own_placements, cache)
            choices.append(Choice(OLD_GPU_SET if reason else GPU_SET, reason))
    return choices


def _install(engine_set: EngineSet) -> str:
    return str(install(engine_set, default_root(), partial(print, file=sys.stderr)))


@lru_cache  # A reload must not move a running model to another engine.
def _install_or_keep_the_extra(engine_set: EngineSet) -> str | None:
    try:
        return _install(engine_set)
    except SetupError as error:
        log.warning("Using vLLM %s after all. %s", GPU_SET.vllm, error)
        return None


def _needs_lmcache(settings: Settings) -> bool:
    """Return whether the configured KV tiers need LMCache, and --cache-force is not set.

    That flag accepts the installed LMCache even if its version is known to be bad.
    """
    options = cache_options(settings) if asks_for_tiers(settings) else None
    return options is not None and not (options.is_plain_ram or options.force)


def _runs_the_vllm_extra() -> bool:
    """Return whether the default `vllm` is the one that kvgate's `vllm` extra installs."""
    try:
        versions = (importlib.metadata.version("vllm"), importlib.metadata.version("lmcache"))
        is_beside_kvgate = find_program(None).parent == Path(sys.executable).parent
    except (importlib.metadata.PackageNotFoundError, SetupError):
        return False
    return is_beside_kvgate and versions == (GPU_SET.vllm, GPU_SET.lmcache)


def _refuse_versions_to_install(settings: Settings) -> None:
    for entry in settings.deployments:
        is_at_hand = entry.engine_version == GPU_SET.vllm and _runs_the_vllm_extra()
        if entry.engine_version and not is_at_hand:
            raise SetupError("engine_version is the version to install.", "Add --install-engine.")


def _reason_for_old_set(
    entry: ModelSettings, placements: Sequence[Placement], cache: CacheOptions | None
) -> str | None:
    arguments = arguments_of(entry)
    if entry.kvcached:
        return f"kvcached can't patch vLLM {GPU_SET.vllm}"
    if cache is None or entry.no_cache:
        if configure.names_in_process_lmcache(arguments):
            return "its --kv-transfer-config names in-process LMCache"
        return None
    if cache.mode is Mode.IN_PROCESS:
        return "its cache mode is in-process"
    if cache.mode:
        return None
    if cache.in_process_options:
        names = ", ".join(cache.in_process_options)
        return f"{names} may be for in-process LMCache. If not, add --cache-mode multiprocess"
    if has_sleep_flag(arguments) or gets_sleep_mode(entry, placements, has_tiers=True):
        return "it sleeps, and only in-process LMCache keeps its tiers through a sleep"
    if store := _old_store(entry, cache):
        return (
            f"only that version reads its chunks in {store}. To move on with an empty cache, add "
            f"--engine-version {GPU_SET.vllm} once"
        )
    return None


def _old_store(entry: ModelSettings, cache: CacheOptions) -> str | None:
    key = repr((entry.model, cache.folder, cache.s3))
    if key not in _old_stores:
        environment = {**os.environ, **entry.engine_env}
        given = flags.group(arguments_of(entry))
        _old_stores[key] = store_of_old_set(str(entry.model), given, environment, cache)
    return _old_stores[key]
