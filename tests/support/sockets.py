"""A client on a bare socket, for what no HTTP library would do."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from tests.support.cluster import CHAT, KEY, Answer


@asynccontextmanager
async def connect(gateway, ssl=None):
    """The receive buffer is small, so that the gateway soon notices a client that does not read."""
    url = urlsplit(gateway.url)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    connection.connect((url.hostname, url.port))
    reader, writer = await asyncio.open_connection(
        sock=connection, ssl=ssl, server_hostname=url.hostname if ssl else None
    )
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def head(headers=None, method="POST", path=CHAT, key=KEY):
    given = {"host": "x", "x-api-key": key, "content-type": "application/json"} | (headers or {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in given.items())
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode()


def request(body, headers=None, **options):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head((headers or {}) | {"content-length": len(raw)}, **options) + raw


async def read_reply(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    if "content-length" in headers:
        body = await reader.readexactly(int(headers["content-length"]))
    else:
        body = bytearray()
        while size := int(await reader.readline(), 16):
            body += (await reader.readexactly(size + 2))[:-2]
        await reader.readline()
    return Answer(int(first.split()[1]), headers, bytes(body))
