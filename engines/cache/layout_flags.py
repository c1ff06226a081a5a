"""Finds the vLLM flags that change the bytes of a KV chunk, on the command line or in --config."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from engines.vllm.config_file import with_config_file
from engines.vllm.flags import Flag

# The vLLM flags that a manifest (see manifest.py) records one by one, with their default values.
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
# For these flags a manifest records the outcome and not the given value, such as the real dtype for
# `--dtype auto`. The block size is known only once the engine runs.
RESOLVED_LATER = ("--dtype", "--revision", "--block-size", "--load-format")
_UNLISTED = (
    "--calculate-kv-scales",
    "--kv-cache-dtype-skip-layers",
    "--attention-config",
    "--speculative-config",
    "--quantization-config",
    "--model-impl",
    "--code-revision",
    # With speculative decoding, a chunk also holds the KV of the draft model's layers.
    "--spec-method",
    "--spec-model",
    "--spec-tokens",
    # These change how vLLM groups the layers, or what a sliding-window or recurrent layer stores.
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
# vLLM's default for these switches depends on the model or on vLLM's version, so turning one off
# can change a chunk as much as turning it on.
_SWITCHED_OFF = ("--no-disable-hybrid-kv-cache-manager", "--no-swa-bounded-replay")
_SHORT = {"-ac": "--attention-config", "-sc": "--speculative-config", "-dcp": "--decode-context"}
_LORA = ("--enable-lora", "--lora-modules")


def uses_lora(flags: Sequence[Flag]) -> bool:
    return any(_full_name(flag, _LORA) for flag in with_config_file(flags))


def unlisted(flags: Sequence[Flag], model_config: Mapping[str, Any]) -> str:
    """Return one text with the flags that change a chunk's bytes, other than those in LISTED."""
    names = [*LISTED, *RESOLVED_LATER, *_UNLISTED, *_SWITCHED_OFF]
    # A LongRoPE model chooses its rotary scaling by --max-model-len, so that flag changes its KV.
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
    """Return the full name of a flag, if it is in `names`. vLLM accepts abbreviated flags."""
    stem = flag.name.partition(".")[0]
    stem = _SHORT.get(stem, stem)
    if stem in names:
        return stem
    if len(stem) < len("--xx") or stem in ("--model", "--config"):
        return None
    return next((name for name in names if name.startswith(stem)), None)
