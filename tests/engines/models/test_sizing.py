import json
from pathlib import Path

import pytest

from engines.errors import SetupError
from engines.host import gpu_specs
from engines.host.gpu_specs import CARDS
from engines.models import hub
from engines.models.hf_config import longest_context
from engines.models.hub import Description
from engines.models.parameters import splits_over
from engines.models.sizing import Choices, Model
from gateway.cli.arguments import split
from tests.support.forked import run_kvgate

QWEN3_8B = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 12288,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "torch_dtype": "bfloat16",
}
LLAMA_70B = QWEN3_8B | {"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64}


def model(config=QWEN3_8B, weight_bytes=16_381_470_720, **choices):
    return Model("m", Description(config, weight_bytes, False), Choices(**choices))


@pytest.fixture
def folder():
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps(QWEN3_8B))
    return "m"


@pytest.mark.parametrize("weight_bytes", [16_381_470_720, 0], ids=["known", "estimated"])
@pytest.mark.parametrize(
    ("share", "measured"), [(0.9, 396_864), (0.7, 284_832), (0.45, 140_480), (0.4, 110_000)]
)
def test_it_is_near_what_vllm_found_on_an_h100(share, measured, weight_bytes):
    tokens = model(weight_bytes=weight_bytes, share=share).kv_tokens(CARDS["h100"], 1)
    assert tokens == pytest.approx(measured, rel=0.1)


def test_a_large_model_is_split_or_told_what_to_change():
    large = model(LLAMA_70B, 141_000_000_000, max_model_len=32_768)
    assert (
        large.best_tensor_parallel_size(CARDS["h100"], 8),
        large.best_tensor_parallel_size(CARDS["l40s"], 2),
    ) == (4, None)
    assert next(large.hints(CARDS["l40s"], 2)).startswith("split it over 4 of these GPUs")
    shorter = int(next(model().hints(CARDS["a5000"], 1)).removeprefix("lower --max-model-len to "))
    assert [
        model(max_model_len=n).best_tensor_parallel_size(CARDS["a5000"], 1)
        for n in (shorter, shorter + 1024)
    ] == [1, None]


def test_cards_are_named_as_slurm_and_nvml_name_them():
    assert gpu_specs.parse("gpu:RTX-5000-Ada:2") == (CARDS["rtx_5000_ada"], 2)
    assert gpu_specs._local("NVIDIA H100 80GB HBM3", 81559 << 20).gibibytes == pytest.approx(
        79.2, abs=0.1
    )
    assert gpu_specs._local("NVIDIA RTX A4000", 16 << 30).teraflops is None
    with pytest.raises(SetupError, match="one of l4"):
        gpu_specs.parse("h100:0")


def test_plan_prints_a_line_that_serve_takes(folder):
    done = run_kvgate("plan", folder, "--gpus", "l40s:2", "--max-model-len", "16K")
    *table, line = done.stdout.splitlines()
    assert any("144 KiB" in row for row in table)
    assert any("(an estimate)" in row for row in table)
    own, [passed] = split(line.split()[2:])
    assert (own["model"], own["workers"], passed.words) == ("m", "2", ["--max-model-len", "16384"])
    with pytest.raises(SetupError, match="not a folder"):
        hub.describe("./missing", {})


def test_kv_heads_must_split_evenly_too():
    phi4 = model(QWEN3_8B | {"num_attention_heads": 40, "num_key_value_heads": 10}, 29 << 30)
    assert phi4.best_tensor_parallel_size(gpu_specs.parse("16g")[0], 8) is None
    assert [w for w in (1, 2, 4, 8) if splits_over(QWEN3_8B | {"num_key_value_heads": 2}, w)] == [
        1,
        2,
        4,
        8,
    ]


@pytest.mark.parametrize(
    ("change", "longest"),
    [
        ({}, 40_960),
        ({"model_max_length": 131_072}, 131_072),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 40_960),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, 40_960),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, 81_920),
    ],
)
def test_the_longest_context_is_the_one_that_vllm_derives(change, longest):
    assert longest_context(QWEN3_8B | change) == longest


def test_a_config_with_a_list_for_a_size_gets_no_estimate():
    odd = model(QWEN3_8B | {"moe_intermediate_size": [1, 2], "intermediate_size": [1, 2]})
    assert (odd.best_tensor_parallel_size(CARDS["h100"], 1), odd.break_even(CARDS["h100"], 1)) == (
        1,
        None,
    )
    uncounted = model(QWEN3_8B | {"moe_intermediate_size": 768, "moe_num_experts": 64}, 0)
    with pytest.raises(SetupError, match="weights is unknown"):
        uncounted.kv_tokens(CARDS["h100"], 1)


@pytest.mark.parametrize(
    ("files", "size"),
    [
        ({"m-00001-of-00002.safetensors": 5000, "m-00002-of-00002.safetensors": 3000}, 8000),
        ({"m-00001-of-00002.safetensors": 5000}, 0),
        ({"model.safetensors": 135}, 0),
        ({"training_args.bin": 5000}, 0),
        ({"model.safetensors": None, "pytorch_model.bin": 5000, "optimizer.bin": 9000}, 5000),
    ],
    ids=["whole", "a shard short", "LFS pointer", "no weights", "broken link"],
)
def test_weights_count_only_when_they_are_all_here(folder, files, size):
    for name, length in files.items():
        path = Path(folder, name)
        path.write_bytes(bytes(length)) if length else path.symlink_to("gone")
    found = hub.describe(folder, {})
    assert (found.weight_bytes, found.is_downloaded) == (size, bool(size))
