"""Finds the vLLM flags and variables under which kvgate's estimate of the KV cache is wrong."""

import re
from collections.abc import Mapping, Sequence

from engines.vllm.config_file import is_vllm_key
from engines.vllm.flags import Flag, value_of

_FOR_ANY_MODEL = re.compile(
    r"hf-(overrides|config-path)|config-format|model-(impl|class-overrides)|runner|convert"
    r"|kv-cache-(memory-bytes|dtype-skip-layers)|num-gpu-blocks-override|(cpu-)?offload-.*"
    r"|speculative-config|spec-.*|(quantization|attention|engram|diffusion)-config"
    r"|mm-encoder-only|(no-enable|disable)-chunked-prefill"
)
# These flags matter only for a model with sliding-window or Mamba layers.
_FOR_OTHER_LAYERS = re.compile(
    r"disable-(hybrid-kv-cache-manager|sliding-window)|no-async-scheduling|use-replayssm"
    r"|mamba-(block-size|cache-dtype|cache-mode)|(no-enable|disable)-prefix-caching|kv-transfer-config"
)
_SPLITS = ("pipeline", "data", "prefill-context", "decode-context")
# These short flags only choose how vLLM compiles.
_COMPILING = re.compile(r"-O.*|-cc")
_VARIABLES = {
    "VLLM_MLA_DISABLE": "0",
    "VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE": "1",
}


def unsized_flag(flags: Sequence[Flag], *, is_full_attention: bool) -> str | None:
    """Return a flag that spoils the estimate. An unknown or abbreviated one might, so it counts."""
    for name in (f"--{kind}-parallel-size" for kind in _SPLITS):
        if value_of(flags, name) not in (None, "1"):
            return name
    for flag in flags:
        written = flag.name.partition(".")[0]
        name = written.removeprefix("--")
        is_known = not name or is_vllm_key(name) or _COMPILING.fullmatch(written)
        changes_other_layers = not is_full_attention and _FOR_OTHER_LAYERS.fullmatch(name)
        if not is_known or changes_other_layers or _FOR_ANY_MODEL.fullmatch(name):
            return written
    return None


def unsized_variable(environment: Mapping[str, str]) -> str | None:
    changed = (name for name, usual in _VARIABLES.items() if environment.get(name, usual) != usual)
    return next(changed, None)
