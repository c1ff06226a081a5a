"""vLLM's own config file, and data parallelism however it is spelt."""

import json
import shlex
from pathlib import Path

import pytest

from engines.errors import SetupError
from engines.vllm import flags
from gateway.cli.arguments import read_settings
from gateway.fleet.model_entry import arguments_of, demand_of
from tests.support.processes import SIM

RECIPE = """
model: org/big
served-model-name: [chat, gpt-4]
api-key: 0123
port: 9000
tensor_parallel_size: 2
max-model-len: -1
enforce-eager: true
enable-prefix-caching: false
headless: false
compilation-config: {mode: 3, pass_config: {fuse: true}, name: "3"}
lora-modules: [a=/a, {name: b, path: /b}]
revision:
"""


def read(text, line=""):
    Path("vllm.yaml").write_text(text)
    return read_settings(["--config", "vllm.yaml", *shlex.split(line)])


def test_its_settings_become_kvgates_and_the_engines_flags():
    settings = read(RECIPE)
    [entry] = settings.deployments
    assert (entry.model, entry.names, settings.port) == ("org/big", ["chat", "gpt-4"], 9000)
    assert (settings.api_key[0].get_secret_value(), demand_of(entry).gpus_per_worker) == ("0123", 2)
    given = {flag.name: flag.values for flag in flags.group(entry.engine_args)}
    compilation = json.loads(*given.pop("--compilation-config"))
    assert compilation == {"mode": 3, "pass_config": {"fuse": True}, "name": "3"}
    assert given == {
        "--max-model-len": ["-1"],
        "--enforce-eager": [],
        "--no-enable-prefix-caching": [],
        "--lora-modules": ["a=/a", '{"name": "b", "path": "/b"}'],
    }


def test_the_command_line_overrides_it_as_in_vllm():
    [entry] = read(RECIPE, "org/small -tp 4 --max-model-len 99 --no-enforce-eager").deployments
    given = flags.group(arguments_of(entry))
    assert (entry.model, demand_of(entry).gpus_per_worker) == ("org/small", 4)
    assert flags.value_of(given, "--max-model-len") == "99"
    assert flags.switch(given, "--enforce-eager") is False


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("dtype: half\nidle_sleep: 5", "mixes two kinds.*idle_sleep is kvgate's.*dtype is vLLM's"),
        ("version: 1\ndtype: half", "mixes two kinds"),
        ("dtype: half\nmax-modle-len: 5", "max-modle-len is not a.*Did you mean max-model-len"),
        ("dtype: half\ntensor-parallel: 2", "Did you mean tensor-parallel-size"),
        ("max-modle-len: 5", "Did you mean max-model-len"),
        ("dtype: half\nuds: /s", "vllm.yaml: uds can't be used"),
        ("dtype: half\nhf-overrides: &a [*a]", "over 500,000 values"),
        ("dtype: half\ndata-parallel-size: none", "data_parallel_size is not valid"),
    ],
)
def test_a_mistake_is_named(text, said):
    with pytest.raises(SetupError, match=said):
        read(f"model: m\n{text}")


def test_a_newer_vllms_flag_is_passed_on():
    assert "--warp-drive=9" in read("model: m\ndtype: half\nwarp-drive: 9").engine_args


@pytest.mark.parametrize(
    ("text", "line", "workers", "gpus_each"),
    [
        ("", "-dp 8 -ep", None, 8),
        ("", "--data_parallel_size=4 --enable_expert_parallel -tp 2", None, 8),
        ("", "--enable-expert --data-parallel-size 4 --workers 2", 2, 4),
        ("", "-dp 8 --engine-arg=--enable-expert-parallel", None, 8),
        ("data-parallel-size: 8\nenable-expert-parallel: true", "", None, 8),
        ("data-parallel-size: 8", "-ep", None, 8),
        ("enable-expert-parallel: true", "-dp 8", None, 8),
        ("data_parallel_size: 4\nengine_args: -ep", "--workers 2", 2, 4),
        ("data-parallel-size: 8\nenable-expert-parallel: true", "--disable-expert-parallel", 8, 1),
        ("", "-dp 8 -ep --no-enable-expert-parallel", 8, 1),
        ("", "-dp 3 --workers 2", 2, 1),
        ("", "--workers 2 -dp 3", 3, 1),
        ("workers: 2", "-dp 3", 3, 1),
        ("data-parallel-size: 3", "--workers 2", 2, 1),
        ("", "--engine-arg '--config engine.yaml'", None, 4),
    ],
)
def test_expert_parallelism_makes_one_engine_of_the_ranks(text, line, workers, gpus_each):
    Path("engine.yaml").write_text("tensor-parallel-size: 4")
    demand = demand_of(*read(f"model: m\n{text}", line).deployments)
    assert (demand.workers, demand.gpus_per_worker) == (workers, gpus_each)


def test_a_recipe_is_served(kvgate):
    Path("vllm.yaml").write_text(
        "model: m\nserved-model-name: r1\ndata-parallel-size: 4\nenable-expert-parallel: true\n"
        "max-num-batched-tokens: 8192\nno-enable-prefix-caching: true\nmax-model-len: 999\n"
    )
    gpus = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    gateway = kvgate("--config", "vllm.yaml", "--engine-command", SIM, env=gpus).ready()
    assert [engine["gpus"] for engine in gateway.engines] == [["0", "1", "2", "3"]]
    assert "--api-server-count 1" in shlex.join(gateway.workers[0].cmdline())
    assert gateway.call("/v1/models/r1").json["max_model_len"] == 999
