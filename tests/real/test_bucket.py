"""A real S3 server, under simulated engines."""

import base64
import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from engines.cache.options import S3Options
from engines.cache.s3 import S3Store
from engines.errors import SetupError
from loadtests.routers import free_port
from tests.support.cluster import chat, text
from tests.support.processes import LAUNCH, ROOT, Minio, wait_for

pytestmark = pytest.mark.real


def bucket(server, **changes):
    options = S3Options(server.url[5:], tls=False, credentials=dict(Minio.CREDENTIALS))
    return S3Store(replace(options, **changes))


async def test_the_probe_leaves_nothing_and_create_never_overwrites(start_minio):
    server = start_minio()
    await bucket(server).probe()
    assert not await bucket(server).holds("")
    for content in (b"first", b"second"):
        await bucket(server).create("a/key", content)
    assert await bucket(server).read("a/key") == b"first"


@pytest.mark.parametrize(
    ("server", "client", "said"),
    [
        ({"domain": ""}, {}, "reads the bucket from the path"),
        ({"bucket": "other"}, {}, "no such bucket"),
        ({}, {"tls": True}, "does not speak TLS"),
        ({}, {"endpoint": f"127.0.0.1:{free_port()}"}, "can't be reached"),
        ({}, {"credentials": dict(Minio.CREDENTIALS, AWS_ACCESS_KEY_ID="x")}, "does not know the"),
        ({}, {"credentials": dict(Minio.CREDENTIALS, AWS_SECRET_ACCESS_KEY="x")}, "secret wrong"),
    ],
)
async def test_the_probe_names_the_cause(start_minio, server, client, said):
    with pytest.raises(SetupError, match=said):
        await bucket(start_minio(**server), **client).probe()


async def test_the_probe_names_dns(start_minio, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    server = start_minio()
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(SetupError, match="DNS does not know"):
        await bucket(server, endpoint="kv.s3.invalid").probe()


def test_missing_credentials_stop_the_start_before_any_engine(start_minio, kvgate, tmp_path):
    flags = start_minio().flags
    for name, _ in Minio.CREDENTIALS:
        del os.environ[name]
    output = kvgate(*LAUNCH, *flags, env={"HOME": str(tmp_path)}).failure()
    assert "There are no credentials" in output
    assert "sim-0" not in output


async def test_the_manuals_expiry_rule_is_accepted_and_seen(start_minio):
    store = bucket(start_minio())
    assert not await store.expires()
    rule = (ROOT / "docs/cache.md").read_text().split("```xml")[1].split("```")[0].encode()
    digest = {"content-md5": base64.b64encode(hashlib.md5(rule).digest()).decode()}
    await store.call("PUT", "", "lifecycle=", rule, headers=digest)
    assert await store.expires()


async def test_chunks_of_unknown_origin_are_refused_and_left_alone(start_minio, kvgate):
    server = start_minio()
    await bucket(server).create("sim@abc", b"theirs")
    assert "but no manifest" in kvgate(*LAUNCH, *server.flags).failure()
    assert "no expiry rule" in kvgate(*LAUNCH, *server.flags, "--cache-force").ready().output
    assert await bucket(server).read("sim@abc") == b"theirs"


@pytest.mark.parametrize(
    ("flags", "restarts"),
    [((), False), (("--sim-old-lmcache",), True)],
    ids=["told-to-reconnect", "rolled"],
)
def test_in_process_workers_come_through_an_outage(start_minio, kvgate, flags, restarts):
    server = start_minio()
    gateway = kvgate(*LAUNCH, *server.flags, *flags).ready()
    sent = iter(range(10_000))

    def traffic_until(state):
        def reached():
            with ThreadPoolExecutor(4) as pool:
                bodies = [chat(text(next(sent), 5000)) for _ in range(8)]
                assert {answer.status for answer in pool.map(gateway.post, bodies)} == {200}
            ready = all(engine["state"] == "ready" for engine in gateway.engines)
            return ready and gateway.tier_states == {state}

        wait_for(reached, 60, lambda: gateway.output)

    server.stop()
    traffic_until("degraded")
    server.start()
    traffic_until("ok")
    assert [engine["restarts"] for engine in gateway.engines] == [restarts] * 2
    assert gateway.command("cache", "verify", "--tokens", "512").returncode == 0
