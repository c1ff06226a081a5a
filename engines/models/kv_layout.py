"""Works out what each layer of a model keeps for a request, and how vLLM lays that out in memory.

vLLM reports its cache's size in tokens as the number of full-length requests that fit, times that
length. So a model with sliding-window layers reports more tokens in the same memory.
"""

import math
from collections import Counter
from dataclasses import dataclass

from engines.models import hf_config
from engines.models.cache_keys import UnknownLayout, cache_dtype_of_checkpoint, require_understood
from engines.models.hf_config import (
    CONFIG_ERRORS,
    DTYPE_BYTES,
    Config,
    kv_heads,
    longest_context,
    with_defaults,
)

BLOCK_TOKENS = 16
FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, MAMBA, MLP, MOE = "linear_attention", "mamba", "mlp", "moe"
HOPPER = 9

# Other names that configs use for the kinds of layer above. Nemotron-H uses single characters.
_OTHER_NAMES = {"attention": FULL, "indexed_attention": FULL}
_OTHER_NAMES |= {"*": FULL, "M": MAMBA, "-": MLP, "E": MOE}
_CACHE_DTYPE_BYTES = {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "float16": 2, "bfloat16": 2}
_PACKED_LATENT_BYTES = 656


@dataclass(frozen=True)
class Layer:
    """Describes what one layer keeps on one GPU."""

    token_bytes: int = 0
    # The layer forgets tokens that are further back than this.
    window_tokens: int | None = None
    # A recurrent layer keeps a state of a fixed size, and nothing for each token.
    state_bytes: int = 0
    # The pages of vLLM's KV cache that a request holds in this layer, besides those for its tokens.
    fixed_pages: int = 0


class KvLayout:
    """A model's KV cache on one GPU.

    `width` is the tensor-parallel size, and `capability` is the GPU's major compute capability.
    """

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
            self._config = config = with_defaults(config)
            require_understood(config)
            if cache_dtype == "auto":
                cache_dtype = cache_dtype_of_checkpoint(config)
            if cache_dtype not in ("auto", *_CACHE_DTYPE_BYTES):
                raise UnknownLayout(f"--kv-cache-dtype {cache_dtype}")
            self._model_bytes = DTYPE_BYTES.get(dtype, 2)
            self._cache_bytes = _CACHE_DTYPE_BYTES.get(cache_dtype, self._model_bytes)
            self._layers = Counter(
                self._recurrent_layer(kind, width, state_dtype)
                if kind in (LINEAR, MAMBA)
                else self._attention_layer(kind, width, capability)
                for kind in _kinds_with_a_cache(config)
            )
        except KeyError as missing:
            raise UnknownLayout(f"the lack of {missing.args[0]}") from None
        except CONFIG_ERRORS:
            raise UnknownLayout("a config of a form that it does not know") from None
        page_bytes = max((layer.token_bytes for layer in self._layers), default=0)
        if page_bytes <= 0:
            raise UnknownLayout("the lack of a layer with attention")
        if any(page_bytes % (layer.token_bytes or 1) for layer in self._layers):
            raise UnknownLayout("layers whose sizes do not divide each other")
        # A page is one layer's memory for one block, and vLLM gives all layers the same page size.
        # So it raises the tokens per block until a recurrent layer's state fits in one page.
        state_bytes = max(layer.state_bytes for layer in self._layers)
        blocks = math.ceil(max(1, state_bytes / page_bytes) / block_tokens)
        self._page_bytes = page_bytes * block_tokens * blocks
        self.has_state = state_bytes > 0
        # vLLM's KV cache groups each have layers of one kind, and all have the same number of
        # layers. This is vLLM's rule for that number. A kind's last group is padded if it has too
        # few.
        fewest, most = min(self._layers.values()), max(self._layers.values())
        self._group_size = most if most < 1.5 * fewest else fewest

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's KV over all layers, including those that later drop it."""
        return sum(layer.token_bytes * count for layer, count in self._layers.items())

    @property
    def is_full_attention(self) -> bool:
        """Whether no layer has a sliding window, chunked attention or a recurrent state."""
        return all(layer == Layer(layer.token_bytes) for layer in self._layers)

    @property
    def block_bytes(self) -> int:
        return self._group_size * self._page_bytes

    def request_bytes(self, context_tokens: int, in_flight_tokens: int) -> int:
        """Return the most memory that one request can hold.

        A sliding-window layer holds its window and also the `in_flight_tokens` being prefilled.
        """
        blocks = 0
        for layer, count in self._layers.items():
            tokens = min(context_tokens, (layer.window_tokens or math.inf) + in_flight_tokens)
            pages = layer.fixed_pages + math.ceil(tokens * layer.token_bytes / self._page_bytes)
            blocks += pages * math.ceil(count / self._group_size)
        return blocks * self.block_bytes

    def _attention_layer(self, kind: str, width: int, capability: int) -> Layer:
        config, family = self._config, self._config.get("model_type")
        if family in hf_config.LATENT:
            # Tensor parallelism does not split an MLA cache, so each GPU has all of it.
            token_bytes = (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * self._cache_bytes
        elif "num_key_value_heads" in config or family in (None, *hf_config.MULTI_HEAD):
            # With more GPUs than KV heads, each GPU has a copy of one.
            heads, size = attention_shape(config, kind)
            token_bytes = 2 * max(1, heads // width) * size * self._cache_bytes
        else:
            # The number of KV heads can't be guessed, as transformers' default varies by model.
            raise KeyError("num_key_value_heads")
        if family in hf_config.SPARSE:
            # vLLM's sparse MLA kernels may pack a token into 656 bytes: an fp8 latent, its scales
            # and its rotary part. They never do on a B200 (capability 10), always do on the smaller
            # Blackwell cards (12), and elsewhere do if the KV cache's dtype is fp8.
            if {10: False, 12: True}.get(capability, self._cache_bytes == 1):
                token_bytes = _PACKED_LATENT_BYTES
            # Sparse attention's indexer adds an fp8 key, with a 4-byte scale for each 128 values.
            token_bytes += config["index_head_dim"] + config["index_head_dim"] // 32
        if kind == SLIDING:
            # A sliding window need not begin where a block does, and so takes one more block.
            return Layer(int(token_bytes), int(config["sliding_window"]), fixed_pages=1)
        window_tokens = int(config["attention_chunk_size"]) if kind == CHUNKED else None
        return Layer(int(token_bytes), window_tokens)

    def _recurrent_layer(self, kind: str, width: int, dtype: str) -> Layer:
        config, shape = self._config, Recurrence.of(self._config, kind)
        if dtype == "auto":
            dtype = config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype") or "auto"
        state_values = shape.heads // width * shape.head_size * shape.state_size
        state_bytes = state_values * DTYPE_BYTES.get(dtype, self._model_bytes)
        state_bytes += shape.convolved_size(width) * (shape.kernel_size - 1) * self._model_bytes
        # For its prefix cache, vLLM also keeps the state at the end of the last full block. So a
        # request holds two states, or three with Mamba.
        return Layer(state_bytes=state_bytes, fixed_pages=3 if kind == MAMBA else 2)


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
    if family in hf_config.MAMBA_FAMILIES:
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
    if family in hf_config.LINEAR_FAMILIES:
        return every(config.get("full_attention_interval", 4), LINEAR)
    if family in hf_config.MAMBA_FAMILIES:
        raise KeyError("layer_types")
    # A window matters only if it is switched on, and a request can outgrow it.
    is_off = config.get("use_sliding_window") is False and family not in hf_config.ALL_SLIDING
    window_tokens = 0 if is_off else config.get("sliding_window") or 0
    if not 0 < window_tokens < (longest_context(config) or math.inf):
        return [FULL] * count
    if family in hf_config.ALL_SLIDING:
        return [SLIDING] * count
    if family in hf_config.PATTERNED:
        return every(config["sliding_window_pattern"], SLIDING)
    raise UnknownLayout("sliding_window without layer_types")


def attention_shape(config: Config, kind: str) -> tuple[int, int]:
    """Return a layer's number of KV heads and their size, which in Gemma 4 depend on its kind."""
    if kind != FULL:
        return kv_heads(config)
    if per_layer := config.get("per_layer_config"):
        # Recent transformers saves the sizes of Gemma 4's full-attention layers as identical
        # overrides for each of them. Any other use of `per_layer_config` is not understood.
        overrides = next(iter(per_layer.values()))
        expected = {n: overrides for n, kind in enumerate(layer_kinds(config)) if kind == FULL}
        given = {int(number): values for number, values in per_layer.items()}
        if given != expected or overrides.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnknownLayout("per_layer_config")
        return kv_heads({**config, **overrides})
    heads, size = kv_heads(config)
    if config.get("attention_k_eq_v"):
        heads = config.get("num_global_key_value_heads") or heads
    return heads, config.get("global_head_dim") or size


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


def _kinds_with_a_cache(config: Config) -> list[str]:
    kinds = layer_kinds(config)
    if unknown := set(kinds) - {FULL, SLIDING, CHUNKED, LINEAR, MAMBA, MLP, MOE}:
        raise UnknownLayout(f"layers of the kind {', '.join(sorted(map(str, unknown)))}")
    if len(kinds) != config.get("num_hidden_layers", len(kinds)):
        raise UnknownLayout("a list of layers that does not have num_hidden_layers entries")
    # Gemma's last layers may read an earlier layer's cache, and have none of their own.
    kinds = kinds[: len(kinds) - (config.get("num_kv_shared_layers") or 0)]
    return [kind for kind in kinds if kind not in (MLP, MOE)]
