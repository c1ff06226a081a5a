"""Turns on kvcached, which allocates KV memory only when needed, so that workers can share it."""

import logging
from dataclasses import replace

from engines.errors import SetupError
from engines.versions import release
from engines.vllm import flags as vllm_flags
from engines.vllm.command import RUNNER_VARIABLE, Launch
from engines.vllm.packages import Installed

log = logging.getLogger(__name__)

_CACHED_TOKENS = "KVCACHED_MAX_CACHED_TOKENS"
_DEFAULT_CACHED_TOKENS = 16_000
# Maps each release of kvcached to the first release of vLLM that it can't patch.
_VLLM_LIMITS: dict[tuple[int, ...], tuple[int, int]] = {(0, 1, 5): (0, 25), (0, 1, 6): (0, 31)}
# kvcached can use vLLM's V2 model runner from vLLM 0.28 on, and needs it from 0.29 on.
_V2_RUNNER_OPTIONAL = (0, 28)
_V2_RUNNER_REQUIRED = (0, 29)


def attach(model: str, launch: Launch, installed: Installed) -> Launch:
    """Return the launch with kvcached on, or raise SetupError if kvcached can't work there."""
    _refuse_misfits(model, launch, installed)
    environment = {**launch.environment, "ENABLE_KVCACHED": "true", "KVCACHED_AUTOPATCH": "1"}
    vllm = release(installed.packages.get("vllm"))
    if vllm >= _V2_RUNNER_REQUIRED:
        environment[RUNNER_VARIABLE] = "1"
    elif vllm < _V2_RUNNER_OPTIONAL:
        environment[RUNNER_VARIABLE] = "0"
    if name := environment.get("KVCACHED_IPC_NAME"):
        # kvcached counts a worker's memory in a shared-memory file, so each needs its own name.
        environment["KVCACHED_IPC_NAME"] = f"{name}_{launch.name}"
    cap = environment.get(_CACHED_TOKENS, str(_DEFAULT_CACHED_TOKENS))
    return replace(
        launch, environment=environment, cache_tokens=int(cap) if cap.isdecimal() else None
    )


def _refuse_misfits(model: str, launch: Launch, installed: Installed) -> None:
    if not launch.gpus:
        raise SetupError(f"{model} is set to use kvcached, which needs a GPU.", "Drop kvcached.")
    if any(flag.name.startswith("--kv-events-config") for flag in vllm_flags.group(launch.command)):
        raise SetupError("kvcached fails with KV events on.", "Leave out --kv-events-config.")
    if installed.lacks("kvcached"):
        raise SetupError(
            f"{model} is set to use kvcached, and {installed.python} has none.",
            "There, run `pip install kvcached --no-build-isolation`; it needs nvcc.",
        )
    kvcached, vllm = installed.packages.get("kvcached"), installed.packages.get("vllm")
    limit = _VLLM_LIMITS.get(release(kvcached))
    if not limit:
        log.warning("kvgate does not know which vLLM kvcached %s supports", kvcached or "(unknown)")
    elif release(vllm) >= limit:
        raise SetupError(
            f"kvcached {kvcached} does not support vLLM {vllm}.",
            f"Give {model} a vLLM older than {limit[0]}.{limit[1]}, with --install-engine or "
            "engine_command.",
        )
