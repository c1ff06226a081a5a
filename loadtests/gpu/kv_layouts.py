"""Compares the KV cache sizes that `kvgate plan` works out with vLLM's, for each kind of layer.

The models are tiny, have random weights and get a cache of a set size, so this also runs on a CPU.
There, leave qwen3.5 out of --shapes, since vLLM's CPU build can't load it.
Other arguments go to `kvgate serve`.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from engines.models.kv_layout import FULL, LINEAR, SLIDING, KvLayout
from engines.vllm.metrics import EngineMetrics
from loadtests.gpu.harness import require, serving

CACHE_BYTES = 256 << 20
CONTEXT_TOKENS = 8192
BATCH_TOKENS = 2048
BLOCK_TOKENS = 128
TOLERANCE = 0.02

_COMMON = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 16384,
    "dtype": "bfloat16",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _shape(architecture: str, model_type: str, layers: int, **own: Any) -> dict[str, Any]:
    names = {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return _COMMON | names | {"num_hidden_layers": layers} | own


SHAPES = {
    "gemma3": _shape("Gemma3", "gemma3_text", 14, sliding_window=512),
    "gemma4": _shape(
        "Gemma4", "gemma4_text", 12, sliding_window=512, layer_types=([SLIDING] * 5 + [FULL]) * 2,
        num_key_value_heads=4, global_head_dim=128, num_global_key_value_heads=1,
        attention_k_eq_v=True, hidden_size_per_layer_input=0,
    ),
    "gpt-oss": _shape(
        "GptOss", "gpt_oss", 4, sliding_window=128, layer_types=[SLIDING, FULL] * 2,
        num_local_experts=4, num_experts_per_tok=2,
    ),
    "llama4": _shape(
        "Llama4", "llama4_text", 8, attention_chunk_size=2048, intermediate_size_mlp=256,
        num_local_experts=2, num_experts_per_tok=1,
    ),
    "qwen3-next": _shape(
        "Qwen3Next", "qwen3_next", 8, layer_types=([LINEAR] * 3 + [FULL]) * 2,
        linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_num_key_heads=2, linear_num_value_heads=4, mamba_ssm_dtype="float32",
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
    ),
    "qwen3.5": _shape(
        "Qwen3_5", "qwen3_5_text", 8, layer_types=([LINEAR] * 3 + [FULL]) * 2,
        linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_num_key_heads=2, linear_num_value_heads=4, mamba_ssm_dtype="float32",
    ),
    "nemotron-h": _shape(
        "NemotronH", "nemotron_h", 9, hybrid_override_pattern="M-M*M-M*M", mamba_num_heads=8,
        mamba_head_dim=64, ssm_state_size=128, n_groups=2, conv_kernel=4,
        mamba_ssm_cache_dtype="float32",
    ),
}  # fmt: skip


def planned_tokens(config: dict[str, Any]) -> int:
    layout = KvLayout(config, "bfloat16", "auto", block_tokens=BLOCK_TOKENS)
    usable_bytes = CACHE_BYTES - CACHE_BYTES % layout.block_bytes
    return int(usable_bytes / layout.request_bytes(CONTEXT_TOKENS, BATCH_TOKENS) * CONTEXT_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", default=",".join(SHAPES), help="default: %(default)s")
    args, serve = parser.parse_known_args()
    flags = f"""
        --workers 1 --load-format dummy --skip-tokenizer-init --enforce-eager --dtype bfloat16
        --no-async-scheduling --max-model-len {CONTEXT_TOKENS} --block-size {BLOCK_TOKENS}
        --max-num-batched-tokens {BATCH_TOKENS} --kv-cache-memory-bytes {CACHE_BYTES}
        --mamba-ssm-cache-dtype float32
    """.split()
    for name in args.shapes.split(","):
        config = SHAPES[name]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            with serving(folder, *flags, *serve) as gateway:
                found = EngineMetrics.parse(gateway.read("/metrics")).kv_tokens or 0
        planned = planned_tokens(config)
        claim = f"{name}: it plans {planned:,} tokens, and vLLM finds {found:,}"
        require(abs(planned - found) <= TOLERANCE * found, claim)


if __name__ == "__main__":
    main()
