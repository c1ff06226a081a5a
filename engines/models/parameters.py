"""Counts a decoder's parameters from its config, and says how they can be split over GPUs."""

from contextlib import suppress
from dataclasses import dataclass

from engines.models.cache_keys import UnknownLayout
from engines.models.hf_config import CONFIG_ERRORS, Config, kv_heads, with_defaults
from engines.models.kv_layout import (
    LINEAR,
    MAMBA,
    MLP,
    MOE,
    Recurrence,
    attention_shape,
    layer_kinds,
)


@dataclass(frozen=True)
class Parameters:
    """A model's numbers of parameters, without any vision tower, norms or biases."""

    embeddings: int = 0
    experts: int = 0
    # This many of the experts' parameters are active for one token.
    active_experts: int = 0
    others: int = 0

    @classmethod
    def of(cls, config: Config) -> "Parameters":
        """Count the parameters, or return zeros for a config that kvgate does not understand."""
        with suppress(*CONFIG_ERRORS, UnknownLayout):
            return _count(with_defaults(config))
        return cls()


@dataclass(frozen=True)
class FeedForward:
    """The sizes of a model's feed-forward blocks. A size is 0 if the model has no such block."""

    dense_size: int
    expert_size: int = 0
    shared_expert_size: int = 0
    experts: int = 0
    active_experts: int = 0

    @classmethod
    def of(cls, config: Config) -> "FeedForward":
        experts = _first(config, "num_experts", "num_local_experts", "n_routed_experts")
        if not (experts or config.get("moe_intermediate_size")):
            return cls(int(config["intermediate_size"]))
        if not experts:
            raise LookupError("experts")
        size = _first(config, "moe_intermediate_size", "intermediate_size")
        name = "shared_expert_intermediate_size"
        shared_size = _first(config, name, f"moe_{name}", "shared_intermediate_size")
        # In two families, every token also passes through a block of `intermediate_size`: Llama 4's
        # shared expert, which its config does not mention, and Gemma 4's dense block.
        if "intermediate_size_mlp" in config or config.get("enable_moe_block"):
            shared_size = int(config["intermediate_size"])
        has_dense = config.get("first_k_dense_replace") or _expert_interval(config) > 1
        return cls(
            _first(config, "intermediate_size_mlp", "intermediate_size") if has_dense else 0,
            size,
            shared_size or size * _first(config, "n_shared_experts"),
            experts,
            _first(config, "num_experts_per_tok", "top_k_experts"),
        )


def widest_activation(config: Config) -> int:
    """Return the most values that a feed-forward block computes for a token, or 0 if unknown."""
    with suppress(*CONFIG_ERRORS):
        sizes = FeedForward.of(config)
        return max(sizes.dense_size, sizes.expert_size * sizes.active_experts)
    return 0


def splits_over(config: Config, gpus: int) -> bool:
    """Return whether vLLM accepts this tensor-parallel size, with expert parallelism if need be."""
    heads = with_defaults(config)["num_attention_heads"]
    kv_head_count, _ = kv_heads(config)
    # With more GPUs than KV heads, vLLM copies each KV head to several GPUs.
    if heads % gpus or (kv_head_count % gpus and gpus % kv_head_count):
        return False
    if any(_first(config, name) % gpus for name in ("linear_num_key_heads", "mamba_num_heads")):
        return False
    with suppress(*CONFIG_ERRORS):
        sizes = FeedForward.of(config)
        if not all(_splits(config, n, gpus) for n in (sizes.dense_size, sizes.shared_expert_size)):
            return False
        return _splits(config, sizes.expert_size, gpus) or sizes.experts % gpus == 0
    return True


def needs_expert_parallelism(config: Config, gpus: int) -> bool:
    """Return whether the GPUs must get whole experts, since one expert can't be cut so finely."""
    with suppress(*CONFIG_ERRORS):
        return not _splits(config, FeedForward.of(config).expert_size, gpus)
    return False


def _splits(config: Config, size: int, gpus: int) -> bool:
    """Return whether a dimension divides among the GPUs without cutting a quantization block."""
    quantization = config.get("quantization_config") or {}
    block = (quantization.get("weight_block_size") or [quantization.get("group_size") or 1])[0]
    return gpus == 1 or size % (gpus * max(1, int(block))) == 0


def _count(config: Config) -> Parameters:
    hidden_size = int(config["hidden_size"])
    sizes, kinds = FeedForward.of(config), layer_kinds(config)
    mixers = sum(_mixer_parameters(config, kind) for kind in kinds if kind not in (MLP, MOE))
    # In Nemotron-H a feed-forward block is a layer of its own, and has no gate.
    if MLP in kinds or MOE in kinds:
        matrices, expert_layers, dense_layers = 2, kinds.count(MOE), kinds.count(MLP)
    else:
        later_layers = len(kinds) - _first(config, "first_k_dense_replace")
        expert_layers = later_layers // _expert_interval(config) if sizes.experts else 0
        matrices, dense_layers = 3, len(kinds) - expert_layers
    expert = matrices * (_first(config, "moe_latent_size") or hidden_size) * sizes.expert_size
    always_used = dense_layers * sizes.dense_size + expert_layers * sizes.shared_expert_size
    tables = 1 if config.get("tie_word_embeddings") else 2
    return Parameters(
        embeddings=tables * _first(config, "vocab_size") * hidden_size,
        experts=expert_layers * sizes.experts * expert,
        active_experts=expert_layers * sizes.active_experts * expert,
        others=mixers + matrices * hidden_size * always_used,
    )


def _mixer_parameters(config: Config, kind: str) -> int:
    """Count the parameters of one layer's attention, or of its recurrent block."""
    hidden_size, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    if kind in (LINEAR, MAMBA):
        shape = Recurrence.of(config, kind)
        return hidden_size * (shape.convolved_size() + 2 * shape.heads * shape.head_size)
    if latent_size := _first(config, "kv_lora_rank"):
        key_size, value_size = int(config["qk_nope_head_dim"]), int(config["v_head_dim"])
        queries = heads * (key_size + int(config["qk_rope_head_dim"]))
        rank = _first(config, "q_lora_rank")
        query = rank * (hidden_size + queries) if rank else hidden_size * queries
        latent = latent_size * (hidden_size + heads * (key_size + value_size))
        return query + latent + heads * value_size * hidden_size
    kv_head_count, size = attention_shape(config, kind)
    projections = 3 if config.get("attn_output_gate") else 2
    return hidden_size * size * (projections * heads + 2 * kv_head_count)


def _expert_interval(config: Config) -> int:
    return _first(config, "interleave_moe_layer_step", "decoder_sparse_step") or 1


def _first(config: Config, *names: str) -> int:
    """Return the first of these numbers that the config has, or 0."""
    return next((int(config[name]) for name in names if config.get(name)), 0)
