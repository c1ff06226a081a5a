import asyncio
import socket
import struct

import anyio
import httpx2
import pytest
import uvloop
from anyio._backends import _asyncio as backend

from engines.transport import Transport


async def get(server):
    async with Transport() as transport:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        return await transport.handle_async_request(httpx2.Request("GET", url))


async def test_a_request_can_be_cancelled_at_any_moment():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for turns in range(40):
            call = asyncio.create_task(get(silent))
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call], timeout=10)
            assert call.cancelled(), turns


def test_a_connection_that_is_reset_as_it_opens_is_a_read_error(monkeypatch):
    async def connect_and_lose(remote_host, remote_port, **_):
        transport, protocol = await asyncio.get_running_loop().create_connection(
            backend.StreamProtocol, remote_host, remote_port
        )
        accepted, _ = server.accept()
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        accepted.close()
        await protocol.read_event.wait()
        await asyncio.sleep(0)
        return backend.SocketStream(transport, protocol)

    monkeypatch.setattr(anyio, "connect_tcp", connect_and_lose)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(httpx2.ReadError):
        uvloop.run(get(server))
