"""What a model's config.json says of its shape, read as vLLM reads it."""

import math
import re
from collections.abc import Mapping
from typing import Any

_DTYPE_NAMES = {"half": "float16", "float": "float32"}
DTYPE_BYTES = {"float32": 4, "float": 4, "float16": 2, "bfloat16": 2}
_UNUSUAL = re.compile(
    r"mamba|ssm_|state_size|linear_(attn|conv|key)|hybrid|attn_layer_|layers_block_type|block_types"
    r"|attention_chunk_size|is_encoder_decoder|cross_attention_layers|num_kv_shared|multi_query"
    r"|index_topk|block_configs|attn_type_list|num_kv_heads"
)
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_SCALED_ALREADY = ("su", "longrope", "llama3")  # kinds of rope


def resolve_dtype(asked: str | None, config: Mapping[str, Any]) -> str | None:
    """The dtype that vLLM computes in, or None while that can't be known."""
    if asked and asked != "auto":
        return _DTYPE_NAMES.get(asked, asked)
    stored = config.get("dtype") or config.get("torch_dtype")
    if stored in ("float16", "bfloat16"):
        return str(stored)
    return f"auto from {stored}" if config else None


def unusual_cache(config: Mapping[str, Any]) -> str | None:
    """What keeps its cache from being one full-attention block for each layer and token."""
    if kinds := set(map(str, config.get("layer_types") or ())) - {"full_attention"}:
        return f"layers of the kind {', '.join(sorted(kinds))}"
    if "type_vocab_size" in config:
        return "an encoder's attention, which keeps none"
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    longest = config.get("max_position_embeddings") or math.inf
    if isinstance(window, int) and 0 < window < longest and not config.get("layer_types"):
        return "a sliding window"
    return next((name for name, value in config.items() if value and _UNUSUAL.match(name)), None)


def kv_heads(config: Mapping[str, Any]) -> tuple[int, int]:
    """How many there are, and the size of each."""
    heads = int(config["num_attention_heads"])
    size = config.get("head_dim") or config["hidden_size"] // heads
    return int(config.get("num_key_value_heads") or heads), int(size)


def kv_bytes_per_token(config: Mapping[str, Any], dtype: str, cache_dtype: str) -> int | None:
    """None for an architecture that can't be sized."""
    width = 1 if cache_dtype.startswith("fp8") else DTYPE_BYTES.get(dtype, 2)
    try:
        if unusual_cache(config):
            return None
        if config.get("kv_lora_rank"):
            per_layer = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        else:
            per_layer = 2 * math.prod(kv_heads(config))
        return max(0, int(config["num_hidden_layers"]) * int(per_layer) * width) or None
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None


def splits_over(config: Mapping[str, Any], gpus: int) -> bool:
    """Whether vLLM takes this tensor-parallel size. Too few KV heads are copied."""
    heads, (shared, _) = config["num_attention_heads"], kv_heads(config)
    return not heads % gpus and not (shared % gpus and gpus % shared)


def longest_context(config: Mapping[str, Any]) -> int | None:
    lengths = [value for name in _LENGTHS if isinstance(value := config.get(name), int)]
    longest = config.get("model_max_length") or min(lengths, default=None)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type")
    if not longest or kind in _SCALED_ALREADY or "gemma3" in str(config.get("model_type")):
        return longest
    if kind == "yarn":
        longest = rope.get("original_max_position_embeddings", longest)
    return int(longest * (rope.get("factor") or 1))


def embedding_parameters(config: Mapping[str, Any]) -> int:
    tables = 1 if config.get("tie_word_embeddings") else 2
    return int(tables * config.get("vocab_size", 0) * config.get("hidden_size", 0))


def layer_parameters(config: Mapping[str, Any], *, active: bool) -> int:
    """All, or those that one token uses, by the usual shape of a decoder; 0 for another shape."""
    experts = config.get("num_experts") or config.get("num_local_experts")
    experts = experts or config.get("n_routed_experts")
    try:
        if config.get("moe_intermediate_size") or experts:
            inner = config.get("moe_intermediate_size") or config["intermediate_size"]
            inner *= config["num_experts_per_tok"] if active else experts
        else:
            inner = config["intermediate_size"]
        shared, size = kv_heads(config)
        layer = 2 * (config["num_attention_heads"] + shared) * size + 3 * inner
        return int(config["num_hidden_layers"] * config["hidden_size"] * layer)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return 0
