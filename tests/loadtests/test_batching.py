from hypothesis import given
from hypothesis import strategies as st

from loadtests.engine.batching import Batcher, Card, Sequence
from tests.support.cluster import text

CARD = Card(kv_tokens=1024, batch_tokens=128)


def serve(batcher, *prompts):
    sequences = [Sequence.of(prompt.encode(), "", 3, CARD) for prompt in prompts]
    batcher.waiting.extend(sequences)
    while batcher.waiting or batcher.running:
        batcher.step()
        assert batcher.kv_usage <= 1
        batcher.emit()
    return sequences


def test_a_prefix_is_cached_in_whole_blocks_and_evicted_from_its_tail():
    batcher = Batcher(CARD)
    serve(batcher, text(1, 2000))
    assert serve(batcher, text(1, 2000) + "more")[0].cached == 496
    serve(batcher, text(2, 3000))
    assert serve(batcher, text(1, 2000))[0].cached == 256


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(2, 3000)), max_size=12))
def test_every_sequence_finishes_and_gives_its_memory_back(shapes):
    batcher = Batcher(CARD)
    sequences = serve(batcher, *(text(seed, 3000)[:size] for seed, size in shapes))
    assert [sequence.generated for sequence in sequences] == [3] * len(shapes)
    assert batcher.kv_usage == 0
