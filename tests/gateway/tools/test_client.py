import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from engines.errors import SetupError
from gateway.http.gateway_client import GatewayClient
from gateway.tools.find_gateway import find_gateway
from loadtests.routers import free_port
from tests.support.cluster import KEY, chat, named_key
from tests.support.forked import run_kvgate
from tests.support.processes import BIN, LAUNCH


async def test_a_call_ignores_proxies_and_reports_the_gateways_own_error(cluster):
    gateway, _ = await cluster.start()
    proxy = f"http://127.0.0.1:{free_port()}"
    os.environ.update(http_proxy=proxy, ALL_PROXY=proxy, no_proxy="", NO_PROXY="")
    os.environ["KVGATE_API_KEY"] = f"{KEY}\r"
    client = find_gateway(f"{gateway.url}/v1")
    assert len(await asyncio.to_thread(client.call, "GET", "/engines")) == 2
    with pytest.raises(SetupError, match="one of these engine ids"):
        await asyncio.to_thread(client.call, "POST", "/sleep", id="unknown", level=None)
    with pytest.raises(SetupError, match="Set KVGATE_API_KEY"):
        await asyncio.to_thread(GatewayClient(gateway.url, "wrong").call, "GET", "/engines")


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}", "127.0.0.1:{}", "http://127.0.0.1:x{}"])
def test_a_wrong_url_gets_one_line(url):
    with pytest.raises(SetupError, match=r"^No gateway answers at .*\. Give --url as http://\S+$"):
        GatewayClient(url.format(free_port()), None).call("GET", "/status")


async def test_an_error_of_several_lines_is_shown_as_one():
    async def refuse(_):
        return web.json_response({"error": {"message": "It failed.\n  Fix: \x1b[2J"}}, status=400)

    async with RawTestServer(refuse) as server:
        client = GatewayClient(f"http://127.0.0.1:{server.port}", None)
        with pytest.raises(SetupError) as raised:
            await asyncio.to_thread(client.call, "POST", "/reload")
    assert str(raised.value) == r"It failed. Fix: \x1b[2J"


def test_a_key_that_no_header_can_hold_is_not_printed():
    os.environ["KVGATE_API_KEY"] = "hunter2\nmore"
    with pytest.raises(SetupError, match=r"^KVGATE_API_KEY is not valid") as raised:
        find_gateway("http://127.0.0.1:1")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("place", ["shell", ".env"])
def test_the_users_key_wins_over_the_gateways_own(kvgate, place):
    Path("kvgate.yaml").write_text(f"keys: [{named_key('ann')}]")
    Path("in.txt").write_text("hello\n")
    gateway = kvgate(*LAUNCH, "--workers", "1", "--config", "kvgate.yaml", key=None).ready()
    if place == "shell":
        gateway.environment["KVGATE_API_KEY"] = "ann"
    else:
        Path(".env").write_text("KVGATE_API_KEY=ann\n")
    batch = gateway.command("batch", "--url", gateway.url, "-i", "in.txt", "-o", "out.jsonl")
    assert batch.returncode == 0
    gateway.expect("/v1/chat/completions 200 .* key=ann")
    assert "The key came from KVGATE_API_KEY" in gateway.command("status").stderr


def test_a_reload_can_apply_a_new_key_from_the_env_file(kvgate):
    Path(".env").write_text("KVGATE_API_KEY=old\n")
    gateway = kvgate(*LAUNCH, "--on-demand", key=None).ready()
    Path(".env").write_text("KVGATE_API_KEY=new\n")
    assert [gateway.command(name).returncode for name in ("reload", "status")] == [0, 0]


async def run(*words, **variables):
    return (await asyncio.to_thread(run_kvgate, *words, env=os.environ | variables)).returncode


def recording(keys):
    async def refuse(request):
        keys.add(request.headers.get("authorization", "").removeprefix("Bearer "))
        return web.Response(status=401)

    return RawTestServer(refuse)


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({"OPENAI_API_KEY": "theirs"}, ""),
        ({"OPENAI_API_KEY": "theirs", "KVGATE_API_KEY": "given"}, "given"),
        ({"OPENAI_API_KEY": "theirs", "OPENAI_BASE_URL": "{}/v1/"}, "theirs"),
        ({"OPENAI_API_KEY": "theirs", "OPENAI_BASE_URL": "{}/other/v1"}, ""),
    ],
)
async def test_another_server_gets_only_a_key_that_is_meant_for_it(variables, sent):
    Path(".env").write_text("KVGATE_API_KEY=my-gateways\n")
    keys = set()
    async with recording(keys) as server:
        url = f"http://127.0.0.1:{server.port}"
        variables = {name: value.format(url) for name, value in variables.items()}
        assert await run("bench", "--url", url, **variables) == 1
    assert keys == {sent}


async def test_a_kvgate_elsewhere_gets_the_key_of_the_env_file(cluster):
    gateway, _ = await cluster.start(1)
    Path(".env").write_text(f"KVGATE_API_KEY={KEY}\n")
    assert await run("status", "--url", gateway.url) == 0


async def test_a_key_does_not_follow_a_redirect_to_another_server():
    keys = set()

    async def redirect(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "sim"}]})
        raise web.HTTPTemporaryRedirect(other.make_url(request.path))

    Path("in.txt").write_text("hello\n")
    async with recording(keys) as other, RawTestServer(redirect) as server:
        url = str(server.make_url(""))
        await run("batch", "--url", url, "-i", "in.txt", "-o", "out.jsonl", KVGATE_API_KEY="mine")
    assert keys == {""}


async def test_a_request_on_standard_input_is_sent_as_utf_8(cluster):
    gateway, _ = await cluster.start(1)
    os.environ["KVGATE_API_KEY"] = KEY
    command = [BIN / "kvgate", "explain", "-", "--url", gateway.url]
    body = json.dumps(chat("é")).encode("utf-16")
    assert b"too short" in await asyncio.to_thread(subprocess.check_output, command, input=body)


def test_a_command_that_only_calls_a_gateway_loads_neither_the_settings_nor_the_server():
    script = "import sys, gateway.cli.status, gateway.cli.operate; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pydantic", "yaml", "fastapi", "uvicorn", "aiohttp"} & set(loaded)
