"""Works out what each layer of a model keeps for a request, and how vLLM lays that out in memory.

vLLM reports a cache's size as the number of requests of full length that it holds, times that
length. So a model whose layers forget old tokens has a cache of more tokens in the same memory.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.models.hf_config import CONFIG_ERRORS, DTYPE_BYTES, kv_heads, unusual_keys

Config = Mapping[str, Any]

BLOCK_TOKENS = 16
FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, MAMBA, MLP = "linear_attention", "mamba", "mlp"

_OTHER_NAMES = {"attention": FULL, "*": FULL, "M": MAMBA, "-": MLP, "E": "moe"}
# In these families every nth layer attends to all tokens, also if the config does not say so.
_FULL_LAYER_INTERVALS = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "cohere2": 4}
# In these families a sliding window applies to every layer.
_ALL_SLIDING = ("mistral", "mixtral", "phi3", "starcoder2")
# With an fp8 cache, DeepSeek's sparse attention keeps its scales and rotary part beside the latent.
_SPARSE_FP8_BYTES = 656
# These keys describe layers that this module can size, each in a model that has such layers.
_SIZED_KEYS = {
    FULL: ("index_topk", "num_kv_shared"),
    CHUNKED: ("attention_chunk_size",),
    LINEAR: ("linear_conv", "linear_key", "mamba_ssm"),
    MAMBA: ("mamba", "ssm_", "hybrid_override", "layers_block_type"),
}


class UnknownLayout(Exception):
    """The message names what the model has that kvgate can't size."""


@dataclass(frozen=True)
class Layer:
    """What one layer keeps on one GPU."""

    token_bytes: int = 0
    # The layer forgets tokens that are further back than this.
    window_tokens: int | None = None
    # A recurrent layer keeps a state of a fixed size, and nothing for each token.
    state_bytes: int = 0
    # The pages that a request holds whatever its length.
    fixed_pages: int = 0


class KvLayout:
    """A model's cache on each of `width` GPUs."""

    def __init__(
        self,
        config: Config,
        dtype: str,
        cache_dtype: str,
        width: int = 1,
        block_tokens: int = BLOCK_TOKENS,
    ) -> None:
        try:
            self._layers = Counter(_layers(config, dtype, cache_dtype, width))
        except CONFIG_ERRORS:
            raise UnknownLayout("a config of a form that it does not know") from None
        page_bytes = max((layer.token_bytes for layer in self._layers), default=0)
        if page_bytes <= 0:
            raise UnknownLayout("no layer with attention")
        # All of vLLM's pages have one size, so it lengthens the blocks until a state fits in one.
        state_bytes = max(layer.state_bytes for layer in self._layers)
        self._page_bytes = page_bytes * _round_up(max(1, state_bytes / page_bytes), block_tokens)
        self.has_state = state_bytes > 0
        # vLLM puts the layers into groups of one kind and equal size, and pads the last of a kind.
        fewest, most = min(self._layers.values()), max(self._layers.values())
        self._group_size = most if most < 1.5 * fewest else fewest

    @property
    def token_bytes(self) -> int:
        """What the layers compute for each token, whether or not they keep it for long."""
        return sum(layer.token_bytes * count for layer, count in self._layers.items())

    @property
    def block_bytes(self) -> int:
        return self._group_size * self._page_bytes

    def request_bytes(self, context_tokens: int, in_flight_tokens: int) -> int:
        """Return the most that one request holds. A window also holds the batches in flight."""
        blocks = 0
        for layer, count in self._layers.items():
            tokens = min(context_tokens, (layer.window_tokens or math.inf) + in_flight_tokens)
            pages = layer.fixed_pages + math.ceil(tokens * layer.token_bytes / self._page_bytes)
            blocks += pages * math.ceil(count / self._group_size)
        return blocks * self.block_bytes


def layer_kinds(config: Config) -> list[str]:
    """Name the kind of each layer, in the words of `layer_types`."""
    for key in ("layer_types", "hybrid_override_pattern", "layers_block_type"):
        if listed := config.get(key):
            return [_OTHER_NAMES.get(kind, kind) for kind in listed]
    count, family = int(config["num_hidden_layers"]), str(config.get("model_type"))
    if not 0 < count <= 10_000:
        raise ValueError(count)

    def every(interval: int, others: str) -> list[str]:
        return [others if (number + 1) % interval else FULL for number in range(count)]

    if config.get("attention_chunk_size"):
        if has_rope := config.get("no_rope_layers"):
            return [CHUNKED if rope else FULL for rope in has_rope]
        return every(config.get("no_rope_layer_interval", 4), CHUNKED)
    if config.get("linear_key_head_dim"):
        return every(config.get("full_attention_interval", 4), LINEAR)
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        if interval := config.get("sliding_window_pattern") or _FULL_LAYER_INTERVALS.get(family):
            return every(interval, SLIDING)
        if family in _ALL_SLIDING:
            return [SLIDING] * count
    return [FULL] * count


def attention_shape(config: Config, kind: str) -> tuple[int, int]:
    """Return a layer's KV heads and their size. Gemma 4's full layers have their own."""
    heads, size = kv_heads(config)
    if kind == FULL:
        heads = config.get("num_global_key_value_heads") or heads
        size = config.get("global_head_dim") or size
    return heads, size


@dataclass(frozen=True)
class Recurrence:
    """The dimensions of a linear-attention or Mamba-2 layer."""

    heads: int
    head_size: int
    state_size: int
    groups: int
    kernel_size: int

    @classmethod
    def of(cls, config: Config, kind: str) -> "Recurrence":
        names = "mamba_n_heads mamba_d_head mamba_d_state mamba_n_groups mamba_d_conv"
        if kind == LINEAR:
            names = (
                "linear_num_value_heads linear_value_head_dim linear_key_head_dim "
                "linear_num_key_heads linear_conv_kernel_dim"
            )
        elif "mamba_num_heads" in config:
            names = "mamba_num_heads mamba_head_dim ssm_state_size n_groups conv_kernel"
        return cls(*(int(config[name]) for name in names.split()))

    def convolved_size(self, width: int = 1) -> int:
        groups = max(1, self.groups // width)
        return self.heads * self.head_size // width + 2 * groups * self.state_size


def _layers(config: Config, dtype: str, cache_dtype: str, width: int) -> list[Layer]:
    kinds = layer_kinds(config)
    if "type_vocab_size" in config:
        raise UnknownLayout("an encoder's attention, which keeps no KV cache")
    if unknown := set(kinds) - {FULL, SLIDING, CHUNKED, LINEAR, MAMBA, MLP, "moe"}:
        raise UnknownLayout(f"layers of the kind {', '.join(sorted(map(str, unknown)))}")
    sized = tuple(key for kind in kinds for key in _SIZED_KEYS.get(kind, ()))
    for key in unusual_keys(config):
        if not key.startswith(sized):
            raise UnknownLayout(key)
    # Gemma's last layers may read an earlier layer's cache, and have none of their own.
    kinds = kinds[: len(kinds) - (config.get("num_kv_shared_layers") or 0)]
    layers = []
    for kind in kinds:
        if kind in (LINEAR, MAMBA):
            layers.append(_recurrent_layer(config, kind, dtype, width))
        elif kind in (FULL, SLIDING, CHUNKED):
            layers.append(_attention_layer(config, kind, dtype, cache_dtype, width))
    return layers


def _attention_layer(config: Config, kind: str, dtype: str, cache_dtype: str, width: int) -> Layer:
    is_fp8 = cache_dtype.startswith("fp8")
    element_bytes = 1 if is_fp8 else DTYPE_BYTES.get(dtype, 2)
    if config.get("kv_lora_rank"):
        # A latent cache is never split, so each GPU has all of it.
        token_bytes = (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * element_bytes
        if config.get("index_topk"):
            # The index has one fp8 key for each token, with a 4-byte scale for each 128 values.
            index_bytes = config["index_head_dim"] + config["index_head_dim"] // 32
            token_bytes = (_SPARSE_FP8_BYTES if is_fp8 else token_bytes) + index_bytes
    else:
        # With more GPUs than KV heads, each GPU has a copy of one.
        heads, size = attention_shape(config, kind)
        token_bytes = 2 * max(1, heads // width) * size * element_bytes
    if kind == SLIDING:
        # A sliding window need not begin where a block does, and so takes one more.
        return Layer(int(token_bytes), int(config["sliding_window"]), fixed_pages=1)
    if kind == CHUNKED:
        return Layer(int(token_bytes), int(config["attention_chunk_size"]))
    return Layer(int(token_bytes))


def _recurrent_layer(config: Config, kind: str, dtype: str, width: int) -> Layer:
    shape = Recurrence.of(config, kind)
    default_dtype = "float32" if config.get("model_type") == "nemotron_h" else dtype
    state_dtype = (
        config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype") or default_dtype
    )
    state_values = shape.heads // width * shape.head_size * shape.state_size
    convolved_values = shape.convolved_size(width) * (shape.kernel_size - 1)
    state_bytes = state_values * DTYPE_BYTES.get(state_dtype, 2)
    state_bytes += convolved_values * DTYPE_BYTES.get(dtype, 2)
    # For its prefix cache vLLM keeps the state at the last block's end too, and for Mamba a third.
    return Layer(state_bytes=state_bytes, fixed_pages=3 if kind == MAMBA else 2)


def _round_up(value: float, step: int) -> int:
    return step * math.ceil(value / step)
