import shlex
from contextlib import suppress

import pytest

from engines.errors import SetupError
from engines.host import gpu_specs
from engines.models.hf_config import require_well_formed
from engines.models.hub import Description
from engines.models.parsers import parser_flags
from engines.models.sizing import Choices, Model
from engines.vllm.diagnosis import diagnose
from gateway.tools.plan import make_plan
from loadtests.gpu.kv_layouts import SHAPES, planned_tokens
from tests.engines.models.test_sizing import QWEN3_8B

BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
QWEN3_235B = QWEN3_8B | BLOCK_FP8 | {"num_hidden_layers": 94, "num_attention_heads": 64}
QWEN3_235B |= {"num_key_value_heads": 4, "moe_intermediate_size": 1536}
QWEN3_235B |= {"num_experts": 128, "num_experts_per_tok": 8}
LATENT = QWEN3_8B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 1}
LATENT |= {"model_type": "deepseek_v3"}


def plan(config, weights, gpus, **choices):
    model = Model("m", Description(config, weights), Choices(**choices))
    return make_plan(model, *gpu_specs.parse(gpus))


def test_each_kind_of_layer_is_sized_as_vllm_reports_it():
    assert {name: planned_tokens(config) for name, config in SHAPES.items()} == {
        "gemma3": 88_301,
        "gemma4": 61_230,
        "gpt-oss": 204_600,
        "llama4": 104_857,
        "qwen3-next": 176_343,
        "qwen3.5": 176_343,
        "nemotron-h": 152_296,
    }


@pytest.mark.parametrize(
    ("gpu", "cache_dtype", "latent_bytes"),
    [
        ("h200", "auto", 1152),
        ("h200", "fp8", 656),
        ("b200", "auto", 1152),
        ("b200", "fp8", 576),
        ("rtx_pro_6000_blackwell", "auto", 656),
    ],
)
def test_sparse_attention_adds_its_index_and_is_not_split(gpu, cache_dtype, latent_bytes):
    config = LATENT | {"model_type": "deepseek_v32", "index_topk": 2048, "index_head_dim": 128}
    model = Model("m", Description(config, 1 << 30), Choices(kv_cache_dtype=cache_dtype))
    assert model.layout(gpu_specs.CARDS[gpu], width=8).token_bytes == latent_bytes + 132


def test_experts_that_cannot_be_cut_eight_ways_get_expert_parallelism():
    counted = Model("m", Description(QWEN3_235B, 0), Choices())
    assert counted.weight_bytes == pytest.approx(236e9, rel=0.01)
    eight, four = (plan(QWEN3_235B, 239 * 10**9, gpus) for gpus in ("h100:8", "h200:4"))
    assert (eight.tensor_parallel_size, "--enable-expert-parallel" in eight.command) == (8, True)
    assert (four.tensor_parallel_size, "--enable-expert-parallel" in four.command) == (4, False)
    said = (
        "ValueError: The output_size of gate's and up's weight = 192 is not divisible by weight "
        "quantization block_n = 128."
    )
    assert "--enable-expert-parallel" in diagnose([said], 1).hint


@pytest.mark.parametrize("config", [QWEN3_235B, LATENT, SHAPES["gemma4"], SHAPES["nemotron-h"]])
@pytest.mark.parametrize("value", [None, "x", [1, 2], {"factor": "x"}, 0, -1, 1.5])
def test_any_wrong_value_in_a_config_gives_a_plan_or_a_clear_error(config, value):
    planned = 0
    for key in [*config, "rope_scaling", "model_max_length", "quantization_config"]:
        with suppress(SetupError):
            require_well_formed("m", config | {key: value})
            planned += plan(config | {key: value}, 16 << 30, "h100:2").workers > 0
    assert planned


def test_vllm_chooses_a_context_that_only_just_fits_unless_one_was_given():
    weights = 14 << 30
    roomy, narrow = (plan(QWEN3_8B, weights, gpus) for gpus in ("h100", "rtx4090"))
    assert f"--max-model-len {roomy.max_model_len}" in roomy.command
    assert roomy.notes == []
    assert "--max-model-len auto" in narrow.command
    given = plan(QWEN3_8B, weights, "rtx4090", max_model_len=narrow.max_model_len)
    assert f"--max-model-len {narrow.max_model_len}" in given.command
    assert "only just fits" in given.notes[0]


def test_the_error_names_the_wrong_value():
    with pytest.raises(SetupError, match=r"got `str` - at `\$.hidden_size`"):
        require_well_formed("m", QWEN3_8B | {"hidden_size": "4096"})


def test_a_quantized_checkpoint_is_not_quantized_again():
    planned = plan(QWEN3_8B | BLOCK_FP8, 9 << 30, "h100", quantization="fp8")
    assert "--quantization" not in planned.command
    assert "already quantized" in planned.notes[-1]


def test_a_dense_layer_that_cannot_be_cut_limits_the_split():
    with pytest.raises(SetupError, match="does not fit"):
        plan(QWEN3_235B | {"shared_expert_intermediate_size": 512}, 400 * 10**9, "h100:8")


@pytest.mark.parametrize("unsized", [None, "some flag"])
@pytest.mark.parametrize(("gpus", "nodes", "width"), [("h100:4", 2, 8), ("l40s:2", 8, 16)])
def test_a_model_that_is_too_large_for_one_host_gets_a_line_for_several(
    gpus, nodes, width, unsized
):
    with pytest.raises(SetupError, match="does not fit") as raised:
        plan(QWEN3_235B, 400 * 10**9, gpus, unsized=unsized)
    line = f"kvgate serve m --nnodes {nodes} --host 0.0.0.0 --tensor-parallel-size {width} "
    assert raised.value.hint.splitlines()[-1].startswith(line)


def test_a_recurrent_model_gets_no_more_requests_than_its_cache_has_states():
    config = SHAPES["qwen3-next"] | {"linear_num_value_heads": 512}
    tight, roomy = (plan(config, 60 << 30, gpus, max_model_len=4096) for gpus in ("h100", "b200"))
    assert ("--max-num-seqs" in tight.command, "--max-num-seqs" in roomy.command) == (True, False)


def test_a_context_that_does_not_fit_is_shortened_unless_it_was_asked_for():
    shortened = plan(QWEN3_8B, 16_381_470_720, "rtx4090")
    assert shortened.max_model_len == 32_768
    assert "40,960 tokens does not fit" in shortened.notes[0]
    with pytest.raises(SetupError, match="lower --max-model-len"):
        plan(QWEN3_8B, 16_381_470_720, "rtx4090", max_model_len=40_960)


def test_a_model_that_cannot_be_sized_gets_a_line_by_its_weights():
    odd = QWEN3_8B | {"layer_types": ["conv", "full_attention"]}
    planned = plan(odd, 100 << 30, "h100:4")
    assert (planned.tensor_parallel_size, planned.workers, planned.concurrency) == (2, 2, None)
    assert "--max-model-len auto" in planned.command
    assert "layers of the kind conv" in planned.notes[0]
    with pytest.raises(SetupError, match="Use h100:2"):
        plan(odd, 100 << 30, "h100:1")


def test_a_cache_that_cannot_be_sized_only_once_it_is_split_gets_a_line_by_its_weights():
    config = SHAPES["gemma4"] | {"num_key_value_heads": 4, "head_dim": 96, "global_head_dim": 128}
    config |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    assert plan(config, 1 << 30, "h100").kv_tokens_per_worker
    assert "sizes do not divide each other" in plan(config, 100 << 30, "h100:2").notes[0]


@pytest.mark.parametrize(
    ("name", "family", "tools", "reasoning"),
    [
        ("Qwen/Qwen3-8B", "qwen3", "hermes", "qwen3"),
        ("Qwen/Qwen3-4B-Instruct-2507", "qwen3", "hermes", None),
        ("Qwen/Qwen3.5-27B", "qwen3_5_text", "qwen3_coder", "qwen3"),
        ("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", "llama", None, "deepseek_r1"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", None, None),
    ],
)
def test_parsers_are_suggested_by_family_and_variant(name, family, tools, reasoning):
    expected = f"--enable-auto-tool-choice --tool-call-parser {tools} " if tools else ""
    expected += f"--reasoning-parser {reasoning}" if reasoning else ""
    assert parser_flags(name, {"model_type": family}) == shlex.split(expected)


@pytest.mark.parametrize(
    ("written", "name"),
    [("L4", "l4"), ("a100_40gb:2", "a100-40g"), ("RTX-4090", "rtx4090"), ("rtx5090", "rtx5090")],
)
def test_common_cards_are_known(written, name):
    assert gpu_specs.parse(written)[0].name == name
    assert gpu_specs._local("NVIDIA GeForce RTX 4090", 24 << 30).name == "rtx4090"
