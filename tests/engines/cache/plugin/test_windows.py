"""The load policy for a model with one full-attention group and one that needs only a window."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.cache.plugin.kvgate_lmcache.lookup import Price
from engines.cache.plugin.kvgate_lmcache.windows import Group, Prompt, WindowPolicy
from engines.tasks import now
from loadtests import virtual_time
from loadtests.engine.tiers import SimulatedRam, SlowLink
from tests.engines.cache.plugin.test_policy import Bucket

CHUNK, CHUNKS, OBJECT_BYTES = 256, 20, 1 << 20
PRICE = Price(seconds_per_token=3e-4)


def keys(name, *numbers):
    return [(name, number) for number in numbers or range(CHUNKS)]


def prepared(stored, *, window=2, gpu_chunks=0, full=True, bucket=None):
    """Return what RAM holds after the policy has prepared the prompt, and how long that took."""
    groups = [Group(keys("full"), CHUNK, None)] if full else []
    prompt = Prompt(
        [*groups, Group(keys("window"), CHUNK, window)], gpu_chunks * CHUNK, CHUNKS * CHUNK
    )
    ram, bucket = SimulatedRam(1 << 30, OBJECT_BYTES), bucket or Bucket()
    bucket.objects.update(stored)

    async def prepare():
        policy, began = WindowPolicy(ram, {"s3": SlowLink(bucket, OBJECT_BYTES, 1e9, 0.002)}), now()
        await policy.prepare_prompt(prompt, prompt.lookup(OBJECT_BYTES, PRICE))
        return set(ram.objects), now() - began

    return virtual_time.run(prepare())


@pytest.mark.parametrize(
    ("full_chunks", "stored_window", "gpu_chunks", "loaded_window"),
    [
        (20, range(20), 0, (18, 19)),
        (12, range(20), 0, (10, 11)),
        (20, (3, 4, 14, 15), 0, (14, 15)),
        (20, range(20), 19, (19,)),
    ],
)
def test_only_the_latest_window_that_the_loaded_chunks_reach_is_loaded(
    full_chunks, stored_window, gpu_chunks, loaded_window
):
    full = keys("full")[:full_chunks]
    in_ram, _ = prepared([*full, *keys("window", *stored_window)], gpu_chunks=gpu_chunks)
    assert in_ram == {*full[gpu_chunks:], *keys("window", *loaded_window)}


def test_a_purely_recurrent_model_loads_one_state():
    assert prepared(keys("window", 3, 9), window=1, full=False)[0] == {("window", 9)}


def test_a_store_that_hangs_on_the_window_costs_about_as_much_as_recomputing():
    class Hanging(Bucket):
        async def has(self, key):
            await asyncio.sleep(60 if key[0] == "window" else 0)
            return await super().has(key)

    in_ram, seconds = prepared([*keys("full"), *keys("window")], bucket=Hanging())
    assert in_ram == set(keys("full"))
    assert seconds < 2 * CHUNKS * CHUNK * PRICE.seconds_per_token


@given(st.lists(st.sampled_from([128, 256]), min_size=1, max_size=3), st.integers(0, 2000))
def test_a_prefix_of_the_lookups_keys_covers_a_prefix_of_the_prompt_in_every_group(sizes, tokens):
    groups = [
        Group([(end, number) for end in range(size, 2049, size)], size, None)
        for number, size in enumerate(sizes)
    ]
    lookup = Prompt(groups, tokens // 2, tokens).lookup(1, Price())
    every = sorted(key for group in groups for key in group.keys if key[0] <= tokens)
    assert lookup.keys == every
    assert every[: lookup.on_gpu] == [key for key in every if key[0] <= tokens // 2]
