"""Follows a stream's token counts, and takes out those that its client did not ask for.

Quotes inside a JSON string are escaped, so generated text can't imitate the `usage` key.
"""

import math
import re
from time import monotonic

from msgspec import Struct

from gateway.http import sse
from gateway.request.parse import HiddenCounts
from gateway.scheduler.estimates import Usage
from gateway.usage.record import HAS_USAGE, find_usage

_SILENT_SECONDS = 1
_FINISH = re.compile(rb'"finish_reason": ?"')
_FINGERPRINT = re.compile(rb', ?"system_fingerprint": ?"[^"\\]*"')
_USAGE_FIELD = re.compile(rb', ?"usage": ?\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}')
_RUNNING_COUNTS = b',"usage":{'
_EVENT_END = b"}\n\n"
# With a reasoning parser, `usage` ends with a nested object, and so with one more brace.
_AFTER_COUNTS = (_EVENT_END, b"}" + _EVENT_END)
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')


class Meter(Struct):
    """Follows one answer's token counts, through all the workers that have a part in it."""

    _hidden: HiddenCounts
    _latest_with_usage: bytes = b""
    _deltas: int = 0
    _read_at: float = math.inf

    def new_framer(self) -> sse.Framer:
        """Return a framer that cuts one worker's stream into whole events for `read_events`."""
        return FingerprintFramer() if self._hidden is HiddenCounts.ALL else sse.Framer()

    def read_body(self, ending: bytes) -> None:
        self._latest_with_usage = ending

    def read_delta(self, chunk: bytes) -> bytes | None:
        """If the bytes are exactly one mid-answer delta, return it without `usage`, or else None.

        This is the fast path. Nearly every read of a chat's stream is one such event.
        """
        before, has_counts, counts = chunk.partition(_RUNNING_COUNTS)
        if has_counts:
            is_whole = counts.partition(b"}")[2] in _AFTER_COUNTS
        else:
            before = chunk.removesuffix(_EVENT_END)
            is_whole = len(before) < len(chunk) and before.find(b'"usage"') < 0
        if (
            self._hidden is HiddenCounts.NONE
            or not (is_whole and before.endswith(b"}]"))
            or before.rfind(b'"finish_reason":null') < 0
            or before.find(b"\n") >= 0
        ):
            return None
        self._deltas += 1
        self._read_at = monotonic()
        if has_counts:
            self._latest_with_usage = chunk
        return before + _EVENT_END

    def read_events(self, events: bytes) -> bytes:
        """Take whole events, and return them without the counts that the client did not ask for."""
        self._read_at = monotonic()
        # Count "delta" fields, or in /v1/completions "text" fields. The test for "choices" keeps
        # out the first event of /v1/responses, which has a "text" field too.
        is_chunk = b'"choices":' in events
        self._deltas += events.count(b'"delta":') or is_chunk * events.count(b'"text":')
        if not HAS_USAGE.search(events):
            return events
        self._latest_with_usage = events
        if self._hidden is HiddenCounts.NONE:
            return events
        if _NO_CHOICES.search(events):
            return b"".join(map(self._as_shown, sse.split(events)))
        return _USAGE_FIELD.sub(b"", events)

    @property
    def has_fallen_silent(self) -> bool:
        """Return whether no event has come lately, as when a stream hides the model's reasoning."""
        return monotonic() - self._read_at > _SILENT_SECONDS

    @property
    def reported(self) -> Usage | None:
        return find_usage(self._latest_with_usage)

    def estimate(self, prompt_tokens: int) -> Usage:
        """Return the counts of an answer that lacks final ones. `prompt_tokens` is a guess."""
        reported = self.reported or Usage(prompt_tokens, 0, None)
        output_tokens = reported.output_tokens
        # Each delta holds at least a token, except a chat's first, which has only the role. So use
        # their number if the stream reported no tokens, or too few, as it can when `n` is above 1.
        if not output_tokens or self._deltas > output_tokens + 1:
            output_tokens = self._deltas
        return Usage(reported.prompt_tokens, output_tokens, reported.cached_tokens)

    def _as_shown(self, event: bytes) -> bytes:
        if not (_NO_CHOICES.search(event) and HAS_USAGE.search(event)):
            return _USAGE_FIELD.sub(b"", event)
        return b"" if self._hidden is HiddenCounts.ALL else event


class FingerprintFramer(sse.Framer):
    """Keeps `system_fingerprint` in a stream whose token counts only the gateway has asked for.

    vLLM puts that field in the last chunk, which is now the `usage` chunk that the client does not
    get. So the chunk with `finish_reason` is held back, and the field is copied into it.
    """

    def feed(self, chunk: bytes) -> bytes:
        events = super().feed(chunk)
        if not _FINISH.search(events):
            return events
        *earlier, last = sse.split(events)
        if _FINISH.search(last):
            self.held[:0] = last
            return b"".join(earlier)
        if fingerprint := _FINGERPRINT.search(events):
            return b"".join(_stamped(event, fingerprint[0]) for event in (*earlier, last))
        return events


def _stamped(event: bytes, fingerprint: bytes) -> bytes:
    if not _FINISH.search(event) or b'"system_fingerprint"' in event:
        return event
    fields, brace, ending = event.rpartition(b"}")
    return fields + fingerprint + brace + ending
