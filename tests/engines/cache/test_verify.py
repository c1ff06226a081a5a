"""The tiers as a user meets them, with simulated engines and a folder."""

from pathlib import Path

import pytest

from engines.vllm.logprobs import TOLERANCE, deviation
from loadtests.gpu.cache import corrupting
from tests.support.cluster import chat, text
from tests.support.processes import LAUNCH

DISK = (*LAUNCH, "--cache-dir", "kv")


def test_small_shifts_pass_and_other_tokens_do_not():
    warm = {f"t{rank}": -1 - rank / 4 for rank in range(20)}
    assert deviation(warm, {token: p - 0.1 for token, p in warm.items()}) == pytest.approx(0.1)
    assert deviation(warm, {f"x{token}": p for token, p in warm.items()}) > TOLERANCE
    assert deviation(warm, {}) > TOLERANCE


@pytest.mark.parametrize("workers", ["1", "2"])
def test_verify_passes_sound_chunks_and_fails_corrupted_ones(kvgate, workers):
    gateway = kvgate(*DISK, "--workers", workers, "--no-cache-verify").ready()
    good = gateway.command("cache", "verify")
    assert good.returncode == 0
    assert "512 from disk" in good.stdout
    assert "recomputing here" in good.stdout
    assert not list(Path("kv").rglob("*.data"))
    with corrupting(Path("kv")):
        bad = gateway.command("cache", "verify")
    assert bad.returncode == 1
    assert "answered wrongly" in bad.stdout
    assert "Stop the gateway" in bad.stdout
    assert gateway.tier_states == {"degraded"}


def test_a_check_of_in_process_lmcache_leaves_the_gpus_cache_alone(kvgate):
    gateway = kvgate(*DISK, "--workers", "1", "--no-cache-verify").ready()
    body = chat(text(1, 2800))
    _, on_gpu = (gateway.post(body).cached_tokens for _ in range(2))
    assert gateway.command("cache", "verify").returncode == 0
    assert gateway.post(body).cached_tokens == on_gpu > 512


@pytest.mark.parametrize("tier", [("--cache-dir", "kv"), ("--cache-ram", "0.1")])
def test_a_wrong_answer_stops_the_start(kvgate, tier):
    assert "can't be trusted" in kvgate(*LAUNCH, *tier, "--sim-wrong-restores").failure()


def test_a_folder_outlives_the_gateway_and_keeps_dtypes_apart(kvgate):
    cached = []
    for dtype in ("float32", "float16", "float32"):
        gateway = kvgate(*DISK, "--dtype", dtype, "--workers", "1", "--no-cache-verify").ready()
        answer = gateway.post(chat(text(1, 2200)))
        assert answer.json["choices"][0]["message"]["content"] == "tok tok "
        cached.append(answer.cached_tokens)
        gateway.kill()
    assert cached == [0, 0, 512]


def test_verify_says_when_there_is_nothing_to_verify(kvgate):
    verify = kvgate(*LAUNCH).ready().command("cache", "verify")
    assert verify.returncode == 1
    assert "has no shared tier" in verify.stderr
