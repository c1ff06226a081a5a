"""What shortens a start, on a simulated engine that passes for vLLM on a GPU."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from engines.versions import CPU_SET, GPU_SET
from loadtests.engine.cache_server import pose_as_lmcache
from tests.support.cluster import chat
from tests.support.processes import BIN, SIM

SIZE_FLAG, FORK = "--kv-cache-memory-bytes", "VLLM_WORKER_MULTIPROC_METHOD"
FAILS_WITH_SHORTCUTS = f"""#!{sys.executable}
import os, sys
if os.environ.get("{FORK}") == "fork":
    sys.exit("RuntimeError: Cannot re-initialize CUDA in forked subprocess.")
if "{SIZE_FLAG}" in sys.argv:
    sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
os.execv("{BIN}/kvgate-sim", sys.argv)
"""


@pytest.fixture
def serve(kvgate):
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps({"max_position_embeddings": 4096}))

    def start(*flags, versions=GPU_SET, program=SIM, gpus="0"):
        site = Path(f"site-{versions.vllm}").absolute()
        pose_as_lmcache(site, versions)
        words = ("m", "--engine-command", program, "--engine-env", f"PYTHONPATH={site}")
        return kvgate(*words, "--no-cache", *flags, env={"CUDA_VISIBLE_DEVICES": gpus}).ready()

    return start


def shortcuts(gateway):
    """Return how the engine starts its core, and the size that its cache was given."""
    process = psutil.Process(gateway.engines[0]["pid"])
    words = process.cmdline()
    size_bytes = int(words[words.index(SIZE_FLAG) + 1]) if SIZE_FLAG in words else None
    return process.environ().get(FORK), size_bytes


def test_the_larger_of_two_profiles_is_used_again_but_only_by_the_same_set_up(serve):
    gateway = serve()
    assert gateway.command("restart").returncode == 0
    assert shortcuts(gateway) == ("fork", None)
    [record] = Path("cache/kvgate/starts-v1").iterdir()
    profiled = json.loads(record.read_text())
    record.write_text(json.dumps(profiled | {"kv_bytes": [profiled["kv_bytes"][0], 1]}))
    _, size_bytes = shortcuts(serve())
    assert 0 <= size_bytes - 396_864 * 144 * 1024 < 11 << 20
    assert shortcuts(serve("--gpu-memory-utilization", "0.5")) == ("fork", None)


def test_replicas_that_compile_side_by_side_count_as_one_profile(serve):
    serve("--sim-start-seconds", "1", gpus="0,1").kill()
    assert shortcuts(serve("--sim-start-seconds", "1", gpus="0,1")) == ("fork", None)


def test_an_unknown_vllm_and_the_users_own_choice_get_no_shortcut(serve):
    assert shortcuts(serve(versions=CPU_SET)) == (None, None)
    assert shortcuts(serve("--engine-env", f"{FORK}=spawn")) == ("spawn", None)


def test_a_start_that_a_shortcut_has_broken_is_made_again_without_it(serve):
    program = Path("vllm").absolute()
    program.write_text(FAILS_WITH_SHORTCUTS)
    program.chmod(0o755)
    gateway = serve(program=str(program))
    assert gateway.command("restart").returncode == 0
    gateway.kill()
    again = serve(program=str(program))
    assert (shortcuts(again), again.post(chat(model="m")).status) == ((None, None), 200)
    assert again.output.count("starting Python") == 2


def test_a_start_uses_what_others_have_profiled_since_the_gateway_began(serve):
    waiting = serve("--on-demand", "--served-model-name", "late")
    other = serve("--on-demand", "--served-model-name", "early")
    assert other.post(chat(model="early")).status == 200
    assert other.command("restart", "--url", other.url).returncode == 0
    assert waiting.post(chat(model="late")).status == 200
    assert shortcuts(waiting)[1]
