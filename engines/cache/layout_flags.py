"""Finds the settings that change a chunk's bytes, wherever and however vLLM was given them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from engines.vllm.config_file import with_config_file
from engines.vllm.flags import Flag

# The vLLM flags that each have their own entry in a manifest, mapped to their default values.
LISTED = {
    "--kv-cache-dtype": "auto",
    "--quantization": "",
    "--tensor-parallel-size": "1",
    "--pipeline-parallel-size": "1",
    "--decode-context-parallel-size": "1",
    "--prefill-context-parallel-size": "1",
    "--attention-backend": "",
    "--hf-overrides": "",
    "--rope-scaling": "",
    "--hf-config-path": "",
    "--disable-sliding-window": "",
}
# A manifest records what these flags resolve to, such as the real dtype for `--dtype auto`. Some of
# that is known only once the engine runs.
RESOLVED_LATER = ("--dtype", "--revision", "--block-size", "--load-format")
_UNLISTED = (
    "--calculate-kv-scales",
    "--kv-cache-dtype-skip-layers",
    "--attention-config",
    "--speculative-config",
    "--quantization-config",
    "--model-impl",
    "--code-revision",
    # A draft model's layers are stored with the others.
    "--spec-method",
    "--spec-model",
    "--spec-tokens",
    # These group the layers, or shape a sliding or a recurrent layer's state.
    "--disable-hybrid-kv-cache-manager",
    "--swa-bounded-replay",
    "--kv-sharing-fast-prefill",
    "--mamba-cache-dtype",
    "--mamba-ssm-cache-dtype",
    "--mamba-block-size",
    "--mamba-cache-mode",
    "--use-replayssm",
    "--replayssm-buffer-len",
    "--prefix-match-unit",
    "--cp-kv-cache-interleave-size",
    "--dcp-kv-cache-interleave-size",
    # These change what the model computes, from the same tokens or the same image.
    "--config-format",
    "--model-class-overrides",
    "--additional-config",
    "--diffusion-config",
    "--engram-config",
    "--mm-processor-kwargs",
    "--media-io-kwargs",
    "--video-pruning-rate",
    "--video-pruning-method",
    "--lora-target-modules",
    "--default-mm-loras",
)
# For these switches, vLLM's default depends on the model or on its version.
_SWITCHED_OFF = ("--no-disable-hybrid-kv-cache-manager", "--no-swa-bounded-replay")
_SHORT = {"-ac": "--attention-config", "-sc": "--speculative-config", "-dcp": "--decode-context"}
_LORA = ("--enable-lora", "--lora-modules")


def uses_lora(flags: Sequence[Flag]) -> bool:
    return any(_full_name(flag, _LORA) for flag in with_config_file(flags))


def unlisted(flags: Sequence[Flag], model_config: Mapping[str, Any]) -> str:
    """Describe the settings that change a chunk's bytes but have no manifest entry of their own."""
    names = [*LISTED, *RESOLVED_LATER, *_UNLISTED, *_SWITCHED_OFF]
    # A LongRoPE model chooses its rotation by the length of the context.
    rope = model_config.get("rope_parameters") or model_config.get("rope_scaling")
    if re.search(r"'(longrope|su)'", str(rope)):
        names.append("--max-model-len")
    found: dict[str, str] = {}
    for flag in with_config_file(flags):
        stem, dot, member = flag.name.partition(".")
        is_listed = flag in flags and stem in (*LISTED, *RESOLVED_LATER)
        name = _full_name(flag, names)
        if name and not is_listed:
            found[name + dot + member] = " ".join(flag.values)
    return " ".join(f"{name} {value}".strip() for name, value in sorted(found.items()))


def _full_name(flag: Flag, names: Sequence[str]) -> str | None:
    """Return which of `names` a flag stands for. vLLM accepts any unambiguous beginning."""
    stem = flag.name.partition(".")[0]
    stem = _SHORT.get(stem, stem)
    if stem in names:
        return stem
    if len(stem) < len("--xx") or stem in ("--model", "--config"):
        return None
    return next((name for name in names if name.startswith(stem)), None)
