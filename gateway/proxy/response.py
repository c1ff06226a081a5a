"""Carries one worker's reply to the client.

Nothing is sent until the reply has proved itself, with a first event or its whole body. Until
then another worker can take over, and the client never knows.
"""

from collections.abc import Callable

from starlette.types import Send

from engines.workers.watchdog import Activity
from gateway.errors import RequestError
from gateway.proxy import headers, sse
from gateway.proxy.upstream import Connection, Headers, UpstreamError
from gateway.proxy.usage import find_usage
from gateway.routing.ticket import Usage

MAX_HELD_BYTES = 16 << 20  # a longer body is passed on as it comes
_ENGINE_FAULTS = (500, 502, 503, 504)


class WorkerResponse:
    def __init__(self, reply: Connection, activity: Activity) -> None:
        self.status = reply.status
        self.opening = b""
        self.begun = False
        self._reply = reply
        self._activity = activity
        self._ended = False
        self._latest = self._before_latest = b""  # the last events that held data
        is_stream = headers.value(reply.headers, b"content-type").startswith(b"text/event-stream")
        readable = headers.value(reply.headers, b"content-encoding") in (b"", b"identity")
        self._is_stream = is_stream and reply.status == 200
        self._framer = sse.Framer() if self._is_stream and readable else None

    @property
    def blames_engine(self) -> bool:
        if self._framer:
            return sse.opens_with_crash(self.opening)
        return self.status in _ENGINE_FAULTS

    @property
    def is_whole(self) -> bool:
        return self._ended

    @property
    def usage(self) -> Usage | None:
        if not self._ended or self.status != 200:
            return None
        return find_usage(self._before_latest + self._latest if self._framer else self.opening)

    async def open(self, on_output: Callable[[bytes], None]) -> None:
        """Read as far as can still be taken back."""
        if self._is_stream:
            self.opening = await self._next()
            while self._framer and self.opening and not sse.has_data(self.opening):
                if self.opening.startswith(b":"):
                    break  # a keep-alive is meant for the proxies on the way, and can't wait
                self.opening = await self._next()
        if not self._is_stream or self.blames_engine:
            pieces, size = [self.opening], 0
            while size <= MAX_HELD_BYTES and (piece := await self._next()):
                pieces.append(piece)
                size += len(piece)
            self.opening = b"".join(pieces)
        if self.status < 300 and not self.blames_engine:
            on_output(self.opening)

    async def send(self, send: Send, extra: Headers) -> None:
        head = headers.to_client(self._reply.headers) + extra
        if self._is_stream:
            head.append((b"x-accel-buffering", b"no"))
        elif self._ended and self.status not in (204, 304):
            head.append((b"content-length", b"%d" % len(self.opening)))
        self.begun = True
        await send({"type": "http.response.start", "status": self.status, "headers": head})
        body = self.opening
        while not self._ended:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            body = await self._next()
        await send({"type": "http.response.body", "body": body})

    def terminal_event(self, dialect: sse.Dialect, error: RequestError) -> bytes | None:
        """What ends a reply that broke after it began; None if only a cut connection can say so."""
        if not self._framer:
            return None
        if sse.is_final(self._latest):
            return b""
        return sse.error_event(dialect, error, self._latest)

    async def _next(self) -> bytes:
        """The next whole events, or the next bytes of any other body; b"" at the end."""
        while not self._ended and (chunk := await self._reply.read()):
            if not self._framer:
                return chunk
            if whole := self._framer.feed(chunk):
                if b"data:" in whole:
                    self._before_latest, self._latest = self._latest, whole
                    self._activity.output += 1
                return whole
        if self._ended or not self._framer:
            self._ended = True
            return b""
        rest = self._framer.rest
        if not (sse.is_final(self._latest) or sse.is_final(rest)):
            raise UpstreamError("its stream ended early")
        self._ended = True
        return rest
