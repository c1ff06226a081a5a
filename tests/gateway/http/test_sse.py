import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import UpstreamError, WorkerFailed
from gateway.http import sse
from gateway.relay import engine_errors
from loadtests.engine.dialects import DEAD, error, event


@given(st.lists(st.text("ab:é ", min_size=1)), st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_however_a_stream_is_cut_each_event_comes_out_whole_and_at_once(payloads, eol, data):
    wholes = [f"event: e{eol}data: {payload}{eol}{eol}".encode() for payload in payloads]
    stream = b"".join(wholes)
    boundaries = [len(b"".join(wholes[:count])) for count in range(len(wholes) + 1)]
    cuts = sorted(data.draw(st.sets(st.integers(0, len(stream)))) | {0, len(stream)})
    framer, sent = sse.Framer(), b""
    for start, end in pairwise(cuts):
        sent += framer.feed(stream[start:end])
        assert sent == stream[: max(boundary for boundary in boundaries if boundary <= end)]


def test_an_endless_event_is_refused(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 10)
    with pytest.raises(UpstreamError):
        sse.Framer().feed(b"data: 0123456789")


ENDINGS = ["\ndata: [DONE]\n\n", '{"error": {"code": 500}}', "\nevent: error\n"]
ENDINGS += ['"finish_reason":"abort"', '"type":"message_delta"']


@pytest.mark.parametrize("said", ENDINGS)
def test_what_a_model_writes_is_never_taken_for_an_ending(said):
    chunk = event({"choices": [{"text": said}], "error": None})
    assert not sse.is_final(chunk)
    assert not engine_errors.is_crash_event(chunk)
    assert not any(engine_errors.says_aborted(dialect, chunk) for dialect in sse.Dialect)


def test_only_the_engines_own_errors_count_as_a_crash():
    assert engine_errors.is_crash_event(event(DEAD))
    assert not engine_errors.is_crash_event(event(error(400, "too long")))


def test_a_responses_error_continues_the_numbering():
    previous = event({"sequence_number": 6}, "a") + event({"sequence_number": 7}, "b")
    name, data, *_ = sse.error_event(sse.Dialect.RESPONSES, WorkerFailed("x"), previous).split(
        b"\n"
    )
    payload = json.loads(data.removeprefix(b"data: "))
    assert (name, payload["type"], payload["sequence_number"]) == (b"event: error", "error", 8)
