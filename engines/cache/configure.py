"""Decides how each model reaches LMCache, and refuses what is known not to work."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from engines.cache.connector import Connector, TierConfig
from engines.cache.disk import DiskStore
from engines.cache.in_process import InProcess
from engines.cache.manifest import CacheIdentity
from engines.cache.multiprocess import Multiprocess
from engines.cache.options import CacheOptions
from engines.cache.tier import Tier
from engines.errors import SetupError
from engines.host.resources import GIB, Host
from engines.versions import CPU_SET, GPU_SET, Mode, best_mode, look_up
from engines.vllm import flags as vllm_flags
from engines.vllm import kvcached
from engines.vllm.command import Launch, has_sleep_flag
from engines.vllm.packages import Installed, inspect

log = logging.getLogger(__name__)

# By default the RAM tier is as large as LMCache makes it, but at most this share of the host's RAM.
DEFAULT_RAM_PER_GPU = 5 * GIB
DEFAULT_RAM_SHARE = 1 / 8

# The multiprocess names of an in-process config file's keys. None marks a key that the server does
# not need, which is dropped without a warning.
_SERVER_OPTION_NAMES = {
    "save_decode_cache": "lmcache.mp.save_decode_cache",
    "remote_serde": None,
    "pre_caching_hash_algorithm": None,
    "extra_config.save_chunk_meta": None,
}


def ram_per_gpu(options: CacheOptions, gpus: int, host: Host) -> int:
    """Return each GPU's share of the RAM tier in bytes. A worker on a CPU counts as one GPU."""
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
) -> tuple[Tier, list[Launch]]:
    """Build a model's tier, and connect the launches of its workers to it. This blocks."""
    launches = [_without_own_connector(launch) for launch in launches]
    first = launches[0]
    flags = vllm_flags.group(first.command)
    program = Path(first.command[0])
    if any(flag.name in ("--enable-lora", "--lora-modules") for flag in flags):
        raise SetupError(
            f"{model} has LoRA on, but LMCache's keys can't tell adapters apart, so one would be "
            "served another's KV cache.",
            "Drop LoRA, or set no_cache for this model.",
        )
    if kvcached.needs_v2_runner(first):
        raise SetupError(
            "Here kvcached needs vLLM's V2 model runner, under which LMCache loads wrongly.",
            f"Set no_cache for {model}, or drop kvcached.",
        )
    device = "gpu" if first.gpus else "cpu"
    installed = inspect(program, first.environment)
    mode = choose_mode(installed, device, options)
    if mode is Mode.MULTIPROCESS and has_sleep_flag(first.command) and not options.force:
        raise SetupError(
            f"{model} is meant to sleep, but `lmcache server` can't reach sleep mode's GPU memory.",
            "Choose --cache-mode in-process, do without one of them, or insist with --cache-force.",
        )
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
        disk = DiskStore(options.folder, identity.folder_name, options.folder_bytes)
    config = TierConfig(options, ram_bytes, disk, first.log.with_suffix(".lmcache.log"))

    connector: Connector
    if mode is Mode.IN_PROCESS:
        connector = InProcess(config)
    else:
        config = replace(config, options=_multiprocess_options(options))
        connector = Multiprocess(config, _server_command(program, installed))
    tier = Tier(identity, connector)
    return tier, [connector.attach(launch, len(launches)) for launch in launches]


def choose_mode(installed: Installed, device: str, options: CacheOptions) -> Mode:
    if installed.lacks("lmcache"):
        raise SetupError(
            f"The KV tiers need LMCache, and {installed.python} has none.",
            "Install it beside that vLLM, or use --install-engine.",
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


def _without_own_connector(launch: Launch) -> Launch:
    """Drop the connector flag that LMCache's guides have users pass, since kvgate adds its own."""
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


def _multiprocess_options(options: CacheOptions) -> CacheOptions:
    other: dict[str, object] = {}
    for name, value in options.other.items():
        if name == "local_cpu":
            if not value:
                other["l2_store_policy"] = "skip_l1"
        elif name in options.from_file and name not in _SERVER_OPTION_NAMES:
            log.warning("LMCache's option %s has no multiprocess equivalent, and is ignored", name)
        elif renamed := _SERVER_OPTION_NAMES.get(name, name):
            other[renamed] = value
    return replace(options, other=other)


def _server_command(program: Path, installed: Installed) -> list[str]:
    if installed.python:
        return [installed.python, "-m", "lmcache.cli.main"]
    if found := shutil.which("lmcache", path=program.parent) or shutil.which("lmcache"):
        return [found]
    raise SetupError(
        f"There is no `lmcache` program beside {program}, nor on PATH.",
        "Install LMCache, or choose --cache-mode in-process.",
    )
