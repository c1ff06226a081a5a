"""Keeps track of the answer that a client has been sent, and keeps a silent stream alive.

The answer outlasts each attempt on a worker. A heartbeat can begin it before any worker has
replied, and a second worker can finish what the first began.
"""

import asyncio
import zlib
from collections.abc import Iterator
from time import monotonic

from msgspec import Struct, field

from gateway.errors import RequestError
from gateway.http import headers, sse
from gateway.http.downstream import Downstream
from gateway.http.headers import Headers
from gateway.relay.meter import Meter

# This is well under the 60 s of silence after which nginx and most load balancers cut a stream.
DEFAULT_HEARTBEAT_SECONDS = 15
HEARTBEAT = b": keep-alive\n\n"
# nginx would otherwise hold a stream's events back until its buffer is full.
UNBUFFERED = (b"x-accel-buffering", b"no")
BATCH_BYTES = 32 << 10
# A stream whose compressed events exceed this, at over 100,000 tokens, can no longer be continued.
MAX_COMPRESSED_BYTES = 4 << 20

_EVENT_STREAM = (b"content-type", b"text/event-stream; charset=utf-8")
_NO_CHECKSUM = -zlib.MAX_WBITS


class Transcript(Struct):
    """Keeps a stream's events, in case it must be continued.

    Almost no stream breaks, so nothing is parsed until one does. Events repeat most of their bytes,
    and compressing them in batches costs less CPU time than extracting their text would.
    """

    # The worker failed among its closing events, such as `content_block_stop`, so the text is
    # whole.
    was_closing: bool = False
    _recent: bytearray = field(default_factory=bytearray)
    _batches: list[bytes] = []
    _compressed_bytes: int = 0

    @property
    def is_complete(self) -> bool:
        return self._compressed_bytes <= MAX_COMPRESSED_BYTES

    def add(self, events: bytes) -> None:
        self._recent += events
        if len(self._recent) > BATCH_BYTES:
            if self.is_complete:
                # These settings take a third of the time of zlib.compress at its lowest level.
                compressor = zlib.compressobj(level=1, wbits=_NO_CHECKSUM, memLevel=3)
                self._batches.append(compressor.compress(self._recent) + compressor.flush())
                self._compressed_bytes += len(self._batches[-1])
            else:
                self._batches.clear()
            self._recent.clear()

    def batches(self) -> Iterator[bytes]:
        """Yield all the events in order. Each batch holds whole events."""
        for batch in self._batches:
            yield zlib.decompress(batch, _NO_CHECKSUM)
        yield bytes(self._recent)


class Answer(Struct):
    client: Downstream
    meter: Meter
    transcript: Transcript | None
    _heartbeat_seconds: float | None
    # The reply is a stream of uncompressed events, to which the gateway can add its own.
    takes_events: bool = False
    # These are the last events with data that the client was sent.
    last_events: bytes = b""
    # These are the first worker's first bytes, which hold the id that the client knows the answer
    # by.
    opening: bytes = b""
    _written_at: float = 0.0
    _heartbeat: asyncio.TimerHandle | None = None

    @property
    def has_output(self) -> bool:
        """Return whether the client has part of an answer, so that it can't be sent a new one."""
        return bool(self.last_events) or not (self.client.status is None or self.takes_events)

    @property
    def has_final_event(self) -> bool:
        return sse.is_final(self.last_events)

    def expect_stream(self) -> None:
        """Start heartbeats before a worker has replied, if a proxy might cut a silent connection.

        Without a proxy or a heartbeat setting they start later, as the first one forces status 200.
        """
        if self._heartbeat_seconds or any(map(self.client.header, headers.FORWARDING)):
            self._start_heartbeats()

    def begin_events(self, head: Headers) -> None:
        """Send the head of a stream of events, unless one has been sent already."""
        self._start_heartbeats()
        if not self.takes_events:
            self.takes_events = True
            self.client.begin(200, [*head, UNBUFFERED])

    def add_events(self, with_counts: bytes) -> bool:
        """Send a worker's events, and return whether they held any data."""
        events = self.meter.read_events(with_counts)
        if has_data := events.find(b"data:") >= 0:
            self.add_data(events, with_counts)
        elif events:
            self._written_at = monotonic()
            self.client.write(events)
        return has_data

    def add_data(self, events: bytes, with_counts: bytes) -> None:
        """Send `events`. `with_counts` is the same events with the token counts still in them."""
        self.last_events, self._written_at = events, monotonic()
        self.client.write(events)
        if self.transcript:
            self.transcript.add(with_counts)

    def end_events(self, with_counts: bytes) -> None:
        self.stop_heartbeats()
        self.client.write(self.meter.read_events(with_counts), is_last=True)

    def end_with_error(self, dialect: sse.Dialect, error: RequestError) -> None:
        """End a reply that has begun, and can therefore no longer be given an error status."""
        # A reply that can't take an error event is left unfinished, so the server disconnects.
        if self.takes_events:
            event = sse.error_event(dialect, error, self.last_events)
            self.end_events(b"" if self.has_final_event else event)

    def stop_heartbeats(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
            self._heartbeat = None

    def _start_heartbeats(self) -> None:
        self._written_at = monotonic()
        if not self._heartbeat:
            self._beat_if_silent()

    def _beat_if_silent(self) -> None:
        # The timer is not reset for each event, because that would cost CPU time on every token.
        seconds = self._heartbeat_seconds or DEFAULT_HEARTBEAT_SECONDS
        if self._heartbeat and monotonic() >= self._written_at + seconds:
            self.begin_events([_EVENT_STREAM])
            self.client.write(HEARTBEAT)
        wait_seconds = self._written_at + seconds - monotonic()
        self._heartbeat = asyncio.get_running_loop().call_later(wait_seconds, self._beat_if_silent)
