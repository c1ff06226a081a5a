"""Speaks HTTP/1.1 on one client's connection.

It replaces uvicorn's protocol, which limits neither the size of a request's head nor its time.
"""

import asyncio
import json
import logging
import math
import socket
import ssl
from collections import deque
from typing import cast
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp
from uvicorn.protocols.http.flow_control import FlowControl

from engines.tasks import now
from gateway.errors import BadRequest, HeadTooLarge, InternalError, RequestError, SlowRequest
from gateway.http import headers
from gateway.http.connections import Connections
from gateway.http.cycle import RequestCycle, reply_head
from gateway.http.headers import Headers
from gateway.http.unsent_reply import undelivered_bytes

log = logging.getLogger(__name__)

# This is longer than clients and load balancers keep an idle connection, so they close it first,
# and never send a request on a connection that the gateway is just closing.
KEEP_ALIVE_SECONDS = 620
MAX_HEADERS = 256
MAX_PIPELINED_REQUESTS = 32
# Closing a socket with unread input resets it, so a refused client first gets this long to read.
LINGER_SECONDS = 1
# A read this large can take milliseconds to parse if it holds tiny chunks or headers, so it waits
# for its turn on the event loop.
_LARGE_READ_BYTES = 16 << 10


class ClientConnection(asyncio.Protocol):
    """Parses a client's requests, and serves them one after another in a single task."""

    def __init__(
        self,
        app: ASGIApp,
        connections: Connections,
        accepted: socket.socket,
        tls: ssl.SSLContext | None,
    ) -> None:
        """Begin to serve a socket. `header_timeout` runs from now, so it covers a TLS handshake."""
        self._app = app
        self._connections = connections
        self._settings = connections.settings
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        # The connection times out at this time. It is infinite while a request is being served.
        self.due_at = now() + self._settings.current.header_timeout
        self._is_in_head = self._is_refused = self._has_served = False
        # This turns false after the connection's last reply, and when the server stops.
        self._takes_requests = True
        self._url = b""
        self._headers: Headers = []
        # The parser calls `on_body` for each chunk, and one read can hold 40,000 tiny chunks.
        # A list's own method collects them many times faster than a Python method would.
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._parser = self._new_parser()
        # The parser may be buffering this many bytes of headers, which `max_header_size` limits.
        self._pending_bytes = 0
        # These bytes have been read from the socket, and wait for their turn to be parsed.
        self._unparsed = b""
        # The first of these requests is being served, and any others are pipelined.
        self._cycles: deque[RequestCycle] = deque()
        self._in_body: RequestCycle | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._task = self._loop.create_task(self._run(accepted, tls))
        self._task.add_done_callback(connections.tasks.discard)
        connections.tasks.add(self._task)
        connections.open.add(self)
        connections.keyless[self] = now()

    @property
    def is_idle(self) -> bool:
        is_between_requests = self._has_served and not (self._cycles or self._is_in_head)
        return is_between_requests and not self.has_undelivered_bytes

    @property
    def has_undelivered_bytes(self) -> bool:
        return self._transport is not None and undelivered_bytes(self._transport) > 0

    @property
    def _is_listening(self) -> bool:
        """Return whether what the client sends should still be parsed."""
        return not (self._is_refused or self._transport is None or self._transport.is_closing())

    def drop(self) -> None:
        self._connections.remove(self)
        if self._transport:
            self._transport.abort()
        else:
            self._task.cancel()

    def close_when_idle(self) -> None:
        self._takes_requests = False
        if self._cycles:
            self._cycles[0].keep_alive = False
        else:
            self._task.cancel()

    def time_out(self) -> None:
        if self._is_in_head:
            seconds = self._settings.current.header_timeout
            self._refuse(SlowRequest(f"The headers took over {seconds:g} s (header_timeout)."))
        else:
            self.drop()

    async def _run(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport, _ = await self._loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)
        except OSError:
            # The client has left, or does not speak TLS.
            self._connections.remove(self)
            accepted.close()
            return
        try:
            while self._takes_requests and not transport.is_closing():
                await (self._serve(self._cycles[0]) if self._cycles else self._news())
        finally:
            # `close` waits for the client to read what is buffered, so that wait gets a time limit.
            self._abandon_requests()
            self._expect_client()
            transport.close()

    async def _serve(self, cycle: RequestCycle) -> None:
        try:
            await self._app(cycle.scope, cycle.receive, cycle.send)
            if not (cycle.has_begun or cycle.disconnected):
                raise RuntimeError("The handler has returned without a reply")
        except Exception:
            log.exception("A request's handler has crashed")
            if not (cycle.has_begun or cycle.disconnected):
                self._refuse(InternalError("kvgate has no reply to this request; see its log."))
        # In Python 3.11 a TaskGroup that fails leaves its task marked as being cancelled. The next
        # request runs in the same task, and `Interruptible` would take the mark for a real
        # cancellation.
        while self._task.uncancel():
            pass
        if not self._cycles:
            # The client has left, or `_refuse` has answered it and the connection will close.
            return
        self._cycles.popleft()
        self._has_served = True
        self._expect_client()
        self._flow.resume_reading()
        if self._takes_requests and not cycle.leaves_connection_usable:
            self._takes_requests = False
            await self._discard_rest_of(cycle)

    async def _discard_rest_of(self, cycle: RequestCycle) -> None:
        """Wait for the body's end, since a close would reset a client that is still sending."""
        if self._in_body is cycle and cycle.has_ended:
            if cycle.transport.can_write_eof():
                cycle.transport.write_eof()
            while self._in_body is cycle:
                await self._news()

    def _refuse(self, error: RequestError) -> None:
        """Send an error without going through the application, and stop reading from the client."""
        transport, is_replying = self._transport, self._cycles and self._cycles[0].has_begun
        if is_replying or not (transport and self._is_listening and self._takes_requests):
            self.drop()
            return
        self._is_refused = True
        self._abandon_requests()
        body = json.dumps({"error": error.describe()}).encode()
        fields = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        transport.write(reply_head(error.status, [*fields, (b"connection", b"close")]) + body)
        if transport.can_write_eof():
            transport.write_eof()
        self._flow.pause_reading()
        self.due_at = now() + LINGER_SECONDS

    def _abandon_requests(self) -> None:
        self._in_body = None
        while self._cycles:
            self._cycles.pop().abandon()

    def _news(self) -> "asyncio.Future[None]":
        """Return a future that is done when a request's head or body ends, or the client leaves."""
        self._arrival = self._loop.create_future()
        return self._arrival

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # A request with `Connection: close` is answered even if another is pipelined behind it.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _parse_in_turn(self) -> None:
        data, self._unparsed = self._unparsed, b""
        if self._is_listening:
            self._flow.resume_reading()
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        self._pending_bytes += len(data)
        try:
            self._feed(data)
        except RequestError as error:
            self._refuse(error)
        except httptools.HttpParserError as error:
            # The parser wraps an exception that one of its callbacks raises.
            if isinstance(error.__context__, RequestError):
                self._refuse(error.__context__)
            else:
                self._refuse(BadRequest(f"The request is not valid HTTP/1.1: {error}."))

    def _feed(self, data: bytes) -> None:
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                if not self._is_in_head:
                    break
                # The parser skips the body of a request that offers an upgrade, so a new parser
                # reads the request again without the offer.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self._parser = self._new_parser()
        if self._chunks:
            self._pass_on_chunks(more_body=True)
        if self._pending_bytes > self._settings.current.max_header_size:
            raise self._head_too_large()

    def _offers_ignored_upgrade(self) -> bool:
        """Return whether the request offers an upgrade, such as h2c, that can be ignored.

        CONNECT and WebSocket requests go to the application, which refuses them.
        """
        method, offer = self._parser.get_method(), headers.value(self._headers, b"upgrade").lower()
        return method != b"CONNECT" and (method, offer) != (b"GET", b"websocket")

    def _head_without_upgrade(self) -> bytes:
        version = self._parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self._parser.get_method(), self._url, version)]
        lines += (b": ".join(header) for header in self._headers if header[0] != b"upgrade")
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _new_cycle(self) -> RequestCycle:
        assert self._transport
        parser, url = self._parser, httptools.parse_url(self._url)
        version, path = parser.get_http_version(), url.path.decode("ascii")
        scope = self._scope | {
            "http_version": version,
            "method": parser.get_method().decode(),
            "path": unquote(path) if "%" in path else path,
            "raw_path": url.path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        keep_alive = version != "1.0" and parser.should_keep_alive()
        return RequestCycle(scope, self._transport, self._flow, self._connections.date, keep_alive)

    def _pass_on_chunks(self, more_body: bool) -> None:
        assert self._in_body
        self._pending_bytes = 0
        self._in_body.add_body(b"".join(self._chunks), more_body)
        self._chunks.clear()

    def _head_too_large(self) -> HeadTooLarge:
        limit = self._settings.current.max_header_size
        return HeadTooLarge(f"The URL and the headers are over {limit} bytes (max_header_size).")

    def _expect_client(self) -> None:
        """Start the time limit for what the client must send next, unless it waits for a reply."""
        if not self._cycles:
            seconds: float = KEEP_ALIVE_SECONDS
            if self._is_in_head or self._in_body:
                seconds = self._settings.current.header_timeout
            self.due_at = self._loop.time() + seconds

    # The methods below are callbacks of the transport and of the httptools parser.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flow = FlowControl(self._transport)
        # An IPv6 address has two more fields, and a client that has left has no address.
        server, client = map(transport.get_extra_info, ("sockname", "peername"))
        self._scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "server": server and server[:2],
            "client": client and client[:2],
        }

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        self._abandon_requests()
        self._flow.resume_writing()
        self._wake()
        # The parser and this object refer to each other. Breaking the cycle frees both at once.
        del self._parser

    def pause_writing(self) -> None:
        self._flow.pause_writing()

    def resume_writing(self) -> None:
        self._flow.resume_writing()

    def data_received(self, data: bytes) -> None:
        if not self._is_listening:
            self._flow.pause_reading()
        elif self._unparsed:
            self._unparsed += data
            self._flow.pause_reading()
        elif len(data) < _LARGE_READ_BYTES:
            self._parse(data)
        else:
            self._unparsed = data
            self._connections.reading_time.submit(self._parse_in_turn, self)
            if self._unparsed:
                self._flow.pause_reading()

    def on_message_begin(self) -> None:
        if len(self._cycles) > MAX_PIPELINED_REQUESTS:
            raise BadRequest(f"Over {MAX_PIPELINED_REQUESTS} requests are pipelined.")
        self._url, self._headers, self._is_in_head = b"", [], True
        self._expect_client()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self._headers) >= MAX_HEADERS:
            raise HeadTooLarge(f"The request has over {MAX_HEADERS} headers.")
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        # `_pending_bytes` can include body bytes, or miss a pipelined head, so measure the head.
        limit = self._settings.current.max_header_size
        if self._pending_bytes > limit or self._cycles:
            size = len(self._url) + sum(len(name) + len(value) + 4 for name, value in self._headers)
            if size > limit:
                raise self._head_too_large()
        if self._parser.should_upgrade() and self._offers_ignored_upgrade():
            return
        connections = self._connections
        if self in connections.keyless and connections.has_valid_key(self._headers):
            del connections.keyless[self]
        self._in_body = cycle = self._new_cycle()
        # Any further headers are trailers, which the application does not get.
        self._pending_bytes, self._headers, self._is_in_head = 0, [], False
        if self._cycles:
            self._flow.pause_reading()
        self._cycles.append(cycle)
        self.due_at = math.inf
        self._wake()

    def on_message_complete(self) -> None:
        if self._in_body:
            self._pass_on_chunks(more_body=False)
            self._in_body = None
            self._expect_client()
            self._wake()
