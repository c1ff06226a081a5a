"""Decides when a GPU worker goes without the RAM tier that it gets by default.

The user has not asked for that tier, so it must never be the reason why a model is not served.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from engines.vllm.command import Launch, has_sleep_flag

# The vLLM flags that rule the default RAM tier out, as patterns for "NAME VALUE", with the reason.
_FLAG_OBSTACLES = {
    "^--kv-(transfer-config|offloading)": "it has a KV connector of its own",
    "^--no-enable-prefix-caching": "its prefix cache is turned off",
    "^--(nnodes (?!1$)|(distributed-executor|data-parallel)-backend ray)": "it may span hosts",
}
_POOLING_FLAG = re.compile("--(runner pooling|convert (embed|classify|reward))")
_POOLING_NAME = re.compile("embed|rerank|reward", re.IGNORECASE)
# Matches the architectures that generate text and use the prefix cache. HrmText is left out,
# because it attends to its whole prompt at once, and so vLLM caches no prefix for it.
_GENERATOR = re.compile(
    r"(?!HrmText).*(ForCausalLM|ForConditionalGeneration|ChatModel|LMHeadModel)"
)
_FAULT_OF_TIER = re.compile(
    r'File ".*/(kvgate_lmcache|kv_offload|offloading)/'
    "|[Ee]rror.*(KV ?[Cc]onnector|KV transfer|long_prefill_token_threshold)"
)


def obstacle(model: str, launch: Launch, config: Mapping[str, Any]) -> str | None:
    """Return why the model's flags or config.json rule out the default RAM tier, or None."""
    flags = _written_flags(launch)
    for pattern, reason in _FLAG_OBSTACLES.items():
        if any(re.search(pattern, flag) for flag in flags):
            return reason
    allocator = launch.environment.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if "expandable_segments:True" in allocator and not has_sleep_flag(launch.command):
        return "vLLM takes no KV connector with PyTorch's expandable_segments"
    return "it may not generate text" if may_pool(model, launch, config) else None


def may_pool(model: str, launch: Launch, config: Mapping[str, Any]) -> bool:
    """Return whether this may be a pooling model, whose prefill can't be split or skipped."""
    architectures = config.get("architectures") or ()
    return bool(
        any(map(_POOLING_FLAG.match, _written_flags(launch)))
        or _POOLING_NAME.search(model.rstrip("/").rpartition("/")[2])
        or config.get("is_causal") is False
        or not all(_GENERATOR.fullmatch(str(name)) for name in architectures)
    )


def is_blamed_by(last_lines: Iterable[str]) -> bool:
    """Return whether a dead engine's last log lines show that the KV connector made it fail."""
    return any(map(_FAULT_OF_TIER.search, last_lines))


def _written_flags(launch: Launch) -> list[str]:
    return [" ".join([flag.name, *flag.values]) for flag in launch.flags]
