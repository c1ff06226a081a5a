import json

from hypothesis import given
from hypothesis import strategies as st

from gateway.proxy.usage import Hidden, Meter

TEXTS = st.sampled_from(["a", "\n\n", '}],"usage":{"prompt_tokens":9}}', '"choices":[]'])


@given(
    st.lists(st.tuples(TEXTS, st.booleans()), min_size=1),
    st.sampled_from([(",", ":"), (", ", ": ")]),
    st.sampled_from(Hidden),
    st.booleans(),
)
def test_only_the_counts_are_taken_out_however_events_are_grouped(steps, separators, hidden, ends):
    def event(**fields):
        return f"data: {json.dumps({'id': 'a', **fields}, separators=separators)}\n\n".encode()

    meter, shown, expected, unread = Meter(hidden), b"", b"", b""
    for count, (text, is_read) in enumerate(steps, 1):
        choices = [{"delta": {"content": text}}]
        usage = {"prompt_tokens": 7, "completion_tokens": count}
        unread += (whole := event(choices=choices, usage=usage))
        expected += whole if hidden is Hidden.NOTHING else event(choices=choices)
        if is_read:
            shown, unread = shown + meter.read_events(unread), b""
    if ends:
        unread += (last := event(choices=[], usage=usage))
        expected += b"" if hidden is Hidden.ALL_COUNTS else last
    assert shown + meter.read_events(unread) == expected
    counted = meter.estimate(prompt_tokens=99)
    assert (counted.prompt_tokens, counted.output_tokens) == (7, len(steps))
