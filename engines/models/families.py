"""What a family of models implies beyond its config.json. A family is named by its `model_type`."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

GEMMA_4 = ("gemma4_text", "gemma4_unified_text")
SPARSE = ("deepseek_v32", "glm_moe_dsa")
# Other families, such as MiniCPM 3, have the same keys but cache whole heads.
LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "axk1", *SPARSE)
LINEAR = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
MAMBA = ("nemotron_h", "granitemoehybrid")
# Without `layer_types`, a sliding window applies to every layer of these.
ALL_SLIDING = ("mistral", "mixtral", "phi3", "starcoder2")
# In these, it applies to all but each nth layer, where n is `sliding_window_pattern`.
PATTERNED = ("gemma2", "gemma3_text", "cohere2", "gpt_oss")
# Without `num_key_value_heads`, these have one for each attention head.
MULTI_HEAD = ("llama", "gpt_neox", "opt", "phi", "phi3", "olmo", "cohere")

_HEADS_OF_128 = """
afmoe cohere2_moe cwm ernie4_5 glm glm4 hy_v3 laguna llama4_text mellum minimax_m2 ministral3
nemotron_h qwen3 qwen3_vl_text seed_oss
"""
_GEMMAS = ("gemma", "gemma2", "gemma3_text", "gemma3n_text", "vaultgemma", *GEMMA_4)
# A config.json may leave out what transformers takes by default, as Gemma 3's do.
_DEFAULTS: list[tuple[tuple[str, ...], dict[str, Any]]] = [
    (tuple(_HEADS_OF_128.split()), {"head_dim": 128}),
    ((*_GEMMAS, *LINEAR), {"head_dim": 256}),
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


def with_defaults(config: Config) -> Config:
    family = config.get("model_type")
    defaults = {
        key: value
        for families, values in _DEFAULTS
        if family in families
        for key, value in values.items()
    }
    if str(family).startswith("qwen"):
        defaults["use_sliding_window"] = False
    return {**defaults, **config}
