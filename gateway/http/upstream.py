"""The HTTP/1.1 client that carries requests to one worker.

It is written on the httptools parser, because a general client costs more CPU per request than
all the rest of the gateway. The gateway's own calls to an engine are few, and use `EngineClient`.
"""

import asyncio
import ssl
from collections.abc import Callable, Sequence
from typing import cast
from urllib.parse import urlsplit

import httptools

from engines.vllm.endpoint import CONNECT_SECONDS, Endpoint
from gateway.errors import UpstreamError
from gateway.http.headers import Headers

Pieces = Sequence[bytes | memoryview]

MAX_HEAD_BYTES = 64 << 10
# The gateway stops reading from the engine while the relay has yet to take this much of a reply.
MAX_UNREAD_BYTES = 256 << 10


class WorkerConnection(asyncio.Protocol):
    """A connection to a worker, with its current reply. Closing it early aborts the request."""

    def __init__(self, pool: "Upstream") -> None:
        self.status = 0
        self.headers: Headers = []
        # `header(name)` returns the reply's first header with that lower-case name, or None.
        self.header = dict(self.headers).get
        # `has_news` is true while there are unread bytes, or the reply has ended.
        self.has_news = False
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        # The parser calls `on_body` for every token, and `list.append` is faster than a method.
        self.on_body = self._pieces.append
        self._unread_bytes = 0
        self.is_complete = True
        self._reusable = self._lost = self._paused = False
        self._waiter: asyncio.Future[None] | None = None
        self._consume: Callable[[], bool] | None = None

    @property
    def has_body(self) -> bool:
        return bool(self._pieces)

    async def exchange(self, request: Pieces) -> None:
        """Send a request, and wait for the head of its reply."""
        self.status = self._unread_bytes = 0
        self.is_complete = self.has_news = False
        if not (self._lost or self._transport.is_closing()):
            self._transport.writelines(request)
        while not self.status:
            await self.data_arrived()

    async def read(self) -> bytes:
        """Return the bytes of the body that have arrived, waiting for some; b"" at the end."""
        while not (self._pieces or self.is_complete):
            await self.data_arrived()
        return self.take()

    def data_arrived(self, consume: Callable[[], bool] | None = None) -> "asyncio.Future[None]":
        """Return a future for the next bytes, or for the end of the reply.

        `consume` is called after each read, to `take` its bytes. While it returns True, the wait
        goes on. That spares a stream the cost of waking its task for every token.
        """
        if self._lost:
            cause = "its reply broke off" if self.status else "it closed the connection"
            raise UpstreamError(cause)
        self._consume = consume
        self._waiter = self._loop.create_future()
        return self._waiter

    def take(self) -> bytes:
        """Return the bytes of the body that have arrived, which may be none."""
        self.has_news = self.is_complete
        data = b"".join(self._pieces)
        self._pieces.clear()
        self._unread_bytes = 0
        if self._paused and not self._lost:
            self._paused = False
            self._transport.resume_reading()
        return data

    def close(self) -> None:
        """Return the connection to the pool if its reply was read in full, or else abort it."""
        self._consume = None
        idle = self.is_complete and not (self._pieces or self._paused or self._lost)
        if idle and self._reusable and not self._transport.get_write_buffer_size():
            self._pool.keep(self)
        else:
            self.abort()

    def abort(self) -> None:
        self._pool.forget(self)
        self._transport.abort()

    def _was_consumed(self) -> bool:
        waiter = self._waiter
        if not (self._consume and waiter) or waiter.done() or self.is_complete:
            return False
        try:
            return self._consume()
        except Exception as error:  # noqa: BLE001 - the task that waits raises it
            waiter.set_exception(error)
            return False

    def _wake(self) -> None:
        self.has_news = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # The methods below are callbacks of asyncio's transport and of the httptools parser.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        self._unread_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._lost = True
        # If none of the unread bytes are body, they are headers or trailers, which have a limit.
        if self._lost or (self._unread_bytes > MAX_HEAD_BYTES and not self._pieces):
            self.abort()
        elif self._unread_bytes > MAX_UNREAD_BYTES and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        elif self._was_consumed():
            return
        self._wake()

    def eof_received(self) -> None:
        framed = self.header(b"content-length") or self.header(b"transfer-encoding")
        # A reply that gives neither a length nor chunks ends when the connection does.
        if self.status and not framed:
            self.is_complete = True

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        # The parser and this object refer to each other. Breaking the cycle frees both at once.
        del self._parser
        self._pool.forget(self)
        self._wake()

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise UpstreamError("it sent a reply that nobody asked for")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        # A header that arrives after the end of the reply's head is a trailer, and is dropped.
        if not self.status:
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 600:
            raise UpstreamError("its status is not one of HTTP's")
        if status >= 200:
            self.status, self.header = status, dict(reversed(self.headers)).get
            self._reusable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)


class Upstream:
    """Keeps a pool of connections to one worker."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._url = urlsplit(endpoint.url)
        self._loop = asyncio.get_running_loop()
        self._tls = endpoint.tls
        # Each idle connection has a time of expiry. The newest is reused first, so connections
        # that are not needed grow old and are closed.
        self._idle: dict[WorkerConnection, float] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    async def send(
        self, method: str, target: str, headers: Headers, body: Pieces, *, may_reuse: bool = True
    ) -> WorkerConnection:
        """Send a request, and return its connection once the reply's headers have arrived."""
        connection = (may_reuse and self._take_idle()) or await self._connect()
        url, key = self._url, self._endpoint.key
        start = f"{method} {url.path}{target} HTTP/1.1\r\naccept-encoding: identity"
        own = f"host: {url.netloc}" + (f"\r\nauthorization: Bearer {key}" if key else "")
        end = b"content-length: %d\r\n\r\n" % sum(map(len, body))
        head = b"\r\n".join((start.encode("latin-1"), own.encode(), *map(b": ".join, headers), end))
        try:
            await connection.exchange((head, *body))
        except BaseException:
            connection.abort()
            raise
        return connection

    def keep(self, connection: WorkerConnection) -> None:
        seconds = self._endpoint.idle_seconds
        self._idle[connection] = self._loop.time() + seconds
        self._sweeper = self._sweeper or self._loop.call_later(seconds, self._sweep)

    def forget(self, connection: WorkerConnection) -> None:
        self._idle.pop(connection, None)

    def close(self) -> None:
        for connection in list(self._idle):
            connection.abort()

    def _take_idle(self) -> WorkerConnection | None:
        if self._idle:
            connection, expiry = self._idle.popitem()
            if self._loop.time() < expiry:
                return connection
            connection.abort()
        return None

    def _sweep(self) -> None:
        seconds = self._endpoint.idle_seconds
        for connection, expiry in list(self._idle.items()):
            if expiry <= self._loop.time():
                connection.abort()
        self._sweeper = self._loop.call_later(seconds, self._sweep) if self._idle else None

    async def _connect(self) -> WorkerConnection:
        connection, loop, url = WorkerConnection(self), self._loop, self._url
        # The TLS context is made in a thread, because that reads certificates from disk.
        if url.scheme == "https" and not self._tls:
            self._tls = await asyncio.to_thread(ssl.create_default_context)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if path := self._endpoint.socket:
                    await loop.create_unix_connection(lambda: connection, str(path))
                else:
                    host, port = str(url.hostname), url.port or (443 if self._tls else 80)
                    await loop.create_connection(lambda: connection, host, port, ssl=self._tls)
        except OSError as error:
            # The traceback's frames hold the request's body, and a reference cycle could keep them.
            error.__traceback__ = None
            raise UpstreamError("it can't be reached", delivered=False) from error
        return connection
