"""The tiers as a user meets them, with simulated engines and a folder."""

import json
import math
import os
import signal
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from engines.cache.verify import PromptCheck, Verifier
from engines.vllm.client import EngineFault
from engines.vllm.logprobs import TOLERANCE, deviation
from engines.vllm.metrics import EngineMetrics
from loadtests.engine.cache_server import pose_as_lmcache
from tests.support.cluster import chat, text
from tests.support.processes import LAUNCH, wait_for

# The simulator has no weights to read, so only --cache-force lets a later start use its chunks.
DISK = (*LAUNCH, "--cache-dir", "kv", "--cache-force")
ONE_WORKER = (*DISK, "--workers", "1", "--no-cache-verify")


def chunks():
    return {path: path.read_bytes() for path in Path("kv").glob("*/*/0-*.data")}


def test_small_shifts_pass_and_other_tokens_do_not():
    warm = {f"t{rank}": -1 - rank / 4 for rank in range(20)}
    assert deviation(warm, {token: p - 0.1 for token, p in warm.items()}) == pytest.approx(0.1)
    assert deviation(warm, {f"x{token}": p for token, p in warm.items()}) > TOLERANCE
    assert deviation(warm, {}) > TOLERANCE


@pytest.mark.parametrize("garbage", [math.nan, -math.inf, None])
def test_a_logprob_that_is_no_number_never_passes(garbage):
    sound, broken = {"a": -1, "b": -2}, {"a": -1, "b": garbage}
    for pair in ((sound, broken), (broken, sound), (broken, broken)):
        assert TOLERANCE < deviation(*pair) < math.inf


async def test_a_load_that_makes_vllm_compute_nan_is_a_wrong_answer():
    with pytest.raises(ValueError, match="Out of range") as error:
        json.dumps(math.nan, allow_nan=False)
    client = AsyncMock()
    client.call.return_value = 400, json.dumps({"error": {"message": str(error.value)}}).encode()
    client.stats.return_value = EngineMetrics()
    worker = Mock(client=client, ranks=1, stats=EngineMetrics())
    verifier, sound = Verifier([worker], None, "m"), Mock(logprobs={"a": -1})
    assert (await verifier._read("external", worker, [1] * 256, sound, sound)).wrong
    # A NaN from a plain prefill is no fault of the tier.
    with pytest.raises(EngineFault, match="400"):
        await verifier._ask(worker, [1] * 256)


@pytest.mark.parametrize(("storing_seconds", "is_hit"), [(0, True), (3, True), (60, False)])
async def test_ram_that_stores_late_is_checked_again(storing_seconds, is_hit):
    async def through_ram(length, wait):
        hit = wait >= storing_seconds
        return PromptCheck("ram", length, length * hit, hit, 0, 1, 1, 1)

    worker = Mock(models={"m": {}}, stats=EngineMetrics())
    tier = Mock(shared=None, stores=AsyncMock(), identity=Mock(chunk_tokens=256))
    verifier = Verifier([worker], tier, "m")
    verifier._fresh, verifier._ask, verifier._through_ram = AsyncMock(), AsyncMock(), through_ram
    assert [check.hit for check in (await verifier.run(256, ram=True)).checks] == [is_hit]


@pytest.mark.parametrize("workers", ["1", "2"])
def test_verify_passes_a_folder_and_leaves_no_chunk(kvgate, workers):
    gateway = kvgate(*DISK, "--workers", workers, "--no-cache-verify").ready()
    good = gateway.command("cache", "verify")
    assert good.returncode == 0
    assert "512 from disk" in good.stdout
    assert "recomputing here" in good.stdout
    assert not chunks()


def test_damaged_chunks_are_replaced_and_clear_removes_them(kvgate):
    def ask(gateway):
        answer = gateway.post(chat(text(1, 2200)))
        assert answer.json["choices"][0]["message"]["content"] == "tok tok "
        return answer.cached_tokens

    first = kvgate(*ONE_WORKER).ready()
    ask(first)
    sound = wait_for(lambda: len(found := chunks()) == 2 and found)
    first.kill()
    for path, content in sound.items():
        path.write_bytes(bytes(16) + content[16:])
    second = kvgate(*ONE_WORKER).ready()
    assert ask(second) == 0
    wait_for(lambda: chunks() == sound)
    wait_for(lambda: "2 damaged chunks" in second.command("cache", "report").stdout)
    assert "from disk" in second.command("cache", "clear").stdout
    assert not chunks()
    wait_for(lambda: second.tier_states == {"ok"})
    assert second.call("/cache/report").json[0]["tiers"]["ram"]["used_bytes"] == 0


def test_weights_that_change_under_a_running_gateway_get_none_of_the_old_kv(kvgate):
    pose_as_lmcache(Path("site"))
    Path("m").mkdir()
    Path("m/config.json").write_text("{}")
    Path("m/model.safetensors").write_bytes(bytes(4 << 20))
    flags = "m", *ONE_WORKER[1:], "--cache-ram", "1", "--sim-speed", "0.3"
    gateway = kvgate(*flags, "--engine-env", f"PYTHONPATH={Path('site').absolute()}").ready()
    body = {"prompt": text(1, 2200), "max_tokens": 1}

    def cached_after_restart():
        restarts = gateway.engines[0]["restarts"]
        os.kill(gateway.engines[0]["pid"], signal.SIGKILL)
        wait_for(lambda: gateway.engines[0]["restarts"] > restarts)
        wait_for(lambda: gateway.engines[0]["state"] == "ready")
        wait_for(lambda: gateway.tier_states == {"ok"})
        return gateway.post(body, "/v1/completions").cached_tokens

    wait_for(lambda: gateway.tier_states == {"ok"})
    assert gateway.post(body, "/v1/completions").cached_tokens == 0
    wait_for(lambda: len(chunks()) == 2)
    assert cached_after_restart() == 512
    with Path("m/model.safetensors").open("r+b") as weights:
        os.pwrite(weights.fileno(), b"merged", 100_000)
    assert cached_after_restart() == 0
    wait_for(lambda: len(chunks()) == 4)


def test_a_check_leaves_the_gpus_cache_alone(kvgate):
    gateway = kvgate(*DISK, "--workers", "1", "--no-cache-verify").ready()
    body = chat(text(1, 2800))
    _, on_gpu = (gateway.post(body).cached_tokens for _ in range(2))
    assert gateway.command("cache", "verify").returncode == 0
    assert gateway.post(body).cached_tokens == on_gpu > 512


@pytest.mark.parametrize("tier", [("--cache-dir", "kv"), ("--cache-ram", "0.5")])
def test_a_wrong_answer_stops_the_start(kvgate, tier):
    assert "can't be trusted" in kvgate(*LAUNCH, *tier, "--sim-wrong-restores").failure()


def test_a_folder_outlives_the_gateway_and_keeps_dtypes_apart(kvgate):
    cached, dtypes = [], ("float32", "float16", "float32")
    for dtype in dtypes:
        gateway = kvgate(*DISK, "--dtype", dtype, "--workers", "1", "--no-cache-verify").ready()
        answer = gateway.post(chat(text(1, 2200)))
        assert answer.json["choices"][0]["message"]["content"] == "tok tok "
        cached.append(answer.cached_tokens)
        wait_for(lambda: len(chunks()) == 2 * len(set(dtypes[: len(cached)])))
        gateway.kill()
    assert cached == [0, 0, 512]


@pytest.mark.parametrize("dtype", ["auto", "fp8"])
def test_the_report_says_what_fp8_would_gain_unless_it_is_in_use(kvgate, dtype):
    flags = ("--kv-cache-dtype", dtype, "--sim-kv-tokens", "8000", "--no-cache-verify")
    gateway = kvgate(*DISK, *flags).ready()
    for _ in range(2):
        gateway.post(chat(text(1, 2200)))
    fp8 = gateway.call("/cache/report").json[0]["with_fp8_kv"]
    printed = " ".join(gateway.command("cache", "report").stdout.split())
    if dtype == "fp8":
        assert (fp8, "fp8" in printed) == (None, False)
    else:
        assert 0.4 < fp8["present_hit_rate"] == fp8["hit_rate"] <= 0.5
        assert "(gpu 32,000" in printed
        assert "It changes answers" in printed


def test_verify_says_when_there_is_nothing_to_verify(kvgate):
    verify = kvgate(*LAUNCH, "--workers", "1").ready().command("cache", "verify")
    assert verify.returncode == 1
    assert "has no shared tier" in verify.stderr
