"""Works out what each layer of a model keeps for a request, and how vLLM lays that out in memory.

vLLM reports a cache's size as the number of requests of full length that it holds, times that
length. So a model whose layers forget old tokens has a cache of more tokens in the same memory.
"""

import math
from collections import Counter
from dataclasses import dataclass

from engines.models import families
from engines.models.cache_keys import UnknownLayout, cache_dtype_of_checkpoint, require_understood
from engines.models.families import Config, with_defaults
from engines.models.hf_config import CONFIG_ERRORS, DTYPE_BYTES, kv_heads, longest_context

BLOCK_TOKENS = 16
FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, MAMBA, MLP = "linear_attention", "mamba", "mlp"

HOPPER = 9

_OTHER_NAMES = {
    "attention": FULL,
    "indexed_attention": FULL,
    "*": FULL,
    "M": MAMBA,
    "-": MLP,
    "E": "moe",
}
_CACHE_DTYPE_BYTES = {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "float16": 2, "bfloat16": 2}
# Some kernels for DeepSeek's sparse attention pack an fp8 latent with its scales and rotary part.
_PACKED_LATENT_BYTES = 656


@dataclass(frozen=True)
class _Format:
    """How the cache's numbers are stored."""

    model_bytes: int
    cache_bytes: int
    # The dtype of a recurrent layer's state, or "auto".
    state_dtype: str
    packs_sparse_latent: bool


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
    """A model's cache on each of `width` GPUs, whose major compute capability is `capability`."""

    def __init__(
        self,
        config: Config,
        dtype: str,
        cache_dtype: str,
        width: int = 1,
        block_tokens: int = BLOCK_TOKENS,
        *,
        state_dtype: str = "auto",
        capability: int = HOPPER,
    ) -> None:
        try:
            config = with_defaults(config)
            require_understood(config)
            stored = _format(config, dtype, cache_dtype, state_dtype, capability)
            self._layers = Counter(_layers(config, stored, width))
        except KeyError as missing:
            raise UnknownLayout(f"the lack of {missing.args[0]}") from None
        except CONFIG_ERRORS:
            raise UnknownLayout("a config of a form that it does not know") from None
        page_bytes = max((layer.token_bytes for layer in self._layers), default=0)
        if page_bytes <= 0:
            raise UnknownLayout("the lack of a layer with attention")
        if any(page_bytes % (layer.token_bytes or 1) for layer in self._layers):
            raise UnknownLayout("layers whose sizes do not divide each other")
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
    def is_full_attention(self) -> bool:
        """Return whether every layer keeps something of every token, and nothing else."""
        return all(layer == Layer(layer.token_bytes) for layer in self._layers)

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


def kv_bytes_per_token(config: Config, dtype: str, cache_dtype: str) -> int | None:
    """Return what a KV tier stores for one token, or None unless all layers are full attention."""
    try:
        layout = KvLayout(config, dtype, cache_dtype)
    except UnknownLayout:
        return None
    return layout.token_bytes if layout.is_full_attention and not config.get("index_topk") else None


def layer_kinds(config: Config) -> list[str]:
    """Name the kind of each layer, in the words of `layer_types`."""
    family, names = config.get("model_type"), _OTHER_NAMES
    if family in families.MAMBA:
        # Recent transformers calls Mamba layers linear attention too.
        names = names | {LINEAR: MAMBA}
    for key in ("layer_types", "hybrid_override_pattern", "layers_block_type"):
        if listed := config.get(key):
            return [names.get(kind, kind) for kind in listed]
    count = int(config["num_hidden_layers"])
    if not 0 < count <= 10_000:
        raise ValueError(count)

    def every(interval: int, others: str) -> list[str]:
        return [others if (number + 1) % interval else FULL for number in range(count)]

    if config.get("attention_chunk_size"):
        if has_rope := config.get("no_rope_layers"):
            return [CHUNKED if rope else FULL for rope in has_rope]
        return every(config.get("no_rope_layer_interval", 4), CHUNKED)
    if family in families.LINEAR:
        return every(config.get("full_attention_interval", 4), LINEAR)
    if family in families.MAMBA:
        raise KeyError("layer_types")
    if _has_window(config):
        if family in families.ALL_SLIDING:
            return [SLIDING] * count
        if family in families.PATTERNED:
            return every(config["sliding_window_pattern"], SLIDING)
        raise UnknownLayout("sliding_window without layer_types")
    return [FULL] * count


def _has_window(config: Config) -> bool:
    """Return whether the config has a sliding window that a request can outgrow."""
    family = config.get("model_type")
    if config.get("use_sliding_window") is False and family not in families.ALL_SLIDING:
        return False
    return bool(0 < (config.get("sliding_window") or 0) < (longest_context(config) or math.inf))


def attention_shape(config: Config, kind: str) -> tuple[int, int]:
    """Return a layer's KV heads and their size. Gemma 4's full layers have their own."""
    if kind != FULL:
        return kv_heads(config)
    if config.get("per_layer_config"):
        return kv_heads({**config, **_overrides_of_full_layers(config)})
    heads, size = kv_heads(config)
    if config.get("attention_k_eq_v"):
        heads = config.get("num_global_key_value_heads") or heads
    return heads, config.get("global_head_dim") or size


def _overrides_of_full_layers(config: Config) -> Config:
    """Recent transformers saves Gemma 4's global sizes as overrides of each full layer."""
    given = {int(number): values for number, values in config["per_layer_config"].items()}
    overrides: Config = next(iter(given.values()))
    expected = {n: overrides for n, kind in enumerate(layer_kinds(config)) if kind == FULL}
    if given != expected or overrides.keys() - {"head_dim", "num_key_value_heads"}:
        raise UnknownLayout("per_layer_config")
    return overrides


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


def _format(
    config: Config, dtype: str, cache_dtype: str, state_dtype: str, capability: int
) -> _Format:
    if cache_dtype == "auto":
        cache_dtype = cache_dtype_of_checkpoint(config)
    if cache_dtype not in ("auto", *_CACHE_DTYPE_BYTES):
        raise UnknownLayout(f"--kv-cache-dtype {cache_dtype}")
    model_bytes = DTYPE_BYTES.get(dtype, 2)
    cache_bytes = _CACHE_DTYPE_BYTES.get(cache_dtype, model_bytes)
    if state_dtype == "auto":
        state_dtype = config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype") or "auto"
    # vLLM's kernel for a B200 never packs, and that for the smaller Blackwell cards always does.
    packs = {10: False, 12: True}.get(capability, cache_bytes == 1)
    return _Format(model_bytes, cache_bytes, state_dtype, packs)


def _layers(config: Config, stored: _Format, width: int) -> list[Layer]:
    kinds = layer_kinds(config)
    if unknown := set(kinds) - {FULL, SLIDING, CHUNKED, LINEAR, MAMBA, MLP, "moe"}:
        raise UnknownLayout(f"layers of the kind {', '.join(sorted(map(str, unknown)))}")
    if len(kinds) != config.get("num_hidden_layers", len(kinds)):
        raise UnknownLayout("a list of layers that does not have num_hidden_layers entries")
    # Gemma's last layers may read an earlier layer's cache, and have none of their own.
    kinds = kinds[: len(kinds) - (config.get("num_kv_shared_layers") or 0)]
    layers = []
    for kind in kinds:
        if kind in (LINEAR, MAMBA):
            layers.append(_recurrent_layer(config, kind, stored, width))
        elif kind in (FULL, SLIDING, CHUNKED):
            layers.append(_attention_layer(config, kind, stored, width))
    return layers


def _attention_layer(config: Config, kind: str, stored: _Format, width: int) -> Layer:
    family = config.get("model_type")
    if family in families.LATENT:
        # A latent cache is never split, so each GPU has all of it.
        token_bytes = (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * stored.cache_bytes
        if family in families.SPARSE:
            if stored.packs_sparse_latent:
                token_bytes = _PACKED_LATENT_BYTES
            # The index has one fp8 key for each token, with a 4-byte scale for each 128 values.
            token_bytes += config["index_head_dim"] + config["index_head_dim"] // 32
    else:
        # A family may have a default of its own, such as Mistral's 8.
        if "num_key_value_heads" not in config and family not in (None, *families.MULTI_HEAD):
            raise KeyError("num_key_value_heads")
        # With more GPUs than KV heads, each GPU has a copy of one.
        heads, size = attention_shape(config, kind)
        token_bytes = 2 * max(1, heads // width) * size * stored.cache_bytes
    if kind == SLIDING:
        # A sliding window need not begin where a block does, and so takes one more.
        return Layer(int(token_bytes), int(config["sliding_window"]), fixed_pages=1)
    if kind == CHUNKED:
        return Layer(int(token_bytes), int(config["attention_chunk_size"]))
    return Layer(int(token_bytes))


def _recurrent_layer(config: Config, kind: str, stored: _Format, width: int) -> Layer:
    shape = Recurrence.of(config, kind)
    state_values = shape.heads // width * shape.head_size * shape.state_size
    convolved_values = shape.convolved_size(width) * (shape.kernel_size - 1)
    state_bytes = state_values * DTYPE_BYTES.get(stored.state_dtype, stored.model_bytes)
    state_bytes += convolved_values * stored.model_bytes
    # For its prefix cache vLLM keeps the state at the last block's end too, and for Mamba a third.
    return Layer(state_bytes=state_bytes, fixed_pages=3 if kind == MAMBA else 2)


def _round_up(value: float, step: int) -> int:
    return step * math.ceil(value / step)
