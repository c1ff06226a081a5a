"""Sets up each model's KV tiers and connector flags, and refuses what is known not to work."""

import json
import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from engines.cache import default_tier, layout_flags
from engines.cache.choice import Needs, NoTiers, choose, has_elastic_offload
from engines.cache.connector import Connector, TierConfig, safe_environment
from engines.cache.manifest import CacheIdentity
from engines.cache.multiprocess import Multiprocess
from engines.cache.options import SERVER_OPTION_NAMES, CacheOptions
from engines.cache.spare_ram import SpareRam
from engines.cache.stores import Stores
from engines.cache.tier import Tier
from engines.errors import SetupError
from engines.host.resources import GIB, Host
from engines.models import hub
from engines.versions import GPU_SET, Mode
from engines.vllm import flags as vllm_flags
from engines.vllm import tuning
from engines.vllm.command import RUNNER_VARIABLE, Launch, has_sleep_flag, model_files
from engines.vllm.config_file import with_config_file
from engines.vllm.packages import Installed

log = logging.getLogger(__name__)

# The size of a RAM tier if the user gives none and the tier can't grow at run time: LMCache's
# default for each GPU, but at most DEFAULT_RAM_SHARE of the host's RAM.
DEFAULT_RAM_PER_GPU = 5 * GIB
DEFAULT_RAM_SHARE = 1 / 8

_OFFLOAD_CONNECTORS = re.compile('"(offloadingconnector|kvgate(elastic)?offload)"')
_DISAGGREGATION_WORDS = re.compile("multiconnector|kv_producer|kv_consumer")
# A user's LMCache options that match are ignored. They configure loading and storing, which
# kvgate's plugin does in LMCache's place, or a KV layout that the plugin can't handle.
_TAKEN_OVER = re.compile(
    "extra_config|local_cpu$|kv_load_policy|l2_adapter|l2_store_policy|separate_object_groups"
)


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
    launches: Sequence[Launch],
    installed: Installed,
    options: CacheOptions,
    ram_bytes: int,
    spare: SpareRam,
) -> tuple[Tier | None, list[Launch]]:
    """Build a model's KV tiers, and add the KV connector to its workers' commands. This blocks.

    If the model can't use KV tiers, log why, and return None with commands that have no connector.
    """
    plain = [one if options.is_default else _without_own_connector(one) for one in launches]
    first = plain[0]
    model, flags = first.model, vllm_flags.group(first.command)
    own = [launch for launch in plain if not launch.is_spare]
    if options.mode is Mode.IN_PROCESS:
        log.warning("The cache mode `in-process` is gone, so kvgate chooses. See CHANGELOG.md")
        options = replace(options, mode=None)
    try:
        needs = _needs(model, own, installed, options, ram_bytes)
        kind, reason = choose(installed, needs, options)
    except NoTiers as obstacle:
        level = logging.INFO if options.is_default else logging.WARNING
        log.log(level, "%s is served without KV tiers, because %s", model, obstacle.cause)
        return None, plain
    options = replace(options, other=_usable_options(options, kind.mode))
    identity = CacheIdentity(
        model,
        flags,
        first.environment,
        installed.versions,
        "gpu" if first.gpus else "cpu",
        kind.mode,
        options.chunk_tokens,
    )
    stores = Stores(identity, options, first.socket.parent)
    is_elastic = kind.can_resize and needs.on_gpu and not options.has_ram_size
    ram_bytes = spare.max_bytes if is_elastic else ram_bytes
    server_log = first.log.with_suffix(".lmcache.log")
    config = TierConfig(options, ram_bytes, stores, server_log, reason, is_elastic)
    connector: Connector
    if kind is Multiprocess:
        program = _server_command(Path(first.command[0]), installed)
        connector = Multiprocess(config, program, first.socket.with_suffix(".lmcache"))
    else:
        connector = kind(config)
    slices = _prefill_slices(first, installed, needs)
    connected = [connector.attach(launch.with_flags(*slices), len(own)) for launch in plain]
    return Tier(identity, connector, spare, plain), connected


def _prefill_slices(launch: Launch, installed: Installed, needs: Needs) -> Sequence[str]:
    """Return the flags that run a long prefill in slices, so that other requests go on meanwhile.

    That was measured to help only with one version of vLLM. It slows a model with recurrent layers,
    which needs longer to launch a step's many kernels than to compute one slice.
    """
    config = needs.model_config
    helps = needs.on_gpu and has_elastic_offload(installed) and not needs.is_recurrent
    if helps and config and not default_tier.may_pool(launch.model, launch, config):
        return tuning.prefill_slices(launch.command, config)
    return ()


def _needs(
    model: str,
    launches: Sequence[Launch],
    installed: Installed,
    options: CacheOptions,
    ram_bytes: int,
) -> Needs:
    """Gather the facts that decide the model's connector. Raise NoTiers if none can work."""
    first = launches[0]
    flags = vllm_flags.group(first.command)
    if "ENABLE_KVCACHED" in first.environment:
        raise NoTiers("kvcached maps its KV cache where no connector can reach it", "")
    if options.is_default and not has_elastic_offload(installed):
        raise NoTiers(f"the default one needs vLLM {GPU_SET.vllm}", "")
    config = _model_config(
        model, first, may_download=options.may_ask_hub and bool(installed.python)
    )
    if options.is_default and (cause := default_tier.obstacle(model, first, config or {})):
        raise NoTiers(cause, "")
    stages = vllm_flags.value_of(with_config_file(flags), "--pipeline-parallel-size")
    return Needs(
        bool(first.gpus),
        config,
        has_lora=layout_flags.uses_lora(flags),
        has_stages=stages not in (None, "1"),
        sleepers=[one.environment for one in launches if has_sleep_flag(one.command)],
        ram_bytes=max(ram_bytes, options.ram_bytes or 0),
    )


def guard_own_connector(launch: Launch) -> Launch:
    """If the user's own vLLM flags set up LMCache, add the variables that prevent wrong answers."""
    if not names_lmcache(launch.command):
        return launch
    # Default to vLLM's V1 model runner. With the V2 runner, in-process LMCache reports a hit but
    # loads nothing if a prompt's length is a multiple of the chunk size. Multiprocess LMCache has
    # been tested with V2 only together with kvgate's plugin.
    environment = {RUNNER_VARIABLE: "0"} | safe_environment(launch)
    # Only multiprocess LMCache may override that default. With --kv-offloading-backend lmcache,
    # some versions of vLLM choose in-process LMCache, so that flag gets the V1 runner too.
    is_multiprocess = "lmcachempconnector" in _connector_settings(launch.command)
    if names_in_process_lmcache(launch.command) or not is_multiprocess:
        environment[RUNNER_VARIABLE] = "0"
    return replace(launch, environment=environment)


def names_lmcache(arguments: Sequence[str]) -> bool:
    """Return whether these vLLM flags set up one of LMCache's connectors."""
    return "lmcache" in _connector_settings(arguments)


def names_in_process_lmcache(arguments: Sequence[str]) -> bool:
    """Return whether these vLLM flags name LMCache's in-process connector."""
    return "lmcacheconnectorv1" in _connector_settings(arguments)


def uses_lmcache_only_as_cache(arguments: Sequence[str]) -> bool:
    """Return whether these vLLM flags set up LMCache, and not for disaggregated prefill.

    kvgate restricts a client's `kv_transfer_params` only then, since disaggregated prefill sends
    entries that kvgate does not know.
    """
    is_disaggregated = _DISAGGREGATION_WORDS.search(_connector_settings(arguments))
    return names_lmcache(arguments) and not is_disaggregated


def may_ignore_salt(arguments: Sequence[str]) -> bool:
    """Return whether these vLLM flags set up a KV connector that may ignore `cache_salt`.

    Two connectors are known to keep salts apart. vLLM's own offload includes the salt in its block
    hashes, and for LMCache the gateway repeats the salt in a tag in `kv_transfer_params`.
    """
    settings = _connector_settings(arguments)
    is_native = settings == "native" or _OFFLOAD_CONNECTORS.search(settings)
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


def choose_mode(installed: Installed, device: str, options: CacheOptions) -> Mode:
    """Return the cache mode that a typical model would get. Raise SetupError if none works."""
    return choose(installed, Needs(device == "gpu"), options).connector.mode


def _model_config(model: str, launch: Launch, *, may_download: bool) -> dict[str, Any] | None:
    """Return the model's config.json, or None if it can't be had before vLLM starts."""
    flags = vllm_flags.group(launch.command)
    if files := model_files(model, flags, launch.environment):
        return files.config or None
    if not (may_download and "/" in model):
        return None
    try:
        revision = vllm_flags.value_of(flags, "--revision")
        return hub.describe(model, launch.environment, revision).config
    except SetupError:
        return None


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


def _usable_options(options: CacheOptions, mode: Mode) -> dict[str, Any]:
    """Return the user's extra LMCache options that apply, named as `lmcache server` names them.

    Each option that does not apply is logged as a warning.
    """
    usable = {}
    for name, value in options.other.items():
        renamed = SERVER_OPTION_NAMES.get(name, name)
        if not renamed or (name == "local_cpu" and value):
            continue
        is_for_in_process = name in options.from_file and name not in SERVER_OPTION_NAMES
        if mode is Mode.NATIVE or is_for_in_process or _TAKEN_OVER.match(name.replace("-", "_")):
            log.warning(
                "LMCache's option %s does not apply to kvgate's tiers, and is ignored", name
            )
        else:
            usable[renamed] = value
    return usable


def _server_command(program: Path, installed: Installed) -> list[str]:
    if installed.python:
        return [installed.python, "-c", "from lmcache.cli.main import main; main()"]
    if found := shutil.which("lmcache", path=program.parent) or shutil.which("lmcache"):
        return [found]
    raise SetupError(
        f"There is no `lmcache` program beside {program}, nor on PATH.",
        "Install LMCache, or leave out --cache-mode.",
    )
