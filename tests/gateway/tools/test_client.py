import asyncio
import os
import subprocess
import sys

import pytest

from engines.errors import SetupError
from gateway.tools.client import GatewayClient
from loadtests.routers import free_port
from tests.support.cluster import KEY


async def test_a_call_ignores_proxies_and_reports_the_gateways_own_error(cluster):
    gateway, _ = await cluster.start()
    proxy = f"http://127.0.0.1:{free_port()}"
    os.environ.update(http_proxy=proxy, ALL_PROXY=proxy, no_proxy="", NO_PROXY="")
    os.environ["KVGATE_API_KEY"] = f"{KEY}\r"
    client = GatewayClient.find(f"{gateway.url}/v1")
    assert len(await asyncio.to_thread(client.call, "GET", "/engines")) == 2
    with pytest.raises(SetupError, match="one of these engine ids"):
        await asyncio.to_thread(client.call, "POST", "/sleep", id="unknown", level=None)
    with pytest.raises(SetupError, match="Set KVGATE_API_KEY"):
        await asyncio.to_thread(GatewayClient(gateway.url, "wrong").call, "GET", "/engines")


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}", "127.0.0.1:{}", "http://127.0.0.1:x{}"])
def test_a_wrong_url_gets_one_line(url):
    with pytest.raises(SetupError, match=r"^No gateway answers at .*\. Give --url as http://\S+$"):
        GatewayClient(url.format(free_port()), None).call("GET", "/status")


def test_a_key_that_no_header_can_hold_is_not_printed():
    os.environ["KVGATE_API_KEY"] = "hunter2\nmore"
    with pytest.raises(SetupError, match=r"^KVGATE_API_KEY is not valid") as raised:
        GatewayClient.find("http://127.0.0.1:1")
    assert "hunter2" not in str(raised.value)


def test_serving_does_not_load_the_commands_http_library():
    script = "import sys, gateway.app, gateway.cli.serve, gateway.cli.batch; print(*sys.modules)"
    assert (
        "httpx2" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
