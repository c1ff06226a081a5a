import random

import pytest

from engines.cache.options import S3Options
from engines.cache.plugin.kvgate_lmcache import s3 as plugin_s3
from engines.cache.plugin.kvgate_lmcache.interfaces import StoreError
from loadtests.engine.tiers import Buffer

CONTENT = random.Random(0).randbytes(2500)
KEY = "org/model@00@0@ab cd"


@pytest.fixture
def store(s3, monkeypatch):
    monkeypatch.setattr(plugin_s3, "RANGE_BYTES", 1000)
    config = {"s3_endpoint": s3.url, **S3Options("", tls=False, threads=2).lmcache_keys()}
    store = plugin_s3.S3Store(config, name_of=str)
    yield store
    store.close()


@pytest.mark.parametrize("drops_connections", [False, True])
async def test_an_object_comes_back_whole_from_its_ranges(s3, store, drops_connections):
    s3.drops_connections = drops_connections
    for _ in range(3):
        s3.objects.clear()
        buffer = Buffer(bytearray(len(CONTENT)))
        assert not await store.has(KEY)
        assert not await store.get(KEY, buffer)
        await store.put(KEY, Buffer(bytearray(CONTENT)))
        assert s3.objects == {KEY: CONTENT}
        assert await store.has(KEY)
        assert await store.get(KEY, buffer)
        assert buffer.byte_array == CONTENT


@pytest.mark.parametrize("size", [1, 2000, 2499, 2501, 9000])
async def test_an_object_of_another_size_is_a_miss(s3, store, size):
    s3.objects[KEY] = bytes(size)
    assert not await store.get(KEY, Buffer(bytearray(len(CONTENT))))


@pytest.mark.parametrize(("fault", "value"), [("status", 503), ("cuts_after_bytes", 700)])
async def test_a_refusal_or_a_cut_reply_is_an_error_and_never_a_hit(s3, store, fault, value):
    s3.objects[KEY] = CONTENT
    setattr(s3, fault, value)
    with pytest.raises(StoreError):
        await store.get(KEY, Buffer(bytearray(len(CONTENT))))


def test_a_proxy_has_port_80_by_default_and_must_speak_plain_http(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.invalid/")
    assert plugin_s3.Proxy.from_environment("https", "kv.invalid").address == "proxy.invalid:80"
    monkeypatch.setenv("https_proxy", "socks5://proxy.invalid")
    with pytest.raises(ValueError, match="HTTPS_PROXY must be an http:// URL"):
        plugin_s3.Proxy.from_environment("https", "kv.invalid")
