"""The HTTP/1.1 client that carries requests to one worker.

It is httptools under a thin pool, because a general client costs more CPU per request than all
the rest of the gateway. Control calls, which are few, use aiohttp.
"""

import asyncio
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast
from urllib.parse import urlsplit

import httptools

from engines.vllm.endpoint import CONNECT_SECONDS, IDLE_SECONDS, Endpoint

Headers = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 << 10
MAX_UNREAD_BYTES = 256 << 10  # beyond it, the engine waits for a slow client


class UpstreamError(Exception):
    def __init__(self, why: str, *, delivered: bool = True) -> None:
        super().__init__(why)
        self.delivered = delivered  # whether the engine may have seen the request


@dataclass(slots=True)
class Call:
    method: str
    target: str  # path and query
    headers: Sequence[tuple[bytes, bytes]]
    body: bytes


class Connection(asyncio.Protocol):
    """A connection, and the reply that is on it. Closing it early aborts the engine's work."""

    def __init__(self, pool: "_Pool") -> None:
        self.status = 0
        self.headers: Headers = []
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []
        self._unread = 0
        self._complete = True
        self._reusable = self._lost = self._paused = False
        self._waiter: asyncio.Future[None] | None = None

    async def exchange(self, head: bytes, body: bytes) -> None:
        """Send a request, and wait for the head of its reply."""
        self.status, self.headers, self._complete, self._unread = 0, [], False, 0
        if not (self._lost or self._transport.is_closing()):
            self._transport.writelines((head, body) if body else (head,))
        while not self.status:
            await self._more("it closed the connection")

    async def read(self) -> bytes:
        """Whatever has arrived, or b"" at the end."""
        while not (self._pieces or self._complete):
            await self._more("its reply broke off")
        data, self._pieces, self._unread = b"".join(self._pieces), [], 0
        if self._paused and not self._lost:
            self._paused = False
            self._transport.resume_reading()
        return data

    def close(self) -> None:
        idle = self._complete and not (self._pieces or self._paused or self._lost)
        if idle and self._reusable and not self._transport.get_write_buffer_size():
            self._pool.put(self)
        else:
            self.abort()

    def abort(self) -> None:
        self._pool.discard(self)
        self._transport.abort()

    def _more(self, otherwise: str) -> "asyncio.Future[None]":
        if self._lost:
            raise UpstreamError(otherwise)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # The rest is called by the transport and by the parser.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._lost = True
        if self._lost or (not self.status and self._unread > MAX_HEAD_BYTES):
            self.abort()
        elif self._unread > MAX_UNREAD_BYTES and self._pieces and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        self._wake()

    def eof_received(self) -> None:
        framed = any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        self._complete |= bool(self.status) and not framed

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._pool.discard(self)
        self._wake()

    def on_message_begin(self) -> None:
        if self._complete:
            raise UpstreamError("it sent a reply that nobody asked for")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # or it is a trailer
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._reusable = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)


class _Pool:
    """Idle connections. The newest is used first, so those that a burst left behind expire."""

    def __init__(self) -> None:
        self._expiry: dict[Connection, float] = {}  # the soonest first
        self._sweeper: asyncio.TimerHandle | None = None

    def put(self, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        self._expiry[connection] = loop.time() + IDLE_SECONDS
        self._sweeper = self._sweeper or loop.call_later(IDLE_SECONDS, self._sweep)

    def take(self) -> Connection | None:
        if self._expiry:
            connection, expiry = self._expiry.popitem()
            if asyncio.get_running_loop().time() < expiry:
                return connection
            connection.abort()
        return None

    def discard(self, connection: Connection) -> None:
        self._expiry.pop(connection, None)

    def close(self) -> None:
        for connection in list(self._expiry):
            connection.abort()

    def _sweep(self) -> None:
        loop = asyncio.get_running_loop()
        for connection, expiry in list(self._expiry.items()):
            if expiry <= loop.time():
                connection.abort()
        self._sweeper = loop.call_later(IDLE_SECONDS, self._sweep) if self._expiry else None


class Upstream:
    def __init__(self, endpoint: Endpoint) -> None:
        self._socket = endpoint.socket
        self._url = url = urlsplit(endpoint.url)
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        fixed = [b"host: " + url.netloc.encode(), b"accept-encoding: identity"]
        fixed += [f"authorization: Bearer {endpoint.key}".encode()] if endpoint.key else []
        self._fixed = b"\r\n".join(fixed)
        self._idle = _Pool()

    async def send(self, call: Call, *, new_connection: bool = False) -> Connection:
        reply = (not new_connection and self._idle.take()) or await self._connect()
        start = f"{call.method} {self._url.path}{call.target} HTTP/1.1".encode("latin-1")
        length = b"content-length: %d\r\n\r\n" % len(call.body)
        head = b"\r\n".join((start, self._fixed, *map(b": ".join, call.headers), length))
        try:
            await reply.exchange(head, call.body)
        except BaseException:
            reply.abort()
            raise
        return reply

    def close(self) -> None:
        self._idle.close()

    async def _connect(self) -> Connection:
        loop, url, reply = asyncio.get_running_loop(), self._url, Connection(self._idle)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if self._socket:
                    await loop.create_unix_connection(lambda: reply, str(self._socket))
                else:
                    port = url.port or (443 if self._tls else 80)
                    await loop.create_connection(
                        lambda: reply, str(url.hostname), port, ssl=self._tls
                    )
        except OSError as error:
            raise UpstreamError("it can't be reached", delivered=False) from error
        return reply
