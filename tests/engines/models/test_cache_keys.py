"""A config is sized as vLLM 0.33 sizes it, or else the key that is in the way is named."""

import json
from pathlib import Path

import pytest

from engines.host.gpu_specs import CARDS
from engines.models import hub
from engines.models.hub import Description
from engines.models.kv_layout import FULL, LINEAR, SLIDING, KvLayout
from engines.models.sizing import Choices, Model, Unsizable
from gateway.tools.plan import make_plan
from loadtests.gpu.kv_layouts import SHAPES
from tests.engines.models.test_sizing import QWEN3_8B

LLAMA = QWEN3_8B | {"model_type": "llama"}
LLAMA_BYTES = 36 * 2 * 8 * 128 * 2
LATENT = {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}
FP8 = {"num_bits": 8, "type": "float", "dynamic": False}
MODELOPT_FILE = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
}


def token_bytes(config, **choices):
    model = Model("m", Description(config, 1 << 30), Choices(**choices))
    return model.layout(CARDS["h100"], 1).token_bytes


def quantized(method, **keys):
    return {"quantization_config": {"quant_method": method, **keys}}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"compress_ratios": [4, 128] * 18}, "compress_ratios"),
        ({"a_key_of_next_year": 2}, "a_key_of_next_year"),
        ({"vision_kv_layers": 2}, "vision_kv_layers"),
        ({"cla_share_factor": 2}, "cla_share_factor"),
        ({"llm_config": LLAMA}, "llm_config"),
        ({"v_head_dim": 64}, "v_head_dim"),
        ({"mamba_d_state": 16}, "mamba_d_state"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        (LATENT | {"model_type": "minicpm3"}, "kv_lora_rank"),
        (LATENT | {"model_type": "glm_moe_dsa", "index_topk_freq": 4}, "index_topk_freq"),
        (LATENT | {"model_type": "glm_moe_dsa", "indexer_types": ["shared"]}, "indexer_types"),
        ({"sliding_window": 128}, "sliding_window without layer_types"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": [FULL, "conv"]}, "layers of the kind conv"),
        ({"layer_types": [FULL]}, "a list of layers that"),
        ({"layer_types": [LINEAR] * 36}, "the lack of linear_num_value_heads"),
        (SHAPES["gemma4"] | {"per_layer_config": {"3": {"head_dim": 8}}}, "per_layer_config"),
        ({"type_vocab_size": 2}, "an encoder's"),
        ({"is_causal": False}, "an encoder's"),
        ({"num_attention_heads": None}, "a config of a form"),
        (quantized("modelopt", kv_cache_quant_algo="NVFP4"), "kv_cache_quant_algo in quant"),
        (quantized("modelopt", kv_cache_scheme=FP8 | {"num_bits": 4}), "kv_cache_scheme in quant"),
        (quantized("novel", kv_bits=2), "kv_bits in quantization_config"),
    ],
)
def test_what_keeps_a_cache_from_being_sized_is_named_and_no_figure_is_given(change, cause):
    model = Model("m", Description(LLAMA | change, 1 << 30), Choices())
    planned = make_plan(model, CARDS["h100"], 1)
    assert f"can't size the KV cache of m, because of {cause}" in planned.notes[0]
    assert (planned.kv_bytes_per_token, planned.kv_tokens_per_worker) == (None, None)


@pytest.mark.parametrize(
    "change",
    [
        {"rms_norm_eps": 1e-6, "attention_bias": True, "attention_dropout": 0.1, "eos_token_id": 1},
        {"_name_or_path": "m", "unsloth_version": "1", "vision_config": {"depth": 2}},
        {"num_experts": 8, "norm_topk_prob": True, "mtp_num_hidden_layers": 1},
        {"compress_ratios": None, "use_cla": False},
        {"model_type": "qwen2", "sliding_window": 4096, "max_window_layers": 28},
        {"model_type": "a_family_of_next_year"},
        quantized("compressed-tensors", kv_cache_scheme=None),
    ],
)
def test_keys_that_leave_the_cache_alone_leave_the_figure_alone(change):
    layout = KvLayout(LLAMA | change, "auto", "auto")
    assert (layout.token_bytes, layout.is_full_attention) == (LLAMA_BYTES, True)


@pytest.mark.parametrize(
    "change",
    [
        quantized("modelopt", kv_cache_scheme=FP8),
        quantized("modelopt_fp4", kv_cache_quant_algo="FP8"),
        quantized("compressed-tensors", kv_cache_scheme=FP8),
        {"compression_config": {"quant_method": "compressed_tensors", "kv_cache_scheme": FP8}},
    ],
)
def test_a_checkpoints_fp8_cache_counts_unless_a_flag_overrules_it(change):
    assert token_bytes(LLAMA | change) == LLAMA_BYTES / 2
    assert token_bytes(LLAMA | change, kv_cache_dtype="bfloat16") == LLAMA_BYTES


def test_latent_attention_obeys_only_modelopts_scheme():
    methods = ("modelopt", "compressed-tensors")
    sizes = [token_bytes(LLAMA | LATENT | quantized(one, kv_cache_scheme=FP8)) for one in methods]
    assert sizes == [36 * 576, 36 * 1152]


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": LLAMA, "hf_quant_config.json": MODELOPT_FILE},
        {
            "config.json": quantized("modelopt", kv_cache_scheme=FP8)
            | {"text_config": LLAMA | {"quantization_config": None}}
        },
    ],
)
def test_a_checkpoints_quantization_is_found_where_vllm_finds_it(files):
    for name, content in files.items():
        Path(name).write_text(json.dumps(content))
    assert token_bytes(hub.describe(".", {}).config) == LLAMA_BYTES / 2


def test_a_cache_dtype_with_scales_of_its_own_is_not_taken_for_fp8():
    with pytest.raises(Unsizable, match="because of --kv-cache-dtype fp8_per_token_head"):
        token_bytes(LLAMA, kv_cache_dtype="fp8_per_token_head")


def test_a_size_that_a_config_leaves_out_is_its_familys_or_is_missed():
    bare = without(LLAMA, "head_dim", "num_key_value_heads")
    assert token_bytes(bare) == 36 * 2 * 32 * 128 * 2
    assert token_bytes(bare | {"model_type": "gemma3_text"}) == 36 * 2 * 4 * 256 * 2
    with pytest.raises(Unsizable, match="the lack of num_key_value_heads"):
        token_bytes(bare | {"model_type": "mistral"})


def test_gemma_4s_full_layers_have_their_own_sizes_in_either_spelling():
    published = SHAPES["gemma4"]
    overrides = {"head_dim": 128, "num_key_value_heads": 1}
    resaved = without(published, "global_head_dim", "num_global_key_value_heads")
    resaved["per_layer_config"] = {"05": overrides, "11": overrides}
    sliding_bytes = published["layer_types"].count(SLIDING) * 1024
    assert token_bytes(published) == token_bytes(resaved) == sliding_bytes + 2 * 512
    assert token_bytes(published | {"attention_k_eq_v": False}) == sliding_bytes + 2 * 2048
