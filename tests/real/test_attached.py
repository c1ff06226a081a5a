"""A vLLM as a user starts it, which has no sleep routes and reports no cached tokens."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import aclosing, suppress
from types import SimpleNamespace

import psutil
import pytest

from engines.vllm.client import EngineClient
from engines.vllm.endpoint import Endpoint
from gateway.access.salt_probe import SaltProbe
from gateway.relay.engine_errors import was_aborted
from loadtests.routers import free_port
from tests.real.conftest import MODEL, START_SECONDS
from tests.support.cluster import KEY, chat, named_key, text, using
from tests.support.processes import wait_for

pytestmark = pytest.mark.real

RESPONSES = "/v1/responses"
SECRET = {"input": "x", "instructions": "The password is swordfish.", "max_output_tokens": 2}


@pytest.fixture(scope="module")
def server(vllm):
    port = free_port()
    flags = "--served-model-name sim --host 127.0.0.1 --dtype float32 --enforce-eager "
    flags += "--max-model-len 600 --kv-cache-memory-bytes 256M --distributed-executor-backend uni"
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # The quick start forks the core, whose signals then make the server kill it.
    variables["PYTHONPATH"] = ""
    command = [vllm, "serve", MODEL, "--port", str(port), *flags.split()]
    options = {"stdin": subprocess.DEVNULL, "start_new_session": True}
    with psutil.Popen(command, env=os.environ | variables, **options) as process:

        def is_listening():
            assert process.poll() is None
            return any(each.status == "LISTEN" for each in process.net_connections())

        try:
            wait_for(is_listening, START_SECONDS)
            yield process, f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
async def plain_vllm(server):
    process, url = server
    async with aclosing(EngineClient(Endpoint(url))) as client:
        yield SimpleNamespace(url=url, client=client, process=process)


async def test_a_plain_vllm_is_measured_and_forgets_a_deleted_response(cluster, plain_vllm):
    class WithoutSalt:
        stats = plain_vllm.client.stats

        async def call(self, method, path, body, seconds):
            return await plain_vllm.client.call(method, path, body | {"cache_salt": None}, seconds)

    gateway = await cluster.gateway([plain_vllm], keys=[named_key("ann")])
    assert (await gateway.post(chat(text(1, 100)), headers=using("ann"))).status == 200
    assert await SaltProbe(WithoutSalt(), "/v1/completions", "sim", 600).finds_leak()

    made = (await gateway.post(SECRET | {"request_id": "job"}, RESPONSES, using("ann"))).json["id"]
    assert b"swordfish" in (await plain_vllm.client.call("GET", f"{RESPONSES}/{made}"))[1]
    assert (await gateway.get(f"{RESPONSES}/job", using(KEY))).status == 404
    assert (await gateway.call("DELETE", f"{RESPONSES}/job", headers=using("ann"))).status == 200
    assert b"swordfish" not in (await plain_vllm.client.call("GET", f"{RESPONSES}/{made}"))[1]
    restarted = await cluster.gateway([plain_vllm], keys=[named_key("ann")])
    assert (await restarted.get(f"{RESPONSES}/{made}", using("ann"))).status == 404


async def test_a_shutdown_is_told_from_a_short_answer(plain_vllm):
    """vLLM calls a response completed that its shutdown cut off. This test ends the engine."""
    engine = plain_vllm.client

    async def respond(**fields):
        body = {"input": "Say hi.", "temperature": 0, "max_output_tokens": 500, **fields}
        _, reply = await engine.call("POST", RESPONSES, body, seconds=60)
        return json.loads(reply)["status"], await was_aborted(engine, reply)

    assert await respond(stop=["e", "i"]) == ("completed", False)
    endless = asyncio.create_task(respond(ignore_eos=True))
    while not (await engine.stats()).running:
        assert not endless.done()
        await asyncio.sleep(0.2)
    # As when a service manager signals the whole group, the core gets the signal itself.
    children = plain_vllm.process.children(recursive=True)
    [core] = [each for each in children if "EngineCor" in each.name()]
    core.terminate()
    assert await endless == ("completed", True)
