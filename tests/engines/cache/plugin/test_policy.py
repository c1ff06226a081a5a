"""The load policy in virtual time. Prompts are an 8B model's, and prefill takes 30 µs a token."""

import asyncio
import functools
import random
from collections import Counter
from unittest import mock

import pytest

from engines.cache.plugin.kvgate_lmcache.bucket import RANGE_BYTES
from engines.cache.plugin.kvgate_lmcache.interfaces import StoreError
from engines.cache.plugin.kvgate_lmcache.link import REMEASURE_SECONDS
from engines.cache.plugin.kvgate_lmcache.lookup import Check, Lookup, Price
from engines.cache.plugin.kvgate_lmcache.policy import Policy
from engines.tasks import now
from loadtests import virtual_time
from loadtests.engine.tiers import SimulatedRam, SlowLink

OBJECT_BYTES = 36 << 20
CHUNKS = 32
PREFILL_SECONDS = CHUNKS * 256 * 30e-6
BREAK_EVEN = CHUNKS * OBJECT_BYTES / PREFILL_SECONDS  # bytes a second


class Bucket:
    place, damaged_objects = "here", 0

    def touch(self, key):
        pass

    def __init__(self):
        self.objects, self.puts, self.fault = set(), [], None

    async def _answer(self):
        if self.fault == "hangs":
            await asyncio.sleep(10)
        if self.fault:
            raise StoreError(self.fault)

    async def has(self, key):
        await self._answer()
        return key in self.objects

    async def get(self, key, buffer):
        return await self.has(key)

    async def put(self, key, buffer):
        await self._answer()
        self.objects.add(key)
        self.puts.append(key)


class Host:
    """One cache server, and an engine that can run any number of prefills at once."""

    def __init__(self, speed, latency=0.001, bucket=None, ram_prompts=8):
        self.bucket = bucket or Bucket()
        self.ram = SimulatedRam(ram_prompts * CHUNKS * OBJECT_BYTES, OBJECT_BYTES)
        self.link = SlowLink(self.bucket, OBJECT_BYTES, speed * BREAK_EVEN, latency)
        self.policy = Policy(self.ram, {"s3": self.link})
        self.ram.on_written = lambda key: self._written([key])

    @property
    def s3(self):
        return self.policy.report()["s3"]

    async def ask(self, name, chunks=CHUNKS, check=None, **price):
        """Return how many chunks were cached, and how long the request waited for them."""
        keys, began = keys_of(name, chunks), now()
        await self.policy.prepare(Lookup(keys, 0, OBJECT_BYTES, 256, Price(**price), check))
        cached = [*map(self.ram.holds, keys), False].index(False)
        waited = now() - began
        await asyncio.sleep((chunks - cached) / CHUNKS * PREFILL_SECONDS)
        self._written([key for key in keys if self.ram.store(key, b"")])
        self.ram.touch(keys)
        return cached, waited

    async def ask_stored(self, name, **price):
        self.bucket.objects.update(keys_of(name))
        return await self.ask(name, **price)

    async def learn_speed(self):
        self.bucket.objects.update(keys_of("check"))
        await self.ask("check", check=Check("mark", skip_ram=True))

    def _written(self, keys):
        self.policy.note_written(keys, OBJECT_BYTES, is_check=False)


def keys_of(name, chunks=CHUNKS):
    return [(name, index) for index in range(chunks)]


def in_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        virtual_time.run(test(**arguments))

    return run


class SlowConnections(SlowLink):
    """Like AWS, a connection carries 90 MB/s. A load has one for each range, and an upload one."""

    async def _transfer(self, direction):
        connection_bytes = RANGE_BYTES if direction == "down" else OBJECT_BYTES
        await asyncio.gather(super()._transfer(direction), asyncio.sleep(connection_bytes / 90e6))


@in_virtual_time
async def test_slow_connections_fill_25_gbit_each_way():
    host, chunks, link_speed = Host(1, ram_prompts=200), 1000, 25e9 / 8
    link = SlowConnections(host.bucket, OBJECT_BYTES, link_speed, 0.03)
    host.policy = Policy(host.ram, {"s3": link})
    await host.ask("prompt", chunks)
    began = now()
    while len(host.bucket.puts) < chunks:
        await asyncio.sleep(0.1)
    upload_seconds = now() - began
    cached, load_seconds = await host.ask("prompt", chunks, Check("mark", skip_ram=True))
    assert cached == chunks
    assert max(upload_seconds, load_seconds) < 1.15 * chunks * OBJECT_BYTES / link_speed


@pytest.mark.parametrize(
    ("speed", "price", "loads"),
    [
        (3, {}, True),
        (0.4, {}, False),
        (0.4, {"weight": 4}, True),
        (0.4, {"wait_seconds": 1}, True),
        (0.01, {"weight": 4, "wait_seconds": 1}, False),
    ],
)
@in_virtual_time
async def test_a_prompt_is_loaded_only_if_that_beats_recomputing(speed, price, loads):
    host = Host(speed)
    await host.learn_speed()
    cached, waited = await host.ask_stored("another host's prompt", **price)
    await asyncio.sleep(1)
    assert cached == (CHUNKS if loads else 0)
    assert waited == pytest.approx(PREFILL_SECONDS / speed if loads else 0, abs=0.02)
    assert (host.s3["hits"], host.s3["passed_over"]) == ((1, 0) if loads else (0, 1))


@in_virtual_time
async def test_a_burst_fills_the_link_and_leaves_the_rest_to_the_gpu():
    host = Host(speed=3.5, ram_prompts=20)
    await host.learn_speed()

    async def arrive(number):
        await asyncio.sleep(number / 200)
        return await host.ask_stored(number)

    results = await asyncio.gather(*map(arrive, range(10)))
    assert 3 <= sum(cached == CHUNKS for cached, _ in results) <= 5
    assert max(waited for _, waited in results) <= 1.3 * PREFILL_SECONDS


@in_virtual_time
async def test_the_speed_is_learnt_again_in_both_directions():
    host = Host(speed=0.2)
    await host.learn_speed()
    for speed, expected in ((3, CHUNKS), (0.2, 0)):
        host.link.bytes_per_second = speed * BREAK_EVEN
        for second in range(6 * REMEASURE_SECONDS):
            cached, waited = await host.ask_stored((speed, second))
            assert waited <= 1.3 * PREFILL_SECONDS
            await asyncio.sleep(1)
        assert cached == expected


@in_virtual_time
async def test_new_prompts_stop_waiting_to_hear_that_a_distant_store_lacks_them():
    host = Host(speed=3, latency=0.03)
    await host.learn_speed()
    waits = []
    for number in range(40):
        waits.append((await host.ask(number, weight=2))[1])
        await asyncio.sleep(0.5)
    assert waits[0] > 0
    assert sum(waits[20:]) == 0
    cached = [(await host.ask_stored(("old", number), weight=2))[0] for number in range(10)]
    assert (cached[0], cached[-1]) == (0, CHUNKS)


@pytest.mark.parametrize("fault", ["hangs", "refuses"])
@in_virtual_time
async def test_an_outage_delays_nobody_after_its_first_second_and_ends_by_itself(fault):
    host = Host(speed=2)
    await host.learn_speed()
    host.bucket.fault = fault
    waits = []
    for number in range(100):
        waits.append((await host.ask_stored(number, weight=4))[1])
    assert max(waits) < 0.2
    assert sum(waits[4:]) == 0
    assert host.s3["stalled"]
    await host.ask("written during the outage")
    host.bucket.fault = None
    await asyncio.sleep(15)
    await host.ask_stored("the first to find S3 back")
    assert (await host.ask_stored("afterwards"))[0] == CHUNKS
    assert host.bucket.objects >= set(keys_of("written during the outage"))


@in_virtual_time
async def test_lost_chunks_are_recomputed_and_stored_again():
    host = Host(speed=3)
    await host.learn_speed()
    await host.ask("prompt")
    await asyncio.sleep(5)
    host.ram.evict(keys_of("prompt"))
    host.bucket.objects -= set(keys_of("prompt")[10:])
    assert (await host.ask("prompt"))[0] == 10
    await asyncio.sleep(5)
    assert host.bucket.objects >= set(keys_of("prompt"))


@in_virtual_time
async def test_a_failed_allocation_does_not_block_later_loads():
    host = Host(speed=3)
    await host.learn_speed()
    with mock.patch.object(host.ram, "begin_write", side_effect=MemoryError):
        assert (await host.ask_stored("while RAM fails"))[0] == 0
    assert (await host.ask_stored("afterwards"))[0] == CHUNKS


@pytest.mark.parametrize("stored", [1, 7, 64, 99, 100])
@in_virtual_time
async def test_another_hosts_prefix_is_found_to_its_last_chunk(stored):
    host = Host(speed=10)
    await host.learn_speed()
    host.bucket.objects.update(keys_of("prompt", stored))
    assert (await host.ask("prompt", chunks=100, wait_seconds=1))[0] == stored


@in_virtual_time
async def test_a_slow_link_gets_reused_prompts_first_and_delays_no_request():
    host = Host(speed=0.02)
    await host.learn_speed()
    for name in ["a", "b", "c", "reused", "d", "reused"]:
        assert (await host.ask(name))[1] == 0
        await asyncio.sleep(0.1)
    assert len(host.ram.pins) <= 8
    await asyncio.sleep(20)
    complete = {name for name in ["a", "b", "reused"] if host.bucket.objects >= set(keys_of(name))}
    assert complete == {"reused"}


@in_virtual_time
async def test_a_prompt_longer_than_ram_loads_what_fits():
    host = Host(speed=10, ram_prompts=1)
    host.bucket.objects.update(keys_of("long", 100))
    assert (await host.ask("long", chunks=100, wait_seconds=1))[0] == 24


@pytest.mark.parametrize("seed", range(8))
@in_virtual_time
async def test_random_traffic_uploads_nothing_twice_and_leaks_nothing(seed):
    chance, bucket = random.Random(seed), Bucket()
    # The second host starts on the first one's bucket, as after a restart.
    for _ in range(2):
        host = Host(chance.choice([0.1, 1, 5]), bucket=bucket, ram_prompts=4)
        requests = []
        for _ in range(150):
            asking = host.ask(
                chance.randrange(12), chance.randint(1, 60), weight=chance.random() * 5
            )
            requests.append(asyncio.create_task(asking))
            await asyncio.sleep(chance.expovariate(10))
            if chance.random() < 0.1:
                chance.choice(requests[-3:]).cancel()
            if chance.random() < 0.05:
                bucket.fault = chance.choice([None, None, "hangs", "refuses"])
        bucket.fault = None
        await asyncio.sleep(200)
        assert all(request.cancelled() or request.result() for request in requests)
        assert (host.ram.pins, host.ram.unfinished) == (Counter(), {})
        assert (host.s3["queue_seconds"], host.s3["upload_waiting_bytes"]) == (0, 0)
    assert len(bucket.puts) == len(set(bucket.puts)) > 0


@pytest.mark.parametrize(
    ("price", "saved_prefills"),
    [({"weight": 4}, 2), ({"wait_seconds": 1}, 1)],
    ids=["busy", "queue"],
)
@in_virtual_time
async def test_a_slow_load_that_spares_a_busy_gpu_counts_as_a_saving(price, saved_prefills):
    host = Host(speed=0.5)
    await host.learn_speed()
    await host.ask_stored("document", **price)
    assert host.s3["saved_seconds"] == pytest.approx(saved_prefills * PREFILL_SECONDS, rel=0.05)
