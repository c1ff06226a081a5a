import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.relay.meter import Meter
from gateway.request.parse import HiddenCounts

TEXTS = st.sampled_from(["a", "\n\n", '}],"usage":{"prompt_tokens":9}}', '"choices":[]'])


@given(
    st.lists(st.tuples(TEXTS, st.booleans()), min_size=1),
    st.sampled_from([(",", ":"), (", ", ": ")]),
    st.sampled_from(HiddenCounts),
    st.booleans(),
    st.sampled_from([{}, {"completion_tokens_details": {"reasoning_tokens": 1}}]),
)
def test_only_the_counts_are_taken_out_however_events_are_grouped(
    steps, separators, hidden, ends, details
):
    def event(**fields):
        return f"data: {json.dumps({'id': 'a', **fields}, separators=separators)}\n\n".encode()

    meter, shown, expected, unread = Meter(hidden), b"", b"", b""
    for count, (text, is_read) in enumerate(steps, 1):
        choices = [{"delta": {"content": text}, "finish_reason": None}]
        usage = {"prompt_tokens": 7, "completion_tokens": count} | details
        unread += (whole := event(choices=choices, usage=usage))
        expected += whole if hidden is HiddenCounts.NONE else event(choices=choices)
        if is_read:
            shown, unread = shown + (meter.read_delta(unread) or meter.read_events(unread)), b""
    if ends:
        unread += (last := event(choices=[], usage=usage))
        expected += b"" if hidden is HiddenCounts.ALL else last
    assert shown + meter.read_events(unread) == expected
    counted = meter.estimate(prompt_tokens=99)
    assert (counted.prompt_tokens, counted.output_tokens) == (7, len(steps))


def test_a_reasoning_models_delta_needs_no_regex(monkeypatch):
    monkeypatch.delattr("gateway.relay.meter.HAS_USAGE")
    delta = b'data: {"choices":[{"delta":{},"finish_reason":null}]'
    counts = b',"usage":{"prompt_tokens":7,"completion_tokens_details":{"reasoning_tokens":1}}'
    assert Meter(HiddenCounts.ALL).read_delta(delta + counts + b"}\n\n") == delta + b"}\n\n"


@given(st.lists(st.integers(0, 500)), st.sampled_from([{}, {"system_fingerprint": "vllm-1"}]))
def test_a_client_that_asked_for_no_counts_gets_the_engines_fingerprint(cuts, fingerprint):
    def stream(*chunks):
        events = [json.dumps(chunk, separators=(",", ":")) for chunk in chunks]
        return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()

    first = {"choices": [{"delta": {"content": '"finish_reason":"stop"'}, "finish_reason": None}]}
    last = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    counts = {"usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    sent = stream(first | counts, last | counts, {"choices": []} | counts | fingerprint)
    meter = Meter(HiddenCounts.ALL)
    framer = meter.new_framer()
    pieces = (sent[start:end] for start, end in pairwise([0, *sorted(cuts), None]))
    shown = b"".join(meter.read_events(framer.feed(piece)) for piece in pieces)
    assert shown == stream(first, last | fingerprint)
    assert meter.reported.output_tokens == 2


@pytest.mark.parametrize("reason", [b'"abort"', b'"stop"'])
def test_a_delta_that_ends_the_answer_gets_every_check(reason):
    chunk = b'data: {"choices":[{"finish_reason":%b}],"usage":{"prompt_tokens":7}}\n\n'
    meter = Meter(HiddenCounts.ALL)
    assert meter.read_delta(chunk % b"null")
    assert meter.read_delta(chunk % reason) is None
    assert meter.read_delta(chunk % b"null" + chunk % reason) is None


def test_a_delta_without_counts_passes_only_when_it_is_whole():
    delta = b'data: {"choices":[{"delta":{},"finish_reason":null}]}\n\n'
    meter = Meter(HiddenCounts.ALL)
    assert not any(meter.read_delta(delta[:end]) for end in range(len(delta)))
    assert meter.read_delta(delta.replace(b"{", b'{"usage":{"prompt_tokens":7},', 1)) is None
    assert (meter.read_delta(delta), meter.estimate(9).output_tokens) == (delta, 1)
