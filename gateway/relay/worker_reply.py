"""Reads one worker's reply, and passes it on to the client.

Nothing is passed on until the reply's opening has arrived, which is a stream's first event or any
other reply's whole body. Until then another worker can take over, and the client never knows.
"""

from engines.lifecycle.worker import Worker
from gateway.errors import BadRequest, RequestError, UpstreamError, WorkerFailed
from gateway.http import headers, sse
from gateway.http.budget import MemoryClaim
from gateway.http.sse import Dialect
from gateway.http.upstream import WorkerConnection
from gateway.relay.answer import UNBUFFERED, Answer
from gateway.relay.continuation.splice import Splice
from gateway.relay.engine_errors import (
    FAULT_STATUSES,
    error_in,
    is_crash_event,
    says_aborted,
    was_aborted,
)
from gateway.request.relayed_routes import Route

# A reply that is longer than this is passed on as it arrives, and can no longer fail over.
MAX_HELD_BYTES = 16 << 20
# A reply is held back up to this size even if the memory budget is full.
_ALWAYS_HELD_BYTES = 64 << 10
# A reply's token counts are within this many bytes of its end.
_ENDING_BYTES = 16 << 10
_ABORTED = "it aborted the request"


class EngineError(UpstreamError):
    """The engine reported its failure, in words that the client gets if no worker does better."""


class WorkerReply:
    """A reply that is passed on as plain bytes."""

    opening = b""
    # If the reply is no answer, such as a 400, this says so. The request or the worker may be at
    # fault.
    refusal: str | None = None
    _is_whole = False

    def __init__(
        self, connection: WorkerConnection, worker: Worker, route: Route, answer: Answer
    ) -> None:
        self.status = connection.status
        listed = connection.header(b"connection")
        self.head = headers.without(headers.NOT_TO_CLIENT, connection.headers, listed)
        self._content_type = connection.header(b"content-type", b"")
        self._connection = connection
        self._worker = worker
        self._route = route
        self._answer = answer

    async def read_opening(self, claim: MemoryClaim) -> None:
        """Raise UpstreamError if the opening shows that the engine has failed."""
        pieces = [await self._read()]
        size, is_stream = len(pieces[0]), _is_stream(self._connection)
        while not (self._is_whole or is_stream) and size <= MAX_HELD_BYTES:
            pieces.append(piece := await self._read())
            if (size := size + len(piece)) > _ALWAYS_HELD_BYTES:
                if not claim.has_room(len(piece)):
                    break
                claim.add(len(piece))
        self.opening = b"".join(pieces)
        if self._is_whole:
            self._check_whole_body()
        if self._route.hides_aborts and self.status == 200 and not is_stream:
            await self._ask_if_aborted(self.opening)

    async def pass_on(self) -> None:
        """Send the client the opening, and then the rest of the reply as it arrives."""
        body, client, dialect = self.opening, self._answer.client, self._route.dialect
        if client.status is not None:
            raise self._as_error()
        self._answer.stop_heartbeats()
        if not self._is_whole:
            self.head.append(UNBUFFERED)
        elif self.status not in (204, 304):
            self.head.append((b"content-length", b"%d" % len(body)))
        client.begin(self.status, self.head)
        ending = body
        while not self._is_whole:
            client.write(body)
            if client.is_full:
                await client.flush()
            body = await self._read()
            ending = ending[-_ENDING_BYTES:] + body
            # On /v1/messages an abort shows only as a missing `stop_reason`, so check at the end.
            is_judged = self._is_whole or dialect is Dialect.OPENAI
            if is_judged and says_aborted(dialect, self.opening[:_ENDING_BYTES] + ending):
                raise UpstreamError(_ABORTED)
        self._answer.meter.read_body(ending)
        client.write(body, is_last=True)

    async def _read(self) -> bytes:
        piece = await self._connection.read()
        self._is_whole = self._connection.is_complete
        return piece

    def _check_whole_body(self) -> None:
        if self.status == 200:
            if says_aborted(self._route.dialect, self.opening):
                raise UpstreamError(_ABORTED)
            if not self.opening or self._content_type.startswith(b"text/html"):
                self.refusal = "it sent an empty reply or a web page"
        elif self.status in FAULT_STATUSES:
            raise EngineError(f"it reported an error of its own (HTTP {self.status})")
        elif self.status >= 300:
            self.refusal = f"it answered HTTP {self.status}"

    async def _ask_if_aborted(self, reply: bytes) -> None:
        if await was_aborted(self._worker.client, reply):
            raise UpstreamError(_ABORTED)

    def _as_error(self) -> RequestError:
        """Turn this reply into an error event, since the client has been sent status 200."""
        message = error_in(self.opening).get("message")
        if not isinstance(message, str):
            message = (
                f"The engine answered with HTTP {self.status}, and not with a stream of events."
            )
        return BadRequest(message) if 400 <= self.status < 500 else WorkerFailed(message)


class EventStream(WorkerReply):
    """A stream that is passed on in whole events, so that it can be continued if it breaks."""

    # The engine said in this event that it failed. The events before it are passed on.
    _failure_event = b""

    def __init__(
        self,
        connection: WorkerConnection,
        worker: Worker,
        route: Route,
        answer: Answer,
        splice: Splice | None,
    ) -> None:
        """If this reply continues another worker's, `splice` rewrites its events."""
        super().__init__(connection, worker, route, answer)
        self._splice = splice
        # All streams but OpenAI's chunks have closing events, such as `content_block_stop`.
        has_closings = route.hides_aborts or route.dialect is not Dialect.OPENAI
        self._framer = sse.ClosingFramer() if has_closings else answer.meter.new_framer()

    async def read_opening(self, claim: MemoryClaim) -> None:
        while not (self.opening or self._is_whole):
            self.opening = await self._next_events(passes_on=False)

    async def pass_on(self) -> None:
        answer, events = self._answer, self.opening
        answer.begin_events(self.head)
        try:
            while not self._is_whole:
                self._worker.activity.outputs += answer.add_events(events)
                if answer.client.is_full:
                    await answer.client.flush()
                events = await self._next_events(passes_on=True)
        except UpstreamError:
            if answer.transcript and not self._failure_event:
                answer.transcript.was_closing = self._framer.is_closing
            raise
        answer.end_events(events)

    def _pass_on_at_once(self) -> bool:
        """Pass on what the socket has just read. Return False if the request's task must wake."""
        answer, framer, chunk = self._answer, self._framer, self._connection.take()
        if not (framer.held or self._splice) and (delta := answer.meter.read_delta(chunk)):
            self._worker.activity.outputs += 1
            answer.add_data(delta, chunk)
            return not answer.client.is_full
        self._worker.activity.outputs += answer.add_events(self._events_in(chunk))
        return not (self._failure_event or framer.ending or answer.client.is_full)

    async def _next_events(self, *, passes_on: bool) -> bytes:
        """Wait for more events, and return them.

        With `passes_on`, plain events go to the client from the socket's callback, and this returns
        only at a failure, at the end, or when the client has fallen behind.
        """
        connection, framer = self._connection, self._framer
        if not (connection.has_news or self._failure_event or framer.ending):
            await connection.data_arrived(self._pass_on_at_once if passes_on else None)
        if self._failure_event:
            raise self._reported_failure()
        if ending := framer.ending:
            await self._check_ending(ending)
            framer.ending = b""
            return self._spliced(ending)
        if connection.is_complete and not connection.has_body:
            rest = bytes(framer.held)
            if not (self._answer.has_final_event or sse.is_final(rest)):
                raise UpstreamError("its stream ended early")
            self._is_whole = True
            return self._spliced(rest)
        return self._events_in(connection.take())

    def _events_in(self, chunk: bytes) -> bytes:
        """Return the events that these bytes complete, up to any report of the engine's failure."""
        events = self._framer.feed(chunk)
        # These two searches rule out nearly every event, much faster than parsing it would.
        if events.find(b'"error"') >= 0 or events.find(b'"abort"') >= 0:
            events = self._cut_at_failure(events)
        return self._spliced(events)

    def _spliced(self, events: bytes) -> bytes:
        return self._splice.rewrite(events) if self._splice else events

    def _cut_at_failure(self, events: bytes) -> bytes:
        dialect, length = self._route.dialect, 0
        for event in sse.split(events):
            is_abort = dialect is Dialect.OPENAI and says_aborted(dialect, event)
            if is_abort or is_crash_event(event):
                self._failure_event = event
                break
            length += len(event)
        return events[:length]

    async def _check_ending(self, ending: bytes) -> None:
        """Raise UpstreamError unless the events that end the stream may go to the client."""
        final = next(filter(sse.is_final, sse.split(ending)))
        if is_crash_event(final):
            self._failure_event = final
            raise self._reported_failure()
        if says_aborted(self._route.dialect, ending):
            raise UpstreamError(_ABORTED)
        if self._route.hides_aborts and not self._answer.has_final_event:
            await self._ask_if_aborted(sse.data_of(final))

    def _reported_failure(self) -> UpstreamError:
        if not is_crash_event(self._failure_event):
            return UpstreamError(_ABORTED)
        # If no other worker succeeds, the client is sent this reply: the engine's error event.
        self._is_whole = True
        self.opening = self._failure_event + sse.DONE * (self._route.dialect is Dialect.OPENAI)
        return EngineError("its stream reported an error of its own")


def reply_on(
    connection: WorkerConnection,
    worker: Worker,
    route: Route,
    answer: Answer,
    splice: Splice | None,
) -> WorkerReply:
    if _is_stream(connection) and connection.header(b"content-encoding") in (None, b"identity"):
        return EventStream(connection, worker, route, answer, splice)
    return WorkerReply(connection, worker, route, answer)


def _is_stream(connection: WorkerConnection) -> bool:
    content_type = connection.header(b"content-type", b"")
    return content_type.startswith(b"text/event-stream") and connection.status == 200
