"""Reads a model's dimensions from its config.json, in the same way as vLLM."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from engines.errors import SetupError
from engines.models.families import with_defaults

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
    """The fields that have one form in every family of models."""

    hidden_size: _Size = 1
    num_attention_heads: _Size | list[int] = 1
    model_max_length: _Size | None = None
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None
    quantization_config: dict[str, Any] | None = None


def require_well_formed(model: str, config: Mapping[str, Any]) -> None:
    try:
        msgspec.convert(config, _CommonFields)
    except msgspec.ValidationError as error:
        hint = "Correct the file, or download it again."
        raise SetupError(f"The config.json of {model} has a wrong value: {error}.", hint) from None


def resolve_dtype(asked: str | None, config: Mapping[str, Any]) -> str | None:
    """Return the dtype that vLLM computes in, or None if it depends on a missing config."""
    if asked and asked != "auto":
        return _DTYPE_NAMES.get(asked, asked)
    stored = config.get("dtype") or config.get("torch_dtype")
    if stored in ("float16", "bfloat16"):
        return str(stored)
    return f"auto from {stored}" if config else None


def kv_heads(config: Mapping[str, Any]) -> tuple[int, int]:
    """Return the number of KV heads and the dimension of each head."""
    config = with_defaults(config)
    heads = int(config["num_attention_heads"])
    size = config.get("head_dim") or config["hidden_size"] // heads
    return int(config.get("num_key_value_heads") or heads), int(size)


def longest_context(config: Mapping[str, Any]) -> int | None:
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
