"""Finds the ends of server-sent events, and knows how each API ends a stream.

An SSE library would decode every event and encode it again. The gateway only needs to know where
events end, and passes on the engine's own bytes.
"""

import json
import re
from enum import Enum, auto
from itertools import pairwise

from gateway.errors import RequestError, UpstreamError

MAX_EVENT_BYTES = 64 << 20
DONE = b"data: [DONE]\n\n"

_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_BLANK_LINE = re.compile(b"|".join(_BLANK_LINES))
_FINAL = re.compile(
    rb'^(data: ?(\[DONE\]|\{\s*"(error"|object": ?"error"))'
    rb"|event: ?(error|message_stop|response\.(completed|incomplete|failed|cancelled))\b)",
    re.MULTILINE,
)
_CLOSING = re.compile(
    rb"event: ?(content_block_stop|message_delta|message-end|response\.[\w.]+\.done)\b"
)
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


class Dialect(Enum):
    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()


class Framer:
    """Passes on only whole events, so that an error event can follow if the stream breaks."""

    # Only a ClosingFramer sets this. It holds the stream's final events, which must be checked for
    # an abort before the client gets them.
    ending = b""

    def __init__(self) -> None:
        # This is the start of an event whose end has not arrived.
        self.held = bytearray()

    @property
    def is_closing(self) -> bool:
        """Return whether an event such as `content_block_stop`, or the final one, is held back."""
        return bool(self.ending or _CLOSING.match(self.held))

    def feed(self, chunk: bytes) -> bytes:
        """Take the stream's next bytes, and return the events that they complete, if any."""
        if not self.held and chunk.endswith(b"\n\n"):
            return chunk
        start = max(0, len(self.held) - 2)
        self.held += chunk
        found = ((self.held.rfind(blank, start), len(blank)) for blank in _BLANK_LINES)
        end = max((at + length for at, length in found if at >= 0), default=0)
        events = bytes(self.held[:end])
        del self.held[:end]
        if len(self.held) > MAX_EVENT_BYTES:
            raise UpstreamError(f"it sent an event of over {MAX_EVENT_BYTES} bytes")
        return events


class ClosingFramer(Framer):
    """Holds back events such as `content_block_stop`, until more of the answer follows.

    vLLM closes the open text or tool call even when it aborts or crashes. A client would take a
    cut-off tool call for a whole one, and no other worker could add to a closed message.
    """

    def feed(self, chunk: bytes) -> bytes:
        events = super().feed(chunk)
        if not (_CLOSING.search(events) or is_final(events)):
            return events
        length = passed = 0
        for event in split(events):
            if is_final(event):
                self.ending = events[passed:]
                break
            length += len(event)
            if not _CLOSING.search(event):
                passed = length
        else:
            self.held[:0] = events[passed:]
        return events[:passed]


def split(events: bytes) -> list[bytes]:
    """Cut whole events apart. Joining the pieces gives the same bytes."""
    ends = [match.end() for match in _BLANK_LINE.finditer(events)]
    return [events[start:end] for start, end in pairwise([0, *ends, len(events)]) if start < end]


def data_of(event: bytes) -> bytes:
    lines = (line[5:] for line in event.splitlines() if line.startswith(b"data:"))
    return b"\n".join(line.removeprefix(b" ") for line in lines)


def is_final(events: bytes) -> bool:
    """Return whether one of these events tells the client that the stream has ended."""
    return _FINAL.search(events) is not None


def error_event(dialect: Dialect, error: RequestError, previous: bytes) -> bytes:
    """Make an event that the API's SDK raises as an error. `previous` is the last event sent."""
    described = error.describe()
    if dialect is Dialect.OPENAI:
        return b"data: %b\n\n" % json.dumps({"error": described}).encode()
    payload: dict[str, object] = {"type": "error"}
    if dialect is Dialect.ANTHROPIC:
        kind = "invalid_request_error" if error.status < 500 else "api_error"
        payload["error"] = {"type": kind, "message": str(error)}
    else:
        earlier_numbers = _SEQUENCE_NUMBER.findall(previous)
        number = int(earlier_numbers[-1]) + 1 if earlier_numbers else 0
        payload = {**described, **payload, "sequence_number": number, "error": described}
    return b"event: error\ndata: %b\n\n" % json.dumps(payload).encode()
