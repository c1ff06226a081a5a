"""Decides how each model reaches its KV tiers, and refuses what is known not to work."""

import json
import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from engines.cache import layout_flags
from engines.cache.connector import Connector, TierConfig, safe_environment
from engines.cache.disk import DiskStore, manifests_under
from engines.cache.in_process import InProcess
from engines.cache.manifest import CacheIdentity
from engines.cache.multiprocess import Multiprocess
from engines.cache.native import Native
from engines.cache.options import SERVER_OPTION_NAMES, CacheOptions
from engines.cache.steered import Steered, can_steer
from engines.cache.tier import Tier
from engines.errors import SetupError
from engines.host.resources import GIB, Host
from engines.models import hub
from engines.models.hf_config import resolve_dtype
from engines.models.kv_layout import kv_bytes_per_token
from engines.versions import CPU_SET, GPU_SET, OLD_GPU_SET, Mode, best_mode, look_up, release
from engines.vllm import flags as vllm_flags
from engines.vllm import kvcached
from engines.vllm.command import Launch, has_sleep_flag, model_files
from engines.vllm.config_file import with_config_file
from engines.vllm.packages import Installed, inspect

log = logging.getLogger(__name__)

# The RAM tier's default size is LMCache's own for each GPU, capped at a share of the host's RAM.
DEFAULT_RAM_PER_GPU = 5 * GIB
DEFAULT_RAM_SHARE = 1 / 8

# From this version on, vLLM's offload has a switch for each request, and skips scoring requests.
_NATIVE_SINCE = (0, 33)
# vLLM's own offload keeps its KV cache in this folder.
_SHARED_MEMORY = Path("/dev/shm")
_RECURRENT_KEYS = re.compile(r"mamba|ssm_|linear_(attn|conv|key)|hybrid_override|layers_block_type")
_DISAGGREGATION_WORDS = re.compile("multiconnector|kv_producer|kv_consumer")
_USE_OLD_SET = f"--install-engine --engine-version {OLD_GPU_SET.vllm}"


def ram_per_gpu(options: CacheOptions, gpus: int, host: Host) -> int:
    """Return the bytes of LMCache's RAM tier for each GPU. A CPU worker counts as one GPU."""
    default = min(DEFAULT_RAM_PER_GPU * gpus, int(host.memory_bytes * DEFAULT_RAM_SHARE))
    total = options.ram_bytes or (options.ram_bytes_per_gpu or 0) * gpus or default
    if total > host.memory_bytes:
        source = (
            "cache_ram" if options.ram_bytes else f"max_local_cpu_size, for each of {gpus} GPUs,"
        )
        raise SetupError(
            f"{source} asks for {total / GIB:g} GiB, but this machine or job has "
            f"{host.memory_bytes / GIB:.1f} GiB.",
            "Set a lower --cache-ram, leaving room for the workers themselves.",
        )
    return total // gpus


def plan(
    model: str, launches: Sequence[Launch], options: CacheOptions, ram_bytes: int
) -> tuple[Tier | None, list[Launch]]:
    """Build a model's tier, and connect the launches of its workers to it. This blocks.

    A model that can't use a tier gets none, and a warning.
    """
    launches = [_without_own_connector(launch) for launch in launches]
    first = launches[0]
    flags = vllm_flags.group(first.command)
    installed = inspect(Path(first.command[0]), first.environment)
    model_config = _model_config(model, first, may_download=installed.python is not None)
    obstacle = _obstacle(model_config)
    if obstacle and not options.force:
        log.warning("%s is served without KV tiers, because %s", model, obstacle)
        return None, launches
    device = "gpu" if first.gpus else "cpu"
    if _prefers_native(first, installed, options, ram_bytes):
        options = replace(options, mode=Mode.NATIVE)
    mode = choose_mode(installed, device, options)
    _refuse_misfits(model, first, mode, options)
    serde = str(options.other.get("remote_serde", "naive"))
    identity = CacheIdentity(
        model,
        flags,
        first.environment,
        installed.versions,
        device,
        mode,
        options.chunk_tokens,
        serde,
    )
    disk = None
    if options.folder:
        name = _folder_name(identity, options.folder)
        disk = DiskStore(options.folder, name, options.folder_bytes)
    config = TierConfig(options, ram_bytes, disk, first.log.with_suffix(".lmcache.log"))

    connector: Connector
    if mode is Mode.NATIVE:
        connector = Native(config)
    elif mode is Mode.IN_PROCESS:
        connector = InProcess(config, _bytes_per_token(model_config, flags))
    else:
        connector = _multiprocess(config, first, installed)
    return Tier(identity, connector), [connector.attach(one, len(launches)) for one in launches]


def guard_own_connector(launch: Launch) -> Launch:
    """Give a worker whose LMCache the user has set up the variables that keep its answers right."""
    if not names_lmcache(launch.command):
        return launch
    # --kv-offloading-backend names no connector, and some versions of vLLM take the in-process one.
    is_multiprocess = "lmcachempconnector" in _connector_settings(launch.command)
    is_in_process = names_in_process_lmcache(launch.command) or not is_multiprocess
    mode = Mode.IN_PROCESS if is_in_process else Mode.MULTIPROCESS
    return replace(launch, environment=safe_environment(launch, mode))


def names_lmcache(arguments: Sequence[str]) -> bool:
    """Return whether these vLLM flags set up one of LMCache's connectors."""
    return "lmcache" in _connector_settings(arguments)


def names_in_process_lmcache(arguments: Sequence[str]) -> bool:
    """Return whether these vLLM flags name LMCache's in-process connector."""
    return "lmcacheconnectorv1" in _connector_settings(arguments)


def uses_lmcache_only_as_cache(arguments: Sequence[str]) -> bool:
    """Return whether these vLLM flags set up LMCache, and not for disaggregated prefill.

    Disaggregated prefill needs `kv_transfer_params` of its own.
    """
    is_disaggregated = _DISAGGREGATION_WORDS.search(_connector_settings(arguments))
    return names_lmcache(arguments) and not is_disaggregated


def may_ignore_salt(arguments: Sequence[str]) -> bool:
    """Return whether these vLLM flags set up a KV connector that may ignore `cache_salt`.

    vLLM's own offload finds KV by hashes that include `cache_salt`. LMCache is sent a tag for it.
    """
    settings = _connector_settings(arguments)
    is_native = settings == "native" or '"offloadingconnector"' in settings
    is_known = is_native or uses_lmcache_only_as_cache(arguments)
    return bool(settings) and (not is_known or "multiconnector" in settings)


def _connector_settings(arguments: Sequence[str]) -> str:
    """Return the values of the vLLM flags that set up a KV connector, in lower case."""
    return " ".join(
        value.lower()
        for flag in with_config_file(vllm_flags.group(arguments))
        if flag.name.startswith(("--kv-transfer-config", "--kv-offloading-backend"))
        for value in flag.values
    )


def _folder_name(identity: CacheIdentity, root: Path) -> str:
    """Name the disk tier's subfolder. If kvgate 0.1.0 made one under an older name, reuse it."""
    old_name = identity.folder_name_without_other_flags
    if any(b'"other_flags"' not in manifest for manifest in manifests_under(root, old_name)):
        return old_name
    return identity.folder_name


def choose_mode(installed: Installed, device: str, options: CacheOptions) -> Mode:
    if options.mode is Mode.NATIVE or (
        device == "gpu" and options.is_plain_ram and installed.lacks("lmcache")
    ):
        if options.folder or options.s3 or device != "gpu":
            raise SetupError(
                "The cache mode `native` offers only RAM, and only on a GPU.",
                "Leave out --cache-mode.",
            )
        return Mode.NATIVE
    if installed.lacks("lmcache"):
        raise SetupError(
            f"These KV tiers need LMCache, and {installed.python} has none.",
            "Install it beside that vLLM, or use --install-engine without --engine-version.",
        )
    versions = installed.versions
    mode = options.mode or best_mode(versions, device)
    known = look_up(versions, device, mode)
    tested = GPU_SET if device == "gpu" else CPU_SET
    if known and known.fault and not options.force:
        raise SetupError(
            f"{versions} does not work in {mode} mode: {known.fault}.",
            f"Use vLLM {tested.vllm} with LMCache {tested.lmcache} (--install-engine), choose "
            "another --cache-mode, or insist with --cache-force.",
        )
    if not known or known.fault:
        verdict = f"is known to fail: {known.fault}" if known else "has not been tested"
        log.warning("%s, %s on a %s, %s", versions, mode, device.upper(), verdict)
    if mode is Mode.MULTIPROCESS and options.s3 and installed.lacks("boto3"):
        raise SetupError(
            f"`lmcache server` needs boto3 for S3, and {installed.python} has none.",
            "Install boto3 there.",
        )
    return mode


def _prefers_native(
    launch: Launch, installed: Installed, options: CacheOptions, ram_bytes: int
) -> bool:
    """Return whether to use vLLM's own offload, which is the faster RAM tier where it can run."""
    # The RAM tiers of all models share /dev/shm, so it must have room for the host's total.
    all_ram_bytes = max(ram_bytes, options.ram_bytes or 0)
    return (
        options.is_plain_ram
        and bool(launch.gpus)
        and release(installed.versions.vllm) >= _NATIVE_SINCE
        and "ENABLE_KVCACHED" not in launch.environment
        and _SHARED_MEMORY.is_dir()
        and shutil.disk_usage(_SHARED_MEMORY).free >= all_ram_bytes
    )


def _refuse_misfits(model: str, launch: Launch, mode: Mode, options: CacheOptions) -> None:
    if mode is Mode.NATIVE:
        return
    if layout_flags.uses_lora(vllm_flags.group(launch.command)):
        raise SetupError(
            f"{model} has LoRA on, but LMCache's keys can't tell adapters apart, so one would be "
            "served another's KV cache.",
            "Drop LoRA, or set no_cache for this model.",
        )
    if kvcached.needs_v2_runner(launch):
        raise SetupError(
            "Here kvcached needs vLLM's V2 model runner, under which LMCache loads wrongly.",
            f"Set no_cache for {model}, or drop kvcached.",
        )
    if mode is Mode.MULTIPROCESS and has_sleep_flag(launch.command) and not options.force:
        raise SetupError(
            f"{model} is meant to sleep, but `lmcache server` can't reach sleep mode's GPU memory.",
            f"Use an engine with in-process LMCache ({_USE_OLD_SET}), do without sleep or this "
            "tier, or insist with --cache-force.",
        )


def _model_config(model: str, launch: Launch, *, may_download: bool) -> dict[str, Any]:
    """Return the model's config.json, or nothing if it can't be had before vLLM starts."""
    flags = vllm_flags.group(launch.command)
    if files := model_files(model, flags, launch.environment):
        return files.config
    if not (may_download and "/" in model):
        return {}
    try:
        revision = vllm_flags.value_of(flags, "--revision")
        return hub.describe(model, launch.environment, revision).config
    except SetupError:
        return {}


def _obstacle(model_config: Mapping[str, Any]) -> str | None:
    """Say why a model can't use a tier, or return None if it can."""
    if "type_vocab_size" in model_config or model_config.get("is_encoder_decoder"):
        return "it has an encoder, and vLLM's KV connectors serve only decoders"
    keys = [name for name, value in model_config.items() if value]
    layers = str(model_config.get("layer_types"))
    if any(map(_RECURRENT_KEYS.match, keys)) or re.search("linear|mamba|conv", layers):
        return "some of its layers keep a recurrent state, which is not stored with their KV"
    return None


def _bytes_per_token(
    model_config: Mapping[str, Any], flags: Sequence[vllm_flags.Flag]
) -> int | None:
    dtype = resolve_dtype(vllm_flags.value_of(flags, "--dtype"), model_config) or "auto"
    cache_dtype = vllm_flags.value_of(flags, "--kv-cache-dtype") or "auto"
    return kv_bytes_per_token(model_config, dtype, cache_dtype)


def _without_own_connector(launch: Launch) -> Launch:
    """Drop a user's --kv-transfer-config for LMCache, since kvgate adds its own.

    Any other --kv-transfer-config raises SetupError.
    """
    words: list[str] = []
    for flag in vllm_flags.group(launch.command):
        if not flag.name.startswith("--kv-transfer-config"):
            words += flag.words
        elif not _is_plain_lmcache(flag):
            raise SetupError(
                "--kv-transfer-config collides with the KV tiers, whose connector kvgate sets up.",
                "Leave it out (--cache-option passes LMCache's options), or set no_cache.",
            )
    return replace(launch, command=tuple(words))


def _is_plain_lmcache(flag: vllm_flags.Flag) -> bool:
    try:
        config = json.loads(flag.values[0])
    except (IndexError, ValueError):
        return False
    return bool(config == {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"})


def _multiprocess(config: TierConfig, launch: Launch, installed: Installed) -> Multiprocess:
    config = replace(config, options=_multiprocess_options(config.options))
    kind = Steered if can_steer(installed.versions, config.options) else Multiprocess
    program = _server_command(Path(launch.command[0]), installed)
    return kind(config, program, launch.socket.with_suffix(".lmcache"))


def _multiprocess_options(options: CacheOptions) -> CacheOptions:
    other: dict[str, object] = {}
    for name, value in options.other.items():
        if name == "local_cpu":
            if not value:
                other["l2_store_policy"] = "skip_l1"
        elif name in options.from_file and name not in SERVER_OPTION_NAMES:
            log.warning("LMCache's option %s has no multiprocess equivalent, and is ignored", name)
        elif renamed := SERVER_OPTION_NAMES.get(name, name):
            other[renamed] = value
    return replace(options, other=other)


def _server_command(program: Path, installed: Installed) -> list[str]:
    if installed.python:
        # `python -m lmcache.cli.main` exits at once in 0.5.2, which has no `__main__` guard.
        return [installed.python, "-c", "from lmcache.cli.main import main; main()"]
    if found := shutil.which("lmcache", path=program.parent) or shutil.which("lmcache"):
        return [found]
    raise SetupError(
        f"There is no `lmcache` program beside {program}, nor on PATH.",
        "Install LMCache, or choose --cache-mode in-process.",
    )
