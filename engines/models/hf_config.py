"""Reads a model's dimensions from its config.json, as vLLM does, and knows its family."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from engines.errors import SetupError

Config = Mapping[str, Any]

# Each of the tuples below is a family of models, given by the `model_type` in their config.json.
GEMMA_4 = ("gemma4_text", "gemma4_unified_text")
# These families add an index for sparse attention to each layer.
SPARSE = ("deepseek_v32", "glm_moe_dsa")
# These use latent attention (MLA), and cache one compressed vector for each token. MiniCPM 3 has
# the same config keys, but is left out because vLLM caches its full K and V.
LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "axk1", *SPARSE)
# In these, most layers are recurrent, and keep a state in place of a cache.
LINEAR_FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
MAMBA_FAMILIES = ("nemotron_h", "granitemoehybrid")
# Without `layer_types`, a sliding window applies to every layer of these families.
ALL_SLIDING = ("mistral", "mixtral", "phi3", "starcoder2")
# In these, every `sliding_window_pattern`-th layer has full attention, and the rest have a window.
PATTERNED = ("gemma2", "gemma3_text", "cohere2", "gpt_oss")
# Without `num_key_value_heads`, these families have one KV head for each attention head.
MULTI_HEAD = ("llama", "gpt_neox", "opt", "phi", "phi3", "olmo", "cohere")

_HEADS_OF_128 = """
afmoe cohere2_moe cwm ernie4_5 glm glm4 hy_v3 laguna llama4_text mellum minimax_m2 ministral3
nemotron_h qwen3 qwen3_vl_text seed_oss
"""
_GEMMAS = ("gemma", "gemma2", "gemma3_text", "gemma3n_text", "vaultgemma", *GEMMA_4)
# The values that transformers assumes for a family if config.json omits them, as Gemma 3's does.
_DEFAULTS: list[tuple[tuple[str, ...], dict[str, Any]]] = [
    (tuple(_HEADS_OF_128.split()), {"head_dim": 128}),
    ((*_GEMMAS, *LINEAR_FAMILIES), {"head_dim": 256}),
    (("gpt_oss",), {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2}),
    (("mistral", "gemma2", "gemma3_text", "cohere2"), {"sliding_window": 4096}),
    (("gemma2",), {"sliding_window_pattern": 2}),
    (("cohere2",), {"sliding_window_pattern": 4}),
    (("gemma3_text",), {"sliding_window_pattern": 6, "max_position_embeddings": 131_072}),
    (("gemma3_text",), {"num_attention_heads": 8, "num_key_value_heads": 4}),
    (GEMMA_4, {"global_head_dim": 512, "sliding_window": 512}),
    (("llama4_text",), {"attention_chunk_size": 8192}),
    (("nemotron_h",), {"mamba_ssm_cache_dtype": "float32"}),
]


# Reading a config of an unfamiliar form raises one of these.
CONFIG_ERRORS = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError)
_DTYPE_NAMES = {"half": "float16", "float": "float32"}
DTYPE_BYTES = {"float32": 4, "float": 4, "float16": 2, "bfloat16": 2}
_LENGTH_KEYS = """
max_position_embeddings n_positions max_seq_len seq_length max_target_positions max_sequence_length
max_seq_length seq_len
"""
# With these RoPE types, the length in the config already includes the scaling factor.
_PRESCALED_ROPE_TYPES = ("su", "longrope", "llama3", "yarn", "deepseek_yarn")
_Size = Annotated[int, msgspec.Meta(gt=0)]


class _Rope(msgspec.Struct):
    factor: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None


class _CommonFields(msgspec.Struct):
    """The config.json fields that have the same type in every model, and so can be validated."""

    hidden_size: _Size = 1
    num_attention_heads: _Size | list[int] = 1
    model_max_length: _Size | None = None
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None
    quantization_config: dict[str, Any] | None = None


def with_defaults(config: Config) -> Config:
    family = config.get("model_type")
    defaults = {"use_sliding_window": False} if str(family).startswith("qwen") else {}
    for families, values in _DEFAULTS:
        defaults |= values if family in families else {}
    return {**defaults, **config}


def require_well_formed(model: str, config: Config) -> None:
    try:
        msgspec.convert(config, _CommonFields)
    except msgspec.ValidationError as error:
        hint = "Correct the file, or download it again."
        raise SetupError(f"The config.json of {model} has a wrong value: {error}.", hint) from None


def resolve_dtype(asked: str | None, config: Config) -> str | None:
    """Return the dtype that vLLM computes in, or None if it depends on a missing config."""
    if asked and asked != "auto":
        return _DTYPE_NAMES.get(asked, asked)
    stored = config.get("dtype") or config.get("torch_dtype")
    if stored in ("float16", "bfloat16"):
        return str(stored)
    return f"auto from {stored}" if config else None


def kv_heads(config: Config) -> tuple[int, int]:
    """Return the number of KV heads and the dimension of each head."""
    config = with_defaults(config)
    heads = int(config["num_attention_heads"])
    size = config.get("head_dim") or config["hidden_size"] // heads
    return int(config.get("num_key_value_heads") or heads), int(size)


def longest_context(config: Config) -> int | None:
    """Return the longest --max-model-len that vLLM takes, or None if the config gives none."""
    config = with_defaults(config)
    given = (config.get(name) for name in _LENGTH_KEYS.split())
    lengths = [length for length in given if isinstance(length, int) and length > 0]
    longest = config.get("model_max_length") or min(lengths, default=None)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type")
    if not longest or kind in _PRESCALED_ROPE_TYPES or "gemma3" in str(config.get("model_type")):
        return longest
    return int(longest * (rope.get("factor") or 1))
