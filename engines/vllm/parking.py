"""Says which launched engines can be parked, and which can read their weights again."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from engines.paths import PLUGIN_FOLDER
from engines.vllm import flags as vllm_flags
from engines.vllm.flags import Flag

# kvgate's classes for --middleware and --worker-extension-cls, in engines/cache/plugin/.
MIDDLEWARE = "kvgate_sleep.Parking"
WORKER_EXTENSION = "kvgate_sleep.WeightsInRam"
ASK_DRIVER_SECONDS = 60

# With these flags, vLLM's `reload_weights` misses some weights, or has not been tested.
_NOT_RELOADED = (
    *("--enable-lora", "--speculative", "--spec-", "--quantization", "--cpu-offload", "--offload"),
    *("--load-format", "--model-loader", "--model-impl"),
)


def why_not_park(gpus: Sequence[str], *, has_sleep_mode: bool, kvcached: bool) -> str | None:
    """Say why a worker's settings rule out parking. If they don't, the driver may still refuse."""
    if not gpus:
        return "it runs on a CPU"
    if len(gpus) > 1:
        return "it spans several GPUs"
    if kvcached:
        return "kvcached shares its GPU memory with other processes"
    return None if has_sleep_mode else "it has no sleep mode, which --idle-park turns on"


def why_driver_cannot_park(environment: Mapping[str, str]) -> str | None:
    """Ask the NVIDIA driver whether it can checkpoint a process at all. This blocks."""
    command = [sys.executable, "-I", "-S", str(PLUGIN_FOLDER / "kvgate_checkpoint.py")]
    try:
        said = subprocess.check_output(command, env=environment, timeout=ASK_DRIVER_SECONDS)
    except subprocess.SubprocessError:
        return "the NVIDIA driver does not answer"
    refusal: str | None = json.loads(said).get("refused")
    return refusal


def reloads_whole(flags: Sequence[Flag], config: Mapping[str, Any]) -> bool:
    """Return whether kvgate may choose level 2 by itself, trusting vLLM to reload all weights.

    A model with an image or audio encoder is ruled out: a wake is checked with a text prompt only,
    which would not show that the encoder is broken.
    """
    has_encoder = any(
        name.startswith(("vision_", "audio_", "is_encoder_dec")) and config[name] for name in config
    )
    return not (has_encoder or any(flag.name.startswith(_NOT_RELOADED) for flag in flags))


def has_extension(command: Sequence[str]) -> bool:
    """Return whether the engine has kvgate's --worker-extension-cls. A user's own replaces it."""
    given = vllm_flags.value_of(vllm_flags.group(command), "--worker-extension-cls")
    return given == WORKER_EXTENSION
