"""The probe and the plugin's S3 client against a real S3 server, over TLS and through a proxy."""

import random
import ssl
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from http.client import HTTPSConnection
from pathlib import Path

import pytest
import trustme

from engines.cache import s3 as probe
from engines.cache.options import S3Options
from engines.cache.plugin.kvgate_lmcache import bucket as plugin
from engines.cache.plugin.kvgate_lmcache.interfaces import StoreError
from engines.cache.plugin.kvgate_lmcache.stores import open_stores
from engines.errors import SetupError
from tests.support.forward_proxy import forward_proxy
from tests.support.processes import Minio

pytestmark = pytest.mark.real

CONTENT = random.Random(0).randbytes(2 * plugin.RANGE_BYTES + 1000)
KEY = "org/model@00@0@ab cd"


class TlsMinio(Minio):
    def __init__(self, folder):
        super().__init__(folder)
        authority = trustme.CA()
        self.authority_file = str(folder / "authority.pem")
        authority.cert_pem.write_to_path(self.authority_file)
        certificate = authority.issue_cert("127.0.0.1", "localhost")
        (folder / "certs").mkdir()
        certificate.cert_chain_pems[0].write_to_path(folder / "certs/public.crt")
        certificate.private_key_pem.write_to_path(folder / "certs/private.key")

    def _answers(self):
        context = ssl.create_default_context(cafile=self.authority_file)
        connection = HTTPSConnection("localhost", self.port, context=context)
        with suppress(OSError), closing(connection):
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False


@pytest.fixture
def stack(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for name, value in Minio.CREDENTIALS:
        monkeypatch.setenv(name, value)
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["https", "http"])
def scheme(request):
    return request.param


@pytest.fixture
def server(scheme, stack, tmp_path, monkeypatch):
    server = TlsMinio(tmp_path) if scheme == "https" else Minio(tmp_path)
    server.start()
    stack.callback(server.stop)
    if scheme == "https":
        monkeypatch.setenv("SSL_CERT_FILE", server.authority_file)
    return server


@pytest.fixture
def clients(server, scheme, stack):
    def clients(**changes):
        options = S3Options(server.url.removeprefix("s3://"), tls=scheme == "https", connections=3)
        bucket = probe.S3Store(replace(options, **changes))
        Path("places").write_text('{"s3": {"chunks": "0-", "v1_chunks": null}}')
        store = open_stores({"places": "places", "s3": bucket.settings()}, str)["s3"]
        stack.callback(store.close)
        return bucket, store

    return clients


async def round_trip(store, key=KEY):
    buffer = memoryview(bytearray(len(CONTENT)))
    assert not await store.has(key)
    assert not await store.get(key, buffer)
    await store.put(key, memoryview(bytearray(CONTENT)))
    assert await store.has(key)
    assert await store.get(key, buffer)
    assert buffer == CONTENT


async def test_chunks_come_back_whole_also_after_the_server_restarts(server, clients):
    bucket, store = clients()
    await bucket.probe()
    await round_trip(store)
    server.stop()
    server.start()
    await round_trip(store, "another")


@pytest.mark.parametrize("scheme", ["https"])
async def test_both_refuse_an_unknown_authority_unless_aws_names_it(server, clients, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    bucket, store = clients()
    with pytest.raises(SetupError, match="not trusted"):
        await bucket.probe()
    with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
        await store.has(KEY)
    bucket, store = clients(ca_file=server.authority_file)
    await bucket.probe()
    await round_trip(store)


async def test_a_damaged_chunk_is_a_miss_and_is_replaced(clients):
    bucket, store = clients()
    await round_trip(store)
    [entry] = await bucket.entries("0-")
    for content in (bytes(entry.size_bytes), b"short", b""):
        await bucket.write(entry.key, content, replace=True)
        assert not await store.get(KEY, memoryview(bytearray(len(CONTENT))))
        await round_trip(store)


@pytest.mark.parametrize(
    ("prefix", "login"), [("http://", None), ("", None), ("http://ann:p%40ss@", "ann:p@ss")]
)
async def test_both_go_through_the_proxy(
    server, scheme, clients, stack, monkeypatch, prefix, login
):
    proxy = stack.enter_context(forward_proxy(server.port, login))
    monkeypatch.setenv(f"{scheme}_proxy".upper(), prefix + proxy.address)
    bucket, store = clients()
    await round_trip(store)
    by_plugin = proxy.connections
    await bucket.probe()
    assert 0 < by_plugin < proxy.connections


async def test_both_obey_no_proxy(server, scheme, clients, stack, monkeypatch):
    proxy = stack.enter_context(forward_proxy(server.port))
    monkeypatch.setenv(f"{scheme}_proxy", f"http://{proxy.address}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    bucket, store = clients()
    await bucket.probe()
    await round_trip(store)
    assert proxy.connections == 0


async def test_a_refused_login_is_named_without_its_password(
    server, scheme, clients, stack, monkeypatch
):
    proxy = stack.enter_context(forward_proxy(server.port, "ann:right"))
    monkeypatch.setenv(f"{scheme}_proxy", f"http://ann:mistaken@{proxy.address}")
    bucket, store = clients()
    with pytest.raises(StoreError, match="407") as from_plugin:
        await store.has(KEY)
    with pytest.raises(SetupError, match=r"proxy.*407") as from_probe:
        await bucket.probe()
    assert "mistaken" not in f"{from_plugin.value} {from_probe.value}"
