from contextlib import aclosing

from aiohttp import web
from aiohttp.test_utils import TestServer

from engines.vllm.client import EngineClient
from engines.vllm.endpoint import Endpoint
from tests.support import faults


async def test_an_engine_whose_version_route_is_blocked_is_healthy():
    app = web.Application()
    app.router.add_get("/health", faults.answer())
    app.router.add_get("/v1/models", faults.answer(body=b'{"data": [{"id": "m"}]}'))
    app.router.add_get("/version", faults.hang_up)
    async with TestServer(app) as server:
        endpoint = Endpoint(f"http://127.0.0.1:{server.port}")
        async with aclosing(EngineClient(endpoint)) as client:
            assert [card["id"] for card in (await client.probe()).models] == ["m"]
            assert client.engine_version is None
