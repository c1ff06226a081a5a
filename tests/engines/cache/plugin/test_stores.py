"""The disk and S3 tiers as an engine uses them."""

import json
import random
from pathlib import Path

import pytest

from engines.cache.plugin.kvgate_lmcache import bucket
from engines.cache.plugin.kvgate_lmcache.interfaces import StoreError
from engines.cache.plugin.kvgate_lmcache.stores import open_stores

CONTENT = random.Random(0).randbytes(2500)
KEY = "org/model@01000100@0@abcd"
V1_NAMES = {"s3": KEY, "disk": "org-SEP-model@0x01000100@0@abcd.data"}
only_s3 = pytest.mark.parametrize("tier", ["s3"])


class Files:
    """A folder that a test can change as it does the bucket's objects."""

    def __iter__(self):
        return (file.name for file in Path("kv").iterdir())

    def __getitem__(self, name):
        return Path("kv", name).read_bytes()

    def __setitem__(self, name, content):
        Path("kv", name).write_bytes(content)


def place(chunks="0-", v1_chunks=None):
    places = {name: {"chunks": chunks, "v1_chunks": v1_chunks} for name in ("disk", "s3")}
    Path("draft").write_text(json.dumps(places))
    Path("draft").replace("places")


@pytest.fixture(params=["disk", "s3"])
def tier(request):
    return request.param


@pytest.fixture
def objects(tier, s3):
    return s3.objects if tier == "s3" else Files()


@pytest.fixture
def store(tier, s3, monkeypatch):
    monkeypatch.setattr(bucket, "RANGE_BYTES", 1000)
    monkeypatch.setattr(bucket, "RETRY_SECONDS", (0, 0, 0))
    Path("kv").mkdir()
    place()
    address = {"endpoint": s3.url[5:], "root": "/", "region": "r", "tls": False}
    settings = {"disk": "kv", "s3": address | {"connections": 2, "uses": "uses/"}}
    store = open_stores({"places": "places", tier: settings[tier]}, str)[tier]
    yield store
    store.close()


async def load(store, key=KEY):
    buffer = bytearray(len(CONTENT))
    return bytes(buffer) if await store.get(key, memoryview(buffer)) else None


@pytest.mark.parametrize("key", [KEY, f"../{'deep/' * 90}m@0@0@ab@{'盐' * 128}", "m@0@0@a@\ud800"])
async def test_a_chunk_comes_back_whole_under_a_short_name_whatever_its_key(store, objects, key):
    place(v1_chunks="" if "盐" in key else None)
    assert not await store.has(key)
    assert not await load(store, key)
    await store.put(key, memoryview(CONTENT))
    assert await store.has(key)
    assert await load(store, key) == CONTENT
    assert [len(name) for name in objects] == [39]


async def test_format_2_keeps_its_names_and_bytes(store, objects):
    await store.put(KEY, memoryview(b"KV"))
    assert {name: objects[name] for name in objects} == {
        "0-e1e182a914147c54d682c93d24f56282.data": b"KVkvg2\xfe\xcc\x90\x99"
    }


@pytest.mark.parametrize(
    "damage",
    [
        lambda chunk: bytes([chunk[0] ^ 1]) + chunk[1:],
        lambda chunk: chunk[1000:2000] + chunk[:1000] + chunk[2000:],
        lambda chunk: bytes(len(chunk)),
        lambda chunk: chunk[:-1],
        lambda chunk: chunk[:500],
        lambda chunk: chunk + b"x",
        lambda chunk: b"",
    ],
)
async def test_a_damaged_chunk_is_a_miss_until_it_is_replaced(store, objects, damage):
    await store.put(KEY, memoryview(CONTENT))
    [name] = objects
    objects[name] = damage(objects[name])
    assert not await load(store)
    assert not await store.has(KEY)
    assert store.damaged_objects == 1
    await store.put(KEY, memoryview(CONTENT))
    assert await store.has(KEY)
    assert await load(store) == CONTENT


async def test_a_sound_chunk_under_another_name_is_a_miss(store, objects):
    for key in (KEY, "other"):
        await store.put(key, memoryview(CONTENT))
    first, second = objects
    objects[first], objects[second] = objects[second], objects[first]
    assert not await load(store)


async def test_a_store_holds_only_what_is_in_its_place(store):
    await store.put(KEY, memoryview(CONTENT))
    place("1-")
    assert not await store.has(KEY)
    place("0-")
    assert await load(store) == CONTENT
    Path("places").unlink()
    assert not await load(store)
    with pytest.raises(StoreError, match="closed"):
        await store.put(KEY, memoryview(CONTENT))


async def test_a_load_that_ends_after_a_move_is_a_miss(store, monkeypatch):
    await store.put(KEY, memoryview(CONTENT))
    read = store._medium.read
    monkeypatch.setattr(store._medium, "read", lambda *given: place("1-") or read(*given))
    assert not await load(store)


async def test_chunks_of_format_1_are_read_only_where_the_gateway_says_so(store, objects, tier):
    objects[V1_NAMES[tier]] = CONTENT
    assert not await store.has(KEY)
    place(v1_chunks="")
    assert await store.has(KEY)
    assert await load(store) == CONTENT
    objects[V1_NAMES[tier]] = CONTENT[:-1]
    assert not await load(store)
    assert not await store.has(KEY)
    await store.put(KEY, memoryview(CONTENT))
    assert await load(store) == CONTENT


@only_s3
@pytest.mark.parametrize("status", [500, 503])
@pytest.mark.parametrize("call", range(1, 6))
async def test_a_busy_reply_to_any_call_is_retried(store, s3, status, call):
    s3.fails_at = {call: status, call + 1: status}
    s3.drops_connections = status == 500
    await store.put(KEY, memoryview(CONTENT))
    assert await store.has(KEY)
    assert await load(store) == CONTENT


@only_s3
@pytest.mark.parametrize(("fault", "value"), [("status", 503), ("cuts_after_bytes", 400)])
async def test_a_lasting_fault_is_an_error_after_a_few_tries(store, s3, fault, value):
    await store.put(KEY, memoryview(CONTENT))
    setattr(s3, fault, value)
    with pytest.raises(StoreError):
        await load(store)
    assert len(s3.calls) == 1 + 3 * 4


def test_a_proxy_has_port_80_by_default_and_must_speak_plain_http(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.invalid/")
    assert bucket.Proxy.from_environment("https", "kv.invalid").address == "proxy.invalid:80"
    monkeypatch.setenv("https_proxy", "socks5://proxy.invalid")
    with pytest.raises(ValueError, match="HTTPS_PROXY must be an http:// URL"):
        bucket.Proxy.from_environment("https", "kv.invalid")
