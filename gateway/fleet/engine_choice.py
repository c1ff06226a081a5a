"""Chooses and installs each model's vLLM and LMCache, for --install-engine. These calls block."""

import importlib.metadata
import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from engines.cache import configure
from engines.errors import SetupError
from engines.host.resources import Host
from engines.versions import GPU_SET, OLD_GPU_SET, EngineSet, engine_set
from engines.vllm.command import find_program
from engines.vllm.install import default_root, install
from gateway.config import ModelSettings, Settings
from gateway.config.lmcache import asks_for_tiers
from gateway.fleet.model_entry import arguments_of

log = logging.getLogger(__name__)


class EngineChoice(NamedTuple):
    engine_set: EngineSet
    # Why the model gets the older vLLM and LMCache, although its settings name no version.
    reason: str | None = None


def install_engine(settings: Settings) -> Settings:
    """Install vLLM if the settings ask for that, and return settings that use it.

    The first installation of each pair of vLLM and LMCache versions takes minutes.
    """
    if not settings.install_engine:
        _refuse_versions_to_install(settings)
    choices = choose_engines(settings)
    if not any(choices):
        return settings
    programs = list(map(_program_for, settings.deployments, choices))
    has_top_level_entry = len(programs) > len(settings.models)
    top_level = programs.pop(0) if has_top_level_entry else settings.engine_command
    models = [
        entry.model_copy(update={"engine_command": program})
        for entry, program in zip(settings.models, programs, strict=True)
    ]
    return settings.model_copy(update={"engine_command": top_level, "models": models})


def choose_engines(settings: Settings) -> list[EngineChoice | None]:
    """Return the vLLM and LMCache to install for each model, or None where none is needed."""
    return [_choose(entry, settings) for entry in settings.deployments]


def _choose(entry: ModelSettings, settings: Settings) -> EngineChoice | None:
    if not (settings.install_engine and settings.launches_here(entry)) or entry.engine_command:
        return None
    device = "gpu" if Host.detect(os.environ).gpus else "cpu"
    if device == "gpu" and not entry.engine_version:
        if entry.kvcached:
            return EngineChoice(OLD_GPU_SET, f"kvcached can't patch vLLM {GPU_SET.vllm}")
        # If KV tiers are on, kvgate replaces the user's --kv-transfer-config with its own.
        keeps_own_connector = entry.no_cache or not asks_for_tiers(settings)
        if keeps_own_connector and configure.names_in_process_lmcache(arguments_of(entry)):
            return EngineChoice(OLD_GPU_SET, "its --kv-transfer-config names in-process LMCache")
    return EngineChoice(engine_set(device, entry.engine_version))


def _program_for(entry: ModelSettings, choice: EngineChoice | None) -> str | None:
    if choice is None:
        return entry.engine_command
    if choice.reason:
        log.warning("%s runs on vLLM %s, because %s", entry.model, OLD_GPU_SET.vllm, choice.reason)
    return str(install(choice.engine_set, default_root(), partial(print, file=sys.stderr)))


def _runs_the_vllm_extra() -> bool:
    """Return whether the `vllm` that would run is the one from `pip install kvgate[vllm]`."""
    try:
        versions = (importlib.metadata.version("vllm"), importlib.metadata.version("lmcache"))
        is_beside_kvgate = find_program(None).parent == Path(sys.executable).parent
    except (importlib.metadata.PackageNotFoundError, SetupError):
        return False
    return is_beside_kvgate and versions == (GPU_SET.vllm, GPU_SET.lmcache)


def _refuse_versions_to_install(settings: Settings) -> None:
    for entry in settings.launched_here:
        is_at_hand = entry.engine_version == GPU_SET.vllm and _runs_the_vllm_extra()
        if entry.engine_version and not is_at_hand:
            raise SetupError("engine_version is the version to install.", "Add --install-engine.")
