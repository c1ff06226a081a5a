"""The commands that an operator gives a running gateway."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.process.recent_lines import MAX_LINES, RecentLines
from engines.process.tree import is_alive
from gateway.api.client_settings import CLIENTS, ModelAccess
from gateway.config.keys import inference_key_of
from tests.support import faults
from tests.support.cluster import KEY, chat, named_key, traffic, using
from tests.support.forked import Forked, run_kvgate
from tests.support.processes import BIN, LAUNCH, wait_for


def labels(gateway):
    return [engine["label"] for engine in gateway.engines]


async def test_a_restart_goes_worker_by_worker_and_fails_no_request(cluster, kvgate):
    gateway = await asyncio.to_thread(kvgate(*LAUNCH, "--workers", "2").ready)
    before = set(gateway.workers)
    async with traffic(await cluster.client(gateway.url)) as answers:
        done = await asyncio.to_thread(gateway.command, "restart")
    assert [line.split()[::2] for line in done.stdout.splitlines()] == [
        [name, word] for name in ("sim-0", "sim-1") for word in ("restarting.", "back.")
    ]
    assert {answer.status for answer in answers} == {200}
    assert before.isdisjoint(gateway.workers)


def test_a_restart_stops_at_a_worker_that_does_not_come_back(kvgate):
    broken = ("--sim-start-error", "torch.OutOfMemoryError", "--sim-only-while", "broken")
    gateway = kvgate(*LAUNCH, "--workers", "2", *broken).ready()
    second = gateway.workers[1]
    Path("broken").touch()
    done = gateway.command("restart")
    assert (done.returncode, "sim-0 has failed" in done.stderr, is_alive(second)) == (1, True, True)
    Path("broken").unlink()
    assert gateway.command("restart", "sim-0").returncode == 0
    assert labels(gateway) == ["ready", "ready"]


async def test_a_drain_returns_when_the_requests_have_ended(cluster, kvgate):
    gateway = await asyncio.to_thread(
        kvgate(*LAUNCH, "--workers", "1", "--enable-sleep-mode").ready
    )
    async with (await cluster.client(gateway.url)).holding([chat()]):
        assert gateway.command("drain", "--no-wait").stdout == "sim-0 is draining.\n"
        waiting = asyncio.create_task(asyncio.to_thread(gateway.command, "drain", "sim"))
        await asyncio.sleep(1.5)
        assert not waiting.done()
    assert (await waiting).stdout == "sim-0 is drained.\n"
    gateway.command("sleep")
    assert labels(gateway) == ["asleep, drained"]
    assert "is drained, so it does not wake" in gateway.command("wake").stderr
    gateway.command("resume")
    assert gateway.post(chat()).status == 200
    assert "Engine ids: sim-0." in gateway.command("drain", "sim-9").stderr


async def test_a_crash_under_load_is_shown_with_its_signal(cluster, kvgate):
    gateway = await asyncio.to_thread(kvgate(*LAUNCH, "--workers", "2").ready)
    async with traffic(await cluster.client(gateway.url), lanes=8):
        gateway.workers[0].kill()
        await asyncio.to_thread(wait_for, lambda: gateway.engines[0]["restarts"])
    assert "it was ended by SIGKILL" in gateway.engines[0]["last_failure"]["cause"]


def test_logs_follow_a_worker_through_a_crash(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "1").ready()
    assert gateway.command("logs", "sim", "-n", "1").stdout.count("\n") == 1
    with Path("followed").open("w") as output:
        following = Forked(["logs", "-f"], env=gateway.environment, stdout=output, stderr=output)
    try:
        followed = Path("followed").read_text
        wait_for(lambda: "gateway | " in followed())
        gateway.workers[0].kill()
        wait_for(lambda: followed().count("Starting to load model") == 2, explain=followed)
        assert "sim-0 | --- kvgate started a new process" in followed()
        following.send_signal(signal.SIGINT)
        assert following.wait(10) == 0
    finally:
        following.kill()
    assert "sim-0 last failed on" in gateway.command("status").stdout


@given(st.lists(st.tuples(st.sampled_from([0, 1, 7, 600, 1500]), st.booleans()), max_size=8))
def test_a_follower_gets_each_line_once_unless_it_falls_too_far_behind(steps):
    log, written, cursor = RecentLines(), [], 0
    for count, reads in steps:
        written += (new := [str(len(written) + index) for index in range(count)])
        log.extend(new)
        if reads:
            unread = written[cursor:]
            lines, cursor = log.read(MAX_LINES, cursor)
            assert (lines, cursor) == (unread[-MAX_LINES:], len(written))


@pytest.mark.unforked_sim
def test_stop_returns_when_the_gateway_and_its_workers_have_gone(kvgate):
    gateway, other = (kvgate(*LAUNCH, "--workers", "1").ready() for _ in range(2))
    processes = [psutil.Process(gateway.process.pid), *gateway.workers]
    assert "several gateways" in gateway.command("stop").stderr
    assert gateway.command("stop", "--url", gateway.url).stdout == "Stopped.\n"
    assert (any(map(is_alive, processes)), gateway.process.wait()) == (False, 0)
    assert "on its host" in gateway.command("stop", "--url", gateway.url).stderr
    assert other.post(chat()).status == 200


async def connect(gateway, *words, key=KEY):
    variables = os.environ | {"KVGATE_API_KEY": key}
    return await asyncio.to_thread(
        run_kvgate, "connect", *words, "--url", gateway.url, env=variables
    )


async def test_connect_gives_the_real_limits_and_warns_of_what_will_fail(cluster):
    [engine] = await cluster.engines(1, max_model_len=16384)
    presets = [{"name": "short", "model": "sim", "max_tokens": 900}]
    keys = [named_key("ann"), named_key("root", role="admin")]
    gateway = await cluster.gateway([engine], presets=presets, keys=keys)
    done = await connect(gateway, "claude-code")
    assert (
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS=16384\nexport CLAUDE_CODE_MAX_OUTPUT_TOKENS=4096"
        in done.stdout
    )
    assert [word in done.stderr for word in ("Raise --max", "parser")] == [True, False]
    assert f"ANTHROPIC_AUTH_TOKEN={inference_key_of(gateway.key)}\n" in done.stdout
    done = await connect(gateway, "aider", key="root")
    assert (done.returncode, done.stdout, "kvgate key new" in done.stderr) == (1, "", True)

    refusal = {"error": {"message": "requires --enable-auto-tool-choice and --tool-call-parser"}}
    engine.engine.fault = faults.answer(400, json.dumps(refusal), content_type="application/json")
    done = await connect(gateway, "opencode", "--model", "short", key="ann")
    provider = json.loads(done.stdout)["provider"]["kvgate"]
    assert provider["options"] == {"baseURL": f"{gateway.url}/v1", "apiKey": "ann"}
    assert provider["models"]["short"]["limit"] == {"context": 16384, "output": 900}
    assert "no tool parser" in done.stderr
    assert (await gateway.get("/status")).json["problems"] == []
    assert "parser" not in (await connect(gateway, "aider")).stderr
    assert "Name claude-code, codex" in (await connect(gateway, "vim")).stderr


async def test_open_webui_gets_one_lasting_key_for_its_people(cluster):
    async def variables(key=KEY):
        done = await connect(gateway, "open-webui", key=key)
        return dict(shlex.split(line)[1].split("=", 1) for line in done.stdout.splitlines())

    [engine] = await cluster.engines(1, max_model_len=16384)
    gateway = await cluster.gateway([engine])
    first = await variables()
    assert (await variables(), "DEFAULT_MODEL_METADATA" in first) == (first, False)
    [saved] = Path("state/kvgate/app-keys-v1").iterdir()
    assert saved.stat().st_mode & 0o777 == 0o600
    await gateway.stop()
    gateway = await cluster.gateway([engine], api_key="another admin key")
    me = (await gateway.get("/v1/me", using(first["OPENAI_API_KEY"]))).json
    assert (me["name"], me["role"], bool(me["per_user"])) == ("open-webui", "inference", True)

    gateway.key = "another admin key"
    rotated = (await gateway.post(None, "/keys/open-webui/rotate")).json["key"]
    assert "not saved here" in (await connect(gateway, "open-webui", key=gateway.key)).stderr
    refusal = {"error": {"message": "requires --enable-auto-tool-choice and --tool-call-parser"}}
    engine.engine.fault = faults.answer(400, json.dumps(refusal), content_type="application/json")
    later = await variables(rotated)
    assert later["OPENAI_API_KEY"] == rotated
    assert json.loads(later["DEFAULT_MODEL_METADATA"]) == {"capabilities": {"builtin_tools": False}}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_models_name_stays_text_in_every_clients_settings(name):
    model = "é\"'$(touch ran)`touch ran`\\"
    settings = CLIENTS[name].settings(ModelAccess("http://host", "key", model, 8, 2))
    if name == "codex":
        found = tomllib.loads(settings)["model"]
    elif name == "opencode":
        found = json.loads(settings)["model"]
    else:
        script = f'{settings}\nprintf %s "$ANTHROPIC_MODEL$AIDER_MODEL$DEFAULT_MODELS"'
        clean = {"PATH": os.environ["PATH"], "TMPDIR": "."}
        found = subprocess.check_output(["sh", "-c", script], env=clean).decode()
    assert (found.endswith(model), Path("ran").exists()) == (True, False)


def test_aider_is_told_to_keep_its_map_of_the_repository():
    settings = CLIENTS["aider"].settings(ModelAccess("http://host", "key", "model", 8, 2))
    assert "export AIDER_MAP_REFRESH=files" in settings.splitlines()


def test_run_sets_anthropics_variables():
    program = (
        "import anthropic, os; messages = [{'role': 'user', 'content': 'hi'}]\n"
        "options = dict(model=os.environ['ANTHROPIC_MODEL'], max_tokens=2, messages=messages)\n"
        "print(anthropic.Anthropic().messages.create(**options).content[0].text)"
    )
    done = run_kvgate("run", *LAUNCH, "--workers", "1", "--", BIN / "python", "-c", program)
    assert (done.returncode, done.stdout.strip()) == (0, "tok tok")
