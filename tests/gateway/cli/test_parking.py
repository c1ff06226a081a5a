"""Parking, prewarming and borrowed GPUs, as an operator and a client see them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engines.process.tree import STOP_GRACE_SECONDS, is_alive
from engines.versions import GPU_SET
from loadtests.engine.cache_server import pose_as_lmcache
from tests.engines.cache.test_default_tier import cached_tokens
from tests.gateway.cli.test_on_demand import configure, states
from tests.support.cluster import chat
from tests.support.processes import LAUNCH, wait_for

ONE_GPU = {"CUDA_VISIBLE_DEVICES": "GPU-aa"}
TWO_GPUS = {"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}


def readiness(gateway):
    cards = gateway.call("/v1/models").json["data"]
    return {card["id"]: (card["state"], card["expected_wait_seconds"]) for card in cards}


@pytest.mark.unforked_sim
def test_tiers_adapters_and_stored_responses_survive_and_a_kill_leaves_no_process(kvgate):
    pose_as_lmcache(Path("site"), GPU_SET)
    Path("adapter").mkdir()
    flags = ("--engine-env", f"PYTHONPATH={Path('site').absolute()}", "--runtime-lora")
    gateway = kvgate(*LAUNCH, *flags, "--idle-park", "3600", env=ONE_GPU).ready()
    wait_for(lambda: not gateway.engines[0]["cache"]["bypassed"])
    adapter = {"lora_name": "mine", "lora_path": str(Path("adapter").absolute())}
    assert gateway.post(adapter, "/v1/load_lora_adapter").status == 200
    response_id = gateway.post({"model": "sim", "input": "hi"}, "/v1/responses").json["id"]
    assert (cached_tokens(gateway), readiness(gateway)["sim"]) == (0, ("ready", 0))

    assert gateway.command("park").stdout == "sim-0 is parked.\n"
    assert readiness(gateway) == dict.fromkeys(["sim", "mine"], ("parked", 2))
    assert gateway.call("/is_sleeping?model=sim").json == {"is_sleeping": True}
    assert "parked by an operator" in gateway.command("status").stdout
    assert gateway.call(f"/v1/responses/{response_id}").status == 200
    assert cached_tokens(gateway) == 1024
    assert gateway.post(chat(model="mine")).status == 200
    assert (gateway.engines[0]["restarts"], gateway.call("/status").json["problems"]) == (0, [])

    assert gateway.post({}, "/park?model=sim").status == 200
    descendants = gateway.descendants
    gateway.process.kill()
    wait_for(lambda: not any(map(is_alive, descendants)))


def test_an_idle_worker_is_parked_and_gets_no_grace_period_that_it_could_not_use(kvgate):
    constants = {"engines.process.tree.STOP_GRACE_SECONDS": 100 * STOP_GRACE_SECONDS}
    gateway = kvgate(*LAUNCH, "--idle-park", "0.2", env=ONE_GPU, constants=constants).ready()
    for _ in range(2):
        assert gateway.post(chat()).status == 200
        wait_for(lambda: states(gateway) == ["parked"])
    assert gateway.engines[0]["sleep"]["level"] == 2
    gateway.process.terminate()
    assert gateway.process.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        ("--idle-park 600 --workers 1", {}, "it runs on a CPU"),
        ("--idle-park 600 -tp 2", TWO_GPUS, "it spans several GPUs"),
        ("", ONE_GPU, "it has no sleep mode, which --idle-park turns on"),
        ("--idle-park 600 --sim-checkpoint old-driver", ONE_GPU, "the driver is too old"),
    ],
)
def test_what_rules_parking_out_is_named_before_it_is_tried(kvgate, flags, env, said):
    gateway = kvgate(*LAUNCH, *flags.split(), env=env).ready()
    wait_for(lambda: gateway.engines[0]["parking"] == {"possible": False, "obstacle": said})
    assert f"can't be parked, because {said}." in gateway.command("park").stderr
    assert states(gateway) == ["ready"]


@pytest.mark.parametrize("checkpoint", ["refused", "hangs", "corrupts"])
def test_a_checkpoint_that_goes_wrong_fails_no_request_and_is_not_repeated(kvgate, checkpoint):
    flags = ("--idle-park", "600", "--stall-timeout", "3", "--sim-checkpoint", checkpoint)
    gateway = kvgate(*LAUNCH, *flags, env=ONE_GPU).ready()
    expected = gateway.post(chat()).json["choices"]
    statuses = {"refused": 400, "hangs": 502, "corrupts": 200}
    assert gateway.post({}, "/park?id=sim-0").status == statuses[checkpoint]
    assert gateway.post(chat()).json["choices"] == expected
    assert gateway.engines[0]["restarts"] == (checkpoint != "refused")
    assert gateway.post({}, "/park?id=sim-0").status == 400


def test_prewarming_begins_with_the_model_that_was_used_most_in_earlier_runs(kvgate):
    models = [{"model": name} for name in "abc"]
    earlier = kvgate(*configure(models), env=ONE_GPU).ready()
    assert earlier.post(chat(model="c")).status == 200
    earlier.process.terminate()
    earlier.process.wait(30)

    gateway = kvgate(*configure(models), "--prewarm", env=ONE_GPU).ready()
    wait_for(lambda: states(gateway) == ["parked"] * 3, 60)
    assert gateway.output.index("c-0 ready") < gateway.output.index("a-0 starting")
    assert gateway.post(chat(model="b")).status == 200
    assert gateway.output.count("starting Python") == 3


def test_prewarm_without_a_model_on_demand_is_refused(kvgate):
    assert "it needs on_demand" in kvgate(*LAUNCH, "--prewarm").failure()


def test_a_busy_model_borrows_a_gpu_and_a_reload_removes_its_spare_with_it(kvgate):
    models = [{"model": "a", "engine_args": "--max-num-seqs 1"}, {"model": "b"}]
    shortage = "engines.lifecycle.shortage"
    sooner = {f"{shortage}.SHORT_AFTER_SECONDS": 0.5, f"{shortage}.ORDINARY_WAIT_SECONDS": 0}
    gateway = kvgate(*configure(models), env=TWO_GPUS, constants=sooner).ready()
    served_by, deadline = set(), time.monotonic() + 60

    def keep_busy(_):
        while len(served_by) < 2:
            assert time.monotonic() < deadline
            served_by.add(gateway.post(chat(model="a", max_tokens=40)).worker)

    with ThreadPoolExecutor(6) as clients:
        list(clients.map(keep_busy, range(6)))
    listed = {e["engine_id"]: (e["gpus"], e["spare"]) for e in gateway.engines if e["pid"]}
    assert listed == {"a-0": (["GPU-aa"], False), "a-0-spare0": (["GPU-bb"], True)}
    spare = next(e for e in gateway.engines if e["spare"])
    assert b"CUDA_VISIBLE_DEVICES=GPU-bb\0" in Path(f"/proc/{spare['pid']}/environ").read_bytes()
    assert gateway.post(chat(model="b")).status == 200
    assert gateway.command("wake").stdout == "a-0 is awake.\nb-0 is awake.\n"

    configure([{"model": "b"}, {"model": "c"}])
    assert gateway.command("reload").returncode == 0
    wait_for(lambda: [engine["engine_id"] for engine in gateway.engines] == ["b-0", "c-0"])
    assert states(gateway) == ["ready", "stopped"]


def test_a_reload_leaves_no_gpu_empty_while_two_models_share_another(kvgate):
    settings = {"on_demand": False, "idle_sleep": 600}
    gateway = kvgate(*configure([{"model": "a"}, {"model": "b"}], **settings), env=TWO_GPUS).ready()
    configure([{"model": "b"}, {"model": "c"}], **settings)
    assert gateway.command("reload").returncode == 0
    wait_for(lambda: [engine["gpus"] for engine in gateway.engines] == [["GPU-aa"], ["GPU-bb"]])


def test_a_stopped_model_shows_its_context_and_then_the_wait_that_was_measured(kvgate):
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps({"max_position_embeddings": 4096}))
    models = [{"model": "m"}, {"model": "short", "engine_args": "--max-model-len 2k"}]

    def contexts(gateway):
        return [card["max_model_len"] for card in gateway.call("/v1/models").json["data"]]

    first = kvgate(*configure(models), env=ONE_GPU).ready()
    assert (contexts(first), readiness(first)["m"]) == ([4096, 2000], ("stopped", 90))
    assert first.post(chat(model="m")).status == 200
    first.kill()
    second = kvgate(*configure(models), env=ONE_GPU).ready()
    assert (contexts(second), readiness(second)["short"]) == ([131_072, 2000], ("stopped", 90))
    assert 0 < readiness(second)["m"][1] < 60
