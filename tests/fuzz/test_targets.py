import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz import targets

FRAGMENTS = [b"\n", b"\r", b"\r\n", b"\n\n", b":", b",", b'"', b"{", b"}", b"[]", b"null", b"9"]


@st.composite
def mutations(draw, seeds):
    data = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 4, 40, len(data)]))
        data = data[:start] + draw(st.sampled_from(FRAGMENTS) | st.binary(max_size=3)) + data[end:]
    return data


@pytest.mark.parametrize("target", targets.SEEDS)
@settings(max_examples=400)
@given(data=st.data())
def test_it_holds_for_mutations_of_real_bytes(target, data):
    target(data.draw(mutations(targets.SEEDS[target])))
