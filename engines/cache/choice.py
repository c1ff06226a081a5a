"""Chooses a model's KV connector: LMCache, or vLLM's own offload. These functions block."""

import logging
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from engines.cache.connector import Connector
from engines.cache.multiprocess import Multiprocess
from engines.cache.offload import ElasticOffload, Native, Offload
from engines.cache.options import CacheOptions
from engines.errors import SetupError
from engines.host.resources import GIB
from engines.versions import CPU_SET, GPU_SET, Mode, release
from engines.vllm.packages import Installed

log = logging.getLogger(__name__)

# kvgate's plugin uses the internals of exactly this LMCache release, and that release fails to
# import with any vLLM after LAST_VLLM_FOR_LMCACHE.
LMCACHE_RELEASE = (0, 5, 7)
LAST_VLLM_FOR_LMCACHE = (0, 33)
# From this version on, vLLM tells its KV connector when the engine goes to sleep, and kvgate's
# plugin can add disk and S3 tiers to vLLM's own offload.
CURRENT_VLLM = (0, 33)
# Only with this vLLM can kvgate's plugin grow and shrink the RAM of vLLM's own offload. Any other
# vLLM allocates all of that RAM at its start, in SHARED_MEMORY.
ELASTIC_VLLM = (0, 33)
SHARED_MEMORY = Path("/dev/shm")

_RECURRENT = re.compile(
    r"mamba|ssm_|linear_(attn|conv|key)|hybrid_override|layers_block_type|layer_group_size"
    r"|state_size|conv_(kernel|L_cache)|attn_type_list|full_attention_interval"
)
# This script asks the driver for CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED. Without that
# attribute, a vLLM in sleep mode can't share its KV cache with LMCache's server. Asking initializes
# CUDA, so the script runs in a child process.
_ASK_DRIVER = """
from ctypes import CDLL, byref, c_int
cuda, answer = CDLL("libcuda.so.1"), c_int()
raise SystemExit(cuda.cuInit(0) or cuda.cuDeviceGetAttribute(byref(answer), 128, 0) or not answer)
"""
_ASK_SECONDS = 60


class NoTiers(SetupError):
    """This model can't use KV tiers, so it is served without them."""


@dataclass(frozen=True)
class Needs:
    """The facts about a model that decide which connector it can use."""

    on_gpu: bool
    # The model's config.json, or None if it can't be had before vLLM starts.
    model_config: Mapping[str, Any] | None = field(default_factory=dict)
    has_lora: bool = False
    # Whether it uses pipeline parallelism.
    has_stages: bool = False
    # The environment variables of each worker that has sleep mode turned on.
    sleepers: Sequence[Mapping[str, str]] = ()
    # The size of all models' RAM tiers together, since they must all fit in /dev/shm.
    ram_bytes: int = 0

    @property
    def is_recurrent(self) -> bool:
        config = self.model_config or {}
        keys = [name for name, value in config.items() if value]
        layers = str(config.get("layer_types"))
        return any(map(_RECURRENT.match, keys)) or bool(re.search("linear|mamba|conv", layers))


class Choice(NamedTuple):
    connector: type[Connector]
    reason: str


def choose(installed: Installed, needs: Needs, options: CacheOptions) -> Choice:
    """Prefer vLLM's own offload for RAM alone, where it is faster, and LMCache for disk and S3."""
    config = needs.model_config or {}
    if "type_vocab_size" in config or config.get("is_encoder_decoder"):
        raise NoTiers("it has an encoder, and vLLM's KV connectors serve only decoders", "")
    ram_only = not (options.folder or options.s3)
    native = _kind_of_offload(installed, needs, ram_only=ram_only)
    no_native = _why_not_native(installed, needs) or (
        None if ram_only else _why_not_stores(installed)
    )
    if options.is_default:
        if no_native:
            raise NoTiers(no_native, "")
        return Choice(native, "a GPU worker gets a RAM tier by default")
    if options.mode is Mode.NATIVE:
        return _insisted(native, no_native)
    if options.is_plain_ram and not no_native and _is_current(installed):
        return Choice(native, "only a RAM tier is set")
    no_lmcache = _why_not_lmcache(installed, needs, options)
    if options.mode is Mode.MULTIPROCESS:
        return _insisted(Multiprocess, no_lmcache)
    if needs.model_config is None and not no_native:
        return Choice(native, "the model's config.json can't be read, so it may be recurrent")
    if not no_lmcache:
        return Choice(Multiprocess, no_native or "its RAM is shared by the model's replicas")
    if not no_native:
        return Choice(native, no_lmcache)
    if needs.is_recurrent:
        raise NoTiers(f"{no_lmcache}, and {no_native}", "")
    raise SetupError(
        f"These KV tiers can't be set up: {no_lmcache}, and {no_native}.",
        "Use --install-engine without --engine-version, mend either cause, or set no_cache.",
    )


def has_elastic_offload(installed: Installed) -> bool:
    return release(installed.versions.vllm)[:2] == ELASTIC_VLLM


def _kind_of_offload(installed: Installed, needs: Needs, *, ram_only: bool) -> type[Connector]:
    if has_elastic_offload(installed):
        return ElasticOffload
    # Without kvgate's plugin, vLLM empties its offload's RAM whenever the engine goes to sleep.
    needs_plugin = not ram_only or (needs.sleepers and _is_current(installed))
    return Offload if needs_plugin or not installed.python else Native


def _insisted(connector: type[Connector], obstacle: str | None) -> Choice:
    if obstacle:
        cause = f"The cache mode `{connector.mode}` does not work here: {obstacle}."
        raise SetupError(cause, "Leave out --cache-mode.")
    return Choice(connector, "--cache-mode asks for it")


def _why_not_lmcache(installed: Installed, needs: Needs, options: CacheOptions) -> str | None:
    versions = installed.versions
    if needs.is_recurrent:
        return "LMCache would store the model's recurrent layers wrongly"
    if needs.has_lora:
        return "LMCache's keys can't tell LoRA adapters apart"
    if not installed.python:
        return None if options.mode is Mode.MULTIPROCESS else "the engine's versions are unknown"
    if installed.lacks("lmcache"):
        return f"{installed.python} has no LMCache"
    is_supported = (
        release(versions.lmcache) == LMCACHE_RELEASE
        and release(versions.vllm)[:2] <= LAST_VLLM_FOR_LMCACHE
    )
    if not (is_supported or options.force):
        return f"kvgate's plugin does not support {versions}"
    if needs.sleepers and not _is_current(installed):
        return f"vLLM {versions.vllm} does not tell LMCache of a sleep"
    if not all(map(can_share_sleeping_memory, needs.sleepers)):
        return "this GPU can't share sleep mode's memory with LMCache's server"
    tested = GPU_SET if needs.on_gpu else CPU_SET
    if release(versions.vllm) != release(tested.vllm) or not is_supported:
        log.warning("%s has not been tested on a %s", versions, tested.device.upper())
    return None


def _why_not_native(installed: Installed, needs: Needs) -> str | None:
    """Return why vLLM's own offload can't be used, or None if it can.

    If vLLM is started by a wrapper script, kvgate can't inspect it, and assumes that it works.
    """
    if needs.has_stages:
        return "in vLLM's own offload, pipeline stages of unequal size overwrite each other's KV"
    if not installed.python:
        return None
    if not needs.on_gpu:
        return "vLLM's own offload needs a GPU"
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free_bytes < needs.ram_bytes and not has_elastic_offload(installed):
        return (
            f"vLLM's own offload needs {needs.ram_bytes / GIB:.1f} GiB in {SHARED_MEMORY}, which "
            f"has {free_bytes / GIB:.1f} (see Docker's --shm-size)"
        )
    return None


def _why_not_stores(installed: Installed) -> str | None:
    if installed.python and not _is_current(installed):
        return f"the offload of vLLM {installed.versions.vllm} offers only RAM"
    if installed.lacks("awscrt"):
        return f"for disk and S3 under vLLM's own offload, {installed.python} needs awscrt"
    return None


def _is_current(installed: Installed) -> bool:
    return release(installed.versions.vllm) >= CURRENT_VLLM


def can_share_sleeping_memory(environment: Mapping[str, str]) -> bool:
    command = [sys.executable, "-I", "-c", _ASK_DRIVER]
    try:
        subprocess.run(
            command, env=environment, capture_output=True, check=True, timeout=_ASK_SECONDS
        )
    except subprocess.SubprocessError:
        return False
    return True
