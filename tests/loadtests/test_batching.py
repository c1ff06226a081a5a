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
    assert serve(batcher, text(1, 2000))[0].cached == 272


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(2, 3000)), max_size=12))
def test_every_sequence_finishes_and_gives_its_memory_back(shapes):
    batcher = Batcher(CARD)
    sequences = serve(batcher, *(text(seed, 3000)[:size] for seed, size in shapes))
    assert [sequence.generated for sequence in sequences] == [3] * len(shapes)
    assert batcher.kv_usage == 0


def test_replies_that_outgrow_the_kv_cache_preempt_the_newest_sequence():
    batcher = Batcher(CARD)
    older, newer = (Sequence.of(text(seed, 1600).encode(), "", 300, CARD) for seed in (1, 2))
    batcher.waiting.extend([older, newer])
    while not older.finished:
        batcher.step()
        assert batcher.kv_usage <= 1
        batcher.emit()
    assert (batcher.preemptions, list(batcher.waiting)) == (1, [newer])
    assert 0 < newer.recomputed == newer.generated < 300
    serve(batcher)
    assert (newer.generated, batcher.kv_usage) == (300, 0)


def test_a_reply_joins_the_cache():
    batcher, prompt, reply = Batcher(CARD), text(1, 640), text(2, 640)
    batcher.waiting.append(Sequence.of(prompt.encode(), "", 160, CARD, reply.encode()))
    serve(batcher)
    assert serve(batcher, prompt + reply + "more")[0].cached == 320


def test_the_events_describe_the_cache():
    batcher, known = Batcher(CARD), set()
    batcher.on_stored = lambda sequence, first, end: known.update(sequence.blocks[first:end])
    batcher.on_evicted = known.remove
    for sequence in serve(batcher, text(1, 2000), text(2, 3000), text(3, 900)):
        assert 16 * len(known.intersection(sequence.blocks)) == batcher.cached_prefix_tokens(
            sequence
        )
