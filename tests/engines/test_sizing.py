import json
import subprocess
from pathlib import Path

import pytest

from engines import cards, hub
from engines.cards import CARDS
from engines.errors import SetupError
from engines.hub import Description
from engines.sizing import Choices, Model
from gateway import checkup
from gateway.checkup import Checkup
from gateway.cli.arguments import read_settings, split
from loadtests.routers import free_port
from tests.support.processes import BIN, SIM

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
    assert (large.best_width(CARDS["h100"], 8), large.best_width(CARDS["l40s"], 2)) == (4, None)
    assert next(large.mends(CARDS["l40s"], 2)) == "use 8 of these GPUs"
    shorter = int(next(model().mends(CARDS["a5000"], 1)).removeprefix("lower --max-model-len to "))
    assert [
        model(max_model_len=n).best_width(CARDS["a5000"], 1) for n in (shorter, shorter + 1024)
    ] == [1, None]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"sliding_window": 4096}, "a sliding window"),
        ({"mamba_d_state": 16}, "mamba_d_state"),
        ({"num_attention_heads": None}, "form that it does not know"),
    ],
)
def test_a_cache_that_cannot_be_sized_is_named(change, said):
    with pytest.raises(SetupError, match=f"OddForCausalLM, has .*{said}"):
        model(QWEN3_8B | change | {"architectures": ["OddForCausalLM"]})


def test_cards_are_named_as_slurm_and_nvml_name_them():
    assert cards.parse("gpu:RTX-5000-Ada:2") == (CARDS["rtx_5000_ada"], 2)
    assert cards._local("NVIDIA H100 80GB HBM3", 81559 << 20).gibibytes == pytest.approx(
        79.2, abs=0.1
    )
    assert cards._local("NVIDIA RTX A4000", 16 << 30).teraflops is None
    with pytest.raises(SetupError, match="one of a5000"):
        cards.parse("h100:0")


def test_plan_prints_a_line_that_serve_takes(folder):
    command = [BIN / "kvgate", "plan", folder, "--gpus", "l40s:2", "--max-model-len", "16384"]
    *table, line = subprocess.check_output(command, text=True).splitlines()
    assert any("144 KiB" in row for row in table)
    assert any("(an estimate)" in row for row in table)
    own, [passed] = split(line.split()[2:])
    assert (own["model"], own["workers"], passed.words) == ("m", "2", ["--max-model-len", "16384"])
    with pytest.raises(SetupError, match="not a folder"):
        hub.describe("./missing", {})


def failures(*words):
    found = {}
    for subject, check in Checkup(read_settings(words)).checks():
        try:
            check()
        except checkup.Doubt:
            pass
        except SetupError as error:
            assert error.mend  # noqa: PT017
            found[subject] = str(error)
    return found


def test_doctor_passes_a_sound_set_up_and_mends_each_fault(folder, redis_server, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(cards, "describe_gpu", lambda _: ("NVIDIA L40S", 46068 << 20))
    monkeypatch.setattr(checkup, "free_memory", lambda _: 44 << 30)
    with monkeypatch.context() as patch:
        patch.setattr(checkup.shutil, "which", lambda name, path=None: SIM)
        assert failures(folder, "--port", "0", "--redis-url", redis_server.url) == {}

    monkeypatch.setattr(checkup.shutil, "which", lambda name, path=None: None)
    monkeypatch.setattr(checkup, "SPARE_DISK_BYTES", 1 << 60)
    dead = f"127.0.0.1:{free_port()}"
    found = failures(
        *(folder, "--port", str(redis_server.port), "--gpu-memory-utilization", "0.4"),
        *("--redis-url", f"redis://{dead}", "--s3-url", "s3://host/bucket"),
    )
    expected = {
        "port": "--port",
        "nvcc": "CUDA_HOME",
        "KV tiers": "path-style",
        "engine for m": "--install-engine",
        "disk for m": "HF_HOME",
        "fit of m": "lower --max-model-len",
        "Redis": "redis_url",
    }
    assert {subject: expected[subject] in said for subject, said in found.items()} == dict.fromkeys(
        expected, True
    )
