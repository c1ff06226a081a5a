"""Reads one worker's reply, and writes it to the client.

Nothing is sent until the reply's first event or its whole body has arrived. Until then another
worker can take over, and the client never knows.
"""

from starlette.types import Send

from engines.workers.activity import Activity
from gateway.errors import RequestError
from gateway.proxy import headers, sse
from gateway.proxy.upstream import Connection, Headers, UpstreamError
from gateway.proxy.usage import find_usage
from gateway.routing.ticket import Usage

# A reply that is longer than this is passed on as it arrives, and can no longer fail over.
MAX_HELD_BYTES = 16 << 20
_ENGINE_FAULT_STATUSES = (500, 502, 503, 504)


class WorkerResponse:
    def __init__(self, connection: Connection, activity: Activity) -> None:
        self.status = connection.status
        # The opening is the part of the reply that is read before anything goes to the client.
        self.opening = b""
        self.has_begun = False
        self.is_whole = False
        self._connection = connection
        self._activity = activity
        # A stream's token usage is in one of the last two reads that held data, so both are kept.
        self._latest = self._before_latest = b""
        content_type = headers.value(connection.headers, b"content-type")
        is_plain = headers.value(connection.headers, b"content-encoding") in (b"", b"identity")
        self._is_stream = content_type.startswith(b"text/event-stream") and self.status == 200
        self._framer = sse.Framer() if self._is_stream and is_plain else None

    @property
    def is_engine_fault(self) -> bool:
        """Return whether the reply reports a failure of the engine, and not of the request."""
        if self._framer:
            return sse.opens_with_crash(self.opening)
        return self.status in _ENGINE_FAULT_STATUSES

    @property
    def usage(self) -> Usage | None:
        if not self.is_whole or self.status != 200:
            return None
        return find_usage(self._before_latest + self._latest if self._framer else self.opening)

    async def read_opening(self) -> None:
        """Read a stream's first event with data, or the whole body of any other reply."""
        if self._is_stream:
            self.opening = await self._read()
            while self._framer and self.opening and not sse.has_data(self.opening):
                # A keep-alive comment must reach the proxies in front of the gateway at once.
                if self.opening.startswith(b":"):
                    break
                self.opening = await self._read()
        if not self._is_stream or self.is_engine_fault:
            pieces = [self.opening]
            size = 0
            while size <= MAX_HELD_BYTES and (piece := await self._read()):
                pieces.append(piece)
                size += len(piece)
            self.opening = b"".join(pieces)

    async def send(self, send: Send, extra_headers: Headers) -> None:
        """Send the client what has been read of the reply, and then the rest as it arrives."""
        head = headers.to_client(self._connection.headers) + extra_headers
        if self._is_stream:
            head.append((b"x-accel-buffering", b"no"))
        elif self.is_whole and self.status not in (204, 304):
            head.append((b"content-length", b"%d" % len(self.opening)))
        self.has_begun = True
        await send({"type": "http.response.start", "status": self.status, "headers": head})
        body = self.opening
        while not self.is_whole:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            body = await self._read()
        await send({"type": "http.response.body", "body": body})

    def terminal_event(self, dialect: sse.Dialect, error: RequestError) -> bytes | None:
        """Return the bytes that end a stream that broke, or None if the reply is not a stream."""
        if not self._framer:
            return None
        if sse.is_final(self._latest):
            return b""
        return sse.error_event(dialect, error, self._latest)

    async def _read(self) -> bytes:
        """Return a stream's next whole events, or any other body's next bytes; b"" at the end."""
        while not self.is_whole and (chunk := await self._connection.read()):
            if not self._framer:
                return chunk
            if events := self._framer.feed(chunk):
                if b"data:" in events:
                    self._before_latest, self._latest = self._latest, events
                    self._activity.outputs += 1
                return events
        if self.is_whole or not self._framer:
            self.is_whole = True
            return b""
        rest = self._framer.rest
        if not (sse.is_final(self._latest) or sse.is_final(rest)):
            raise UpstreamError("its stream ended early")
        self.is_whole = True
        return rest
