"""One request and its reply on a client's connection, with ASGI's `receive` and `send`."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from msgspec import Struct
from starlette.types import Message, Scope
from uvicorn.protocols.http.flow_control import FlowControl

from gateway.http import headers
from gateway.http.headers import Headers

# The connection is not read while this much of a body waits for the application.
MAX_UNREAD_BYTES = 64 << 10

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_CONTROL_BYTES = bytes([*range(9), *range(10, 32), 127])


class RequestCycle(Struct, eq=False):
    """Mirrors uvicorn's RequestResponseCycle, so that `Downstream` works under either server."""

    scope: Scope
    transport: asyncio.Transport
    flow: FlowControl
    date: bytes
    keep_alive: bool
    max_unread_bytes: int = MAX_UNREAD_BYTES
    on_departure: Callable[[], None] | None = None
    disconnected: bool = False
    more_body: bool = True
    has_begun: bool = False
    has_ended: bool = False

    _pieces: list[bytes] = []
    _unread_bytes: int = 0
    _changed: asyncio.Event | None = None
    # The reply's head waits for the first write, so that one system call sends both.
    _head: bytes = b""
    # The reply's Content-Length leaves this many bytes to write. It is None for a chunked reply.
    _missing_bytes: int | None = None

    @property
    def leaves_connection_usable(self) -> bool:
        return self.keep_alive and self.has_ended and not self._missing_bytes

    def add_body(self, piece: bytes, more_body: bool) -> None:
        # The reply has been sent already, as for a refusal, so the rest of the body is discarded.
        if self.has_ended:
            return
        self._pieces.append(piece)
        self._unread_bytes += len(piece)
        self.more_body = more_body
        if more_body and self._unread_bytes > self.max_unread_bytes:
            self.flow.pause_reading()
        self._announce()

    def abandon(self) -> None:
        self.disconnected = True
        self._announce()
        if self.on_departure and not self.has_ended:
            self.on_departure()

    async def receive(self) -> Message:
        while not (self._pieces or self.disconnected or self.has_ended):
            if not self._changed:
                self._changed = asyncio.Event()
                self._invite_body()
            self.flow.resume_reading()
            self._changed.clear()
            await self._changed.wait()
        if self.disconnected or self.has_ended:
            return {"type": "http.disconnect"}
        body = b"".join(self._pieces)
        self._pieces, self._unread_bytes = [], 0
        return {"type": "http.request", "body": body, "more_body": self.more_body}

    async def send(self, message: Message) -> None:
        """Serve as ASGI's `send`. `Downstream` relies on it to wait only if writing is paused."""
        if self.flow.write_paused:
            await self.flow.drain()
        if self.has_begun:
            self.write(message.get("body", b""), not message.get("more_body"))
            return
        status, fields = message["status"], [(b"date", self.date), *message["headers"]]
        named = dict(fields)
        if status in (204, 304) or self.scope["method"] == "HEAD":
            self._missing_bytes = 0
        elif length := named.get(b"content-length"):
            self._missing_bytes = int(length)
        else:
            fields.append((b"transfer-encoding", b"chunked"))
        if b"close" in named.get(b"connection", b""):
            self.keep_alive = False
        elif not self.keep_alive:
            fields.append((b"connection", b"close"))
        self._head, self.has_begun = reply_head(status, fields), True

    def write(self, body: bytes, is_last: bool) -> None:
        if self._missing_bytes is None:
            data = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            if is_last:
                data += b"0\r\n\r\n"
        else:
            data = body[: self._missing_bytes]
            self._missing_bytes -= len(data)
        if self._head:
            data, self._head = self._head + data, b""
        if not (self.has_ended or self.disconnected or self.transport.is_closing()):
            self.transport.write(data)
        if is_last:
            self.has_ended = True
            self._pieces.clear()
            self._announce()

    def _announce(self) -> None:
        if self._changed:
            self._changed.set()

    def _invite_body(self) -> None:
        is_awaited = headers.value(self.scope["headers"], b"expect").lower() == b"100-continue"
        if is_awaited and self.more_body and not (self.has_begun or self.transport.is_closing()):
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def reply_head(status: int, fields: Headers) -> bytes:
    lines = b"\r\n".join(map(b": ".join, fields))
    # A line break inside a value would let that value add headers of its own.
    if len(lines) - len(lines.translate(None, _CONTROL_BYTES)) != 2 * (len(fields) - 1):
        raise ValueError("A header of the reply holds a control character.")
    return b"HTTP/1.1 %d %b\r\n%b\r\n\r\n" % (status, _PHRASES.get(status, b""), lines)
