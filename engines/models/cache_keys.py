"""Classifies the keys of a config.json by whether they affect the size of the KV cache.

New models keep finding new ways to shrink their cache. So if a config has a key that is not listed
here, kvgate gives no estimate rather than a wrong one.
"""

import re

from engines.models import hf_config
from engines.models.hf_config import Config

MAX_NAMED_KEYS = 12

# The keys from which the KV cache is sized, for every `model_type`.
COMMON_KEYS = """
num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim layer_types
sliding_window sliding_window_pattern dtype torch_dtype quantization_config compression_config
"""
# More keys from which the KV cache is sized, but only for these values of `model_type`.
FAMILY_KEYS = {
    hf_config.LATENT: "kv_lora_rank qk_rope_head_dim",
    hf_config.SPARSE: "index_topk index_head_dim",
    ("llama4_text",): "attention_chunk_size no_rope_layers no_rope_layer_interval",
    ("gemma3n_text", *hf_config.GEMMA_4): "num_kv_shared_layers",
    hf_config.GEMMA_4: (
        "global_head_dim num_global_key_value_heads attention_k_eq_v per_layer_config"
    ),
    hf_config.LINEAR_FAMILIES: """
        full_attention_interval linear_num_key_heads linear_num_value_heads linear_key_head_dim
        linear_value_head_dim linear_conv_kernel_dim mamba_ssm_dtype
    """,
    hf_config.MAMBA_FAMILIES: """
        hybrid_override_pattern layers_block_type mamba_num_heads mamba_head_dim ssm_state_size
        n_groups conv_kernel mamba_ssm_cache_dtype mamba_n_heads mamba_d_head mamba_d_state
        mamba_n_groups mamba_d_conv
    """,
}

# Keys that are known not to affect the KV cache's size, but only for these values of `model_type`.
_HARMLESS_IN_FAMILY = {
    hf_config.LATENT: "q_lora_rank qk_head_dim qk_nope_head_dim v_head_dim",
    hf_config.SPARSE: "index_n_heads",
    hf_config.MAMBA_FAMILIES: """
        chunk_size expand mamba_chunk_size mamba_expand use_mamba_kernels attention_head_dim
        mamba_num_groups mamba_state_dim
    """,
    ("gemma2",): "sliding_window_size",
    ("cohere2",): "layer_switch order_of_interleaved_layers",
    ("minimax_m2",): "attn_type_list",
    ("cohere2_moe",): "prefix_dense_sliding_window_pattern",
    ("afmoe",): "global_attn_every_n_layers",
    ("laguna",): "num_attention_heads_per_layer gating",
    ("muse_glimmer_text",): "out_hidden_size qk_scale_factor",
    ("phi3",): "full_attn_mod",
}
# Keys that never affect the KV cache's size.
_HARMLESS = """
architectures auto_map model_type text_config use_cache cache_implementation transformers.js_config
is_llama_config for_llm_compressor unsloth_fixed pretraining_tp ep_size is_decoder is_causal
max_position_embeddings original_max_position_embeddings model_max_length n_positions max_seq_len
seq_length max_sequence_length initial_context_length position_embedding_type interpolate_factor
max_window_layers tie_word_embeddings initializer_range init_std init_method residual_in_fp32
attn_output_gate output_gate_type attn_scale attn_temperature_tuning floor_scale
query_pre_attn_scalar hidden_size_per_layer_input laurel_rank activation_sparsity_pattern
activation_function normalization_function first_k_dense_replace decoder_sparse_step n_group
topk_group topk_method scoring_func aux_loss_alpha seq_aux num_dense_layers route_scale
num_nextn_predict_layers num_logits_to_keep use_parallel_residual use_parallel_block
use_embedding_sharing word_embed_proj_dim patch_size scale_factor ignore_index
id2label label2id return_dict use_return_dict max_length temperature top_k top_p typical_p
repetition_penalty length_penalty num_beams num_beam_groups num_return_sequences do_sample
insert_layer_id
"""
# A key that matches is metadata, or a scalar such as an epsilon, which leaves the cache alone.
_HARMLESS_FORM = re.compile(
    r"_.*|layernorm_.*|time_step_.*|(.*_)?(version|token_ids?|token_index|bias|dropout|pdrop|eps"
    r"|epsilon|theta|multiplier|softcapping|act|activation|intermediate_size)"
)
# Words for the parts of a model that have no KV cache. A key that contains one is ignored, unless
# it also matches _ATTENTION_WORDS.
_OTHER_PARTS = """
mlp ffn swiglu moe expert experts router routed rope mrope rotary norm prenorm vocab logit logits
mtp altup vision image video audio mm im projector downsample merge merger spatial
"""
_ATTENTION_WORDS = re.compile(r"kv|cache|attn|attention|window|sliding|head|compress|state|conv")


class UnknownLayout(Exception):
    """kvgate can't work out the size of this model's KV cache. The message names the obstacle."""


def require_understood(config: Config) -> None:
    """Raise UnknownLayout if the config has an unknown key, which may affect the KV cache."""
    known = {*COMMON_KEYS.split(), *_HARMLESS.split()}
    for group, keys in (*FAMILY_KEYS.items(), *_HARMLESS_IN_FAMILY.items()):
        if config.get("model_type") in group:
            known.update(keys.split())
    is_bidirectional = re.search("Bidirectional|MaskedLM", str(config.get("architectures")))
    if is_bidirectional or "type_vocab_size" in config or config.get("is_causal") is False:
        raise UnknownLayout("an encoder's attention, which keeps no KV cache")
    if unknown := [key for key in config if not (key in known or _is_harmless(key, config[key]))]:
        # The keys that speak of attention are the likely causes, so they are named first.
        unknown.sort(key=lambda key: not _ATTENTION_WORDS.search(key))
        raise UnknownLayout(", ".join(unknown[:MAX_NAMED_KEYS]))


def cache_dtype_of_checkpoint(config: Config) -> str:
    """Return what vLLM takes `--kv-cache-dtype auto` to mean: "fp8", or else "auto"."""
    outer = config.get("quantization_config") or config.get("compression_config") or {}
    quantization = {**outer, **outer.get("quantization", {})}
    method = str(quantization.get("quant_method") or outer.get("producer", {}).get("name"))
    said = {key: value for key, value in quantization.items() if value and "kv" in key.split("_")}
    if not said:
        return "auto"
    match method.replace("_", "-"), said.get("kv_cache_scheme") or said.get("kv_cache_quant_algo"):
        case "compressed-tensors", {"type": "float", "num_bits": 8}:
            # vLLM ignores this KV quantization scheme in a model with latent attention (MLA).
            return "auto" if config.get("kv_lora_rank") else "fp8"
        case _, "FP8" | "fp8" | {"type": "float", "num_bits": 8, "dynamic": False}:
            if method.startswith("modelopt"):
                return "fp8"
    raise UnknownLayout(f"{', '.join(said)} in quantization_config")


def _is_harmless(key: str, value: object) -> bool:
    match key, value:
        # Gemma's image tokens attend to each other. That changes the mask, but not the KV cache.
        case "use_bidirectional_attention", "vision":
            return True
        case "indexer_types", list(kinds):
            return all(kind == "full" for kind in kinds)
    # A key that is null, false, 0 or empty switches nothing on.
    if not value or _HARMLESS_FORM.fullmatch(key):
        return True
    is_other_part = not set(key.split("_")).isdisjoint(_OTHER_PARTS.split())
    return is_other_part and not _ATTENTION_WORDS.search(key)
