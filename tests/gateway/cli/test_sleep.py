import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from engines.errors import SetupError
from engines.lifecycle.sleep_check import SleepCheck
from engines.vllm import kvcached
from engines.vllm.command import Launch, Recipe
from engines.vllm.packages import Installed
from tests.support.cluster import chat
from tests.support.processes import LAUNCH, SIM, wait_for

ONE_GPU = {"CUDA_VISIBLE_DEVICES": "GPU-aa"}


def states(gateway):
    return [engine["state"] for engine in gateway.engines]


def test_the_commands_and_a_failed_wake_that_keeps_its_request(kvgate):
    flags = ("--idle-sleep", "600", "--sim-no-memory-while", "crowded")
    gateway = kvgate(*LAUNCH, *flags, env=ONE_GPU).ready()
    assert "--enable-sleep-mode" in gateway.workers[0].cmdline()
    assert gateway.command("sleep").stdout == "sim-0 is asleep.\n"
    assert gateway.command("wake", "sim").stdout == "sim is awake.\n"
    assert "There is no model" in gateway.command("wake", "other").stderr
    gateway.command("sleep", "sim-0", "--level", "2")
    Path("crowded").touch()
    assert gateway.post(chat()).status == 200
    assert gateway.engines[0]["restarts"] == 1


def test_a_gpu_worker_without_the_flag_says_how_to_get_it(kvgate):
    gateway = kvgate(*LAUNCH, env=ONE_GPU).ready()
    assert "--enable-sleep-mode or --idle-sleep" in gateway.command("sleep").stderr


def test_models_that_do_not_fit_together_start_in_turn_and_swap(kvgate):
    models = [{"model": "a"}, {"model": "b", "engine_args": "--gpu-memory-utilization=0.5"}]
    config = {"engine_command": SIM, "gpu_memory_utilization": 0.6, "models": models}
    Path("kvgate.yaml").write_text(json.dumps(config | {"cache_dir": "kv"}))
    gateway = kvgate("--config", "kvgate.yaml", env=ONE_GPU).ready()
    assert states(gateway) == ["asleep", "ready"]
    assert gateway.tier_states == {"ok"}
    assert [card["id"] for card in gateway.call("/v1/models").json["data"]] == ["a", "b"]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(gateway.post, [chat(model=model) for model in "ab" * 6]))
    assert [answer.worker for answer in answers] == ["a-0", "b-0"] * 6
    wait_for(lambda: sorted(states(gateway)) == ["asleep", "ready"])


def launch(*words, gpus=("0",), **environment):
    return Launch(("vllm", *words), environment, Path("socket"), Path("m-0.log"), gpus)


def test_sleeping_weights_and_the_cache_share_the_hosts_ram():
    Path("m").mkdir()
    with Path("m/model.safetensors").open("wb") as weights:
        weights.truncate(16 << 30)
    sleep_check, recipe = (
        SleepCheck(64 << 30, cache_bytes=40 << 30),
        Recipe(Path("vllm"), "m", [], {}),
    )
    sleep_check.reserve(recipe)
    sleep_check.require_room()
    sleep_check.reserve(recipe)
    with pytest.raises(SetupError, match=r"take 32.0 GiB .* 40.0 GiB.* --sleep-level 2"):
        sleep_check.require_room()


def test_weights_that_cannot_be_read_are_left_for_vllm_to_report(monkeypatch):
    Path("m").mkdir()
    sleep_check = SleepCheck(1, cache_bytes=1)
    sleep_check.reserve(Recipe(Path("vllm"), "m", [], {}))
    monkeypatch.setattr(Path, "iterdir", listing := Mock(side_effect=PermissionError))
    sleep_check.require_room()
    listing.assert_called_once()


@pytest.mark.parametrize(("vllm", "runner"), [("0.25.1", "0"), ("0.28.0", None), ("0.30.1", "1")])
def test_kvcached_gets_its_variables_and_the_runner_that_it_can_patch(vllm, runner):
    installed = Installed("python", {"vllm": vllm, "kvcached": "0.1.6"})
    elastic = kvcached.attach("m", launch(KVCACHED_IPC_NAME="x"), installed)
    assert elastic.environment.get("VLLM_USE_V2_MODEL_RUNNER") == runner
    assert elastic.environment["ENABLE_KVCACHED"] == "true"
    assert (elastic.environment["KVCACHED_IPC_NAME"], elastic.cache_tokens) == ("x_m-0", 16_000)


@pytest.mark.parametrize(
    ("given", "packages", "said"),
    [
        (launch(), {"vllm": "0.31.0", "kvcached": "0.1.6"}, "older than 0.31"),
        (launch(), {"vllm": "0.25.1"}, "has none"),
        (launch(gpus=()), {}, "needs a GPU"),
        (launch("--kv-events-config", "{}"), {}, "KV events"),
    ],
)
def test_what_kvcached_cannot_do_is_refused(given, packages, said):
    with pytest.raises(SetupError, match=said):
        kvcached.attach("m", given, Installed("python", packages))
