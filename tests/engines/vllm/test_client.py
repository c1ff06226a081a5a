import os
import socket
import ssl
from contextlib import aclosing
from pathlib import Path

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer

from engines.vllm.client import MAX_REPLY_BYTES, EngineClient, EngineFault, Unanswered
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


async def get(endpoint, path="/", **options):
    async with aclosing(EngineClient(endpoint)) as client:
        return await client.call("GET", path, **options)


@pytest.mark.parametrize("hosts", [["127.0.0.1"], ["127.0.0.1", "127.0.0.2"], None])
async def test_an_engine_that_is_gone_is_told_from_one_that_is_slow(hosts, monkeypatch):
    async def resolve(*_, **__):
        return [(socket.AF_INET, 0, 0, "", (host, 0)) for host in hosts]

    monkeypatch.setattr("anyio._core._sockets.getaddrinfo", resolve)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://localhost:{closed.getsockname()[1]}"
        with pytest.raises(EngineFault, match="nothing listens") as fault:
            await get(Endpoint(url) if hosts else Endpoint(socket=Path("gone.sock")))
        assert not isinstance(fault.value, Unanswered)
        closed.listen()
        with pytest.raises(Unanswered, match="does not answer"):
            await get(Endpoint(url.replace("localhost", "127.0.0.1")), seconds=0.01)


async def test_a_name_that_does_not_resolve_may_do_so_later(monkeypatch):
    async def resolve(*_, **__):
        raise socket.gaierror(socket.EAI_AGAIN, "Try again")

    monkeypatch.setattr("anyio._core._sockets.getaddrinfo", resolve)
    with pytest.raises(Unanswered, match=r"does not resolve \(Try again\)"):
        await get(Endpoint("http://localhost"))


async def test_tls_is_verified_and_a_reply_is_bounded_and_no_proxy_or_redirect_is_followed():
    async def redirect(_):
        raise web.HTTPFound("/large")

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    app = web.Application()
    app.router.add_get("/", redirect)
    app.router.add_get("/large", faults.answer(body=bytes(MAX_REPLY_BYTES + 1)))
    server = TestServer(app)
    await server.start_server(ssl=tls)
    async with server:
        endpoint = Endpoint(f"https://127.0.0.1:{server.port}")
        with pytest.raises(EngineFault, match=r"TLS failed.*CERTIFICATE_VERIFY_FAILED"):
            await get(endpoint)
        authority.cert_pem.write_to_path("authority.pem")
        os.environ.update(SSL_CERT_FILE="authority.pem", https_proxy=endpoint.url, no_proxy="")
        assert (await get(endpoint))[0] == 302
        with pytest.raises(EngineFault, match="is over"):
            await get(endpoint, "/large", seconds=60)
