"""kvgate's two connectors on real vLLM. loadtests/gpu/restores.py checks them on a GPU."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from engines.paths import PLUGIN_FOLDER
from engines.vllm.command import private_variables
from loadtests.gpu.harness import token_ids
from tests.real.conftest import MODEL, START_SECONDS

pytestmark = pytest.mark.real


def test_the_tiers_under_vllms_own_offload(vllm, tmp_path):
    script = Path(__file__).with_name("offload_scheduler.py")
    environment = os.environ | private_variables(tmp_path) | {"PYTHONPATH": str(PLUGIN_FOLDER)}
    command = [vllm.with_name("python"), script, MODEL]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True, timeout=START_SECONDS)
    assert json.loads((tmp_path / "seen.json").read_text()) == {
        "chunks in RAM after a sleep": 10,
        "another salt": 0,
        "no salt": 0,
        "told not to load": 0,
        "bytes in RAM after misses": 0,
        "from disk": 1280,
        # All five chunks of the full-attention layer, and the last two of the sliding one.
        "sound chunks": 7,
        "files of the check": 10,
        "check of RAM": 1280,
        "check of the disk": 1280,
        "the same adapter, and two others": [1280, 0, 0],
        # Only the full-attention layer still has the whole prompt on the GPU.
        "stored again from": [0, 5],
        "left of an idle prompt": 5,
        "left of a running one": 0,
        "room and memory, in chunks": [[0, 0], [25, 25], [10, 10], [30, 30]],
        "after growing again": 1280,
    }


def test_faster_uploads_give_the_same_weights(vllm):
    command = [vllm.with_name("python"), Path(__file__).with_name("uploads.py")]
    environment = os.environ | {"PYTHONPATH": str(PLUGIN_FOLDER)}
    assert subprocess.run(command, env=environment, timeout=START_SECONDS).returncode == 0


def test_lmcache_keeps_its_ram_through_a_sleep_and_keeps_salts_apart_on_every_route(kvgate):
    flags = ("--install-engine", "--max-model-len", "1024", "--workers", "1", "--no-cache-verify")
    gateway = kvgate(MODEL, *flags, "--cache-ram", "1").ready(START_SECONDS)

    def loaded_tokens():
        lines = gateway.call("/metrics").body.decode().splitlines()
        return sum(
            float(line.split()[-1])
            for line in lines
            if line.startswith("vllm:external_prefix_cache_hits_total")
        )

    def loads(route, body, **fields):
        """Ask after a sleep, which empties the engine's own cache. Return whether RAM was used."""
        sleep = f"/sleep?id={gateway.engines[0]['engine_id']}"
        assert gateway.post({}, sleep).status == 200
        before = loaded_tokens()
        answer = gateway.post({"model": MODEL, **body, **fields}, route, seconds=300)
        assert answer.status == 200, answer.body
        return loaded_tokens() > before

    def chat(seed):
        return [{"role": "user", "content": " ".join(map(str, token_ids(55, seed)))}]

    requests = [
        ("/v1/completions", {"prompt": token_ids(260, 0), "max_tokens": 1}),
        (
            "/v1/completions",
            {"prompt": token_ids(260, 1), "max_tokens": 1, "use_beam_search": True},
        ),
        ("/v1/chat/completions", {"messages": chat(2), "max_tokens": 1}),
        ("/v1/messages", {"messages": chat(3), "max_tokens": 1}),
        ("/v1/responses", {"input": chat(4), "max_output_tokens": 1}),
    ]
    for route, body in requests:
        hits = [loads(route, body, cache_salt=salt) for salt in ("ann", "bob", "ann")]
        assert hits == [False, False, True], route

    private = "/v1/completions", {"prompt": token_ids(260, 5), "max_tokens": 1}
    loads(*private, kv_transfer_params={"lmcache.skip_save": True})
    assert [loads(*private) for _ in range(2)] == [False, True]
