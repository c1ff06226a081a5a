import asyncio
import json
import resource
import socket
import ssl
from collections import ChainMap
from contextlib import suppress
from random import Random

import pytest
import trustme
import uvicorn

from gateway.app import create_app
from gateway.config import Settings
from gateway.http.client_connection import MAX_HEADERS, MAX_PIPELINED_REQUESTS, ClientConnection
from gateway.http.cycle import reply_head
from gateway.http.unsent_reply import undelivered_bytes
from tests.support.cluster import FOREVER, KEY, chat, text, until
from tests.support.sockets import connect, head, read_reply, request

HEALTH = b"GET /health HTTP/1.1\r\n"
H2C = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}


@pytest.fixture
def accepted(monkeypatch):
    """The gateway's own transport of each client's connection."""
    transports, connection_made = [], ClientConnection.connection_made

    def note(connection, transport):
        transports.append(transport)
        connection_made(connection, transport)

    monkeypatch.setattr(ClientConnection, "connection_made", note)
    return transports


async def is_closed(reader):
    try:
        await asyncio.wait_for(reader.read(), 10)
    except ConnectionResetError:
        return True
    return reader.at_eof()


@pytest.mark.parametrize(
    "sent",
    [
        HEALTH + b"x: " + b"a" * 5000 + b"\r\n\r\n",
        HEALTH + b"x: " + b"a" * 5000,
        HEALTH + b"x:\r\n" * (2 * MAX_HEADERS),
        b"GET /" + b"a" * 5000,
        b"\r\n" * 5000,
    ],
    ids=["whole", "endless header", "many headers", "endless URL", "blank lines"],
)
async def test_a_large_head_gets_a_431(cluster, sent):
    gateway, _ = await cluster.start(1, max_header_size="4KiB")
    async with connect(gateway) as (reader, writer):
        writer.write(sent)
        reply = await read_reply(reader)
        assert (reply.status, reply.json["error"]["code"]) == (431, "headers_too_large")
        assert await is_closed(reader)


async def test_neither_a_body_nor_earlier_requests_count_as_head(cluster):
    gateway, _ = await cluster.start(1, max_header_size="4KiB")
    async with connect(gateway) as (reader, writer):
        for _ in range(3):
            writer.write(request(chat("a" * 9000), {"x": "a" * 3800}))
            assert (await read_reply(reader)).status == 200


async def test_endless_trailers_are_refused(cluster):
    gateway, _ = await cluster.start(1, max_header_size="4KiB")
    async with connect(gateway) as (reader, writer):
        writer.write(head({"transfer-encoding": "chunked"}) + b"1\r\n{\r\n0\r\nx: ")
        await until(lambda: gateway.service.admission.in_flight)
        writer.write(b"a" * 5000)
        assert (await read_reply(reader)).status == 431
    await until(lambda: gateway.is_idle)


async def test_a_head_has_a_time_limit_however_it_trickles(cluster):
    gateway, _ = await cluster.start(1, header_timeout=0.2)
    async with connect(gateway) as (silent, _), connect(gateway) as (reader, writer):
        writer.write(request(chat()))
        assert (await read_reply(reader)).status == 200
        assert await is_closed(silent)
        # The limit does not apply between requests.
        await asyncio.sleep(0.3)
        writer.write(HEALTH + b"x: ")
        reply = asyncio.create_task(read_reply(reader))
        while not reply.done():
            writer.write(b"a")
            await asyncio.sleep(0.05)
        assert (reply.result().status, "header_timeout" in reply.result().message) == (408, True)


async def test_the_body_of_a_refused_request_is_not_read_for_ever(cluster):
    gateway, _ = await cluster.start(1, header_timeout=0.2)
    async with connect(gateway) as (reader, writer):
        writer.write(head({"content-length": 10**9}, key="wrong"))
        assert (await read_reply(reader)).status == 401
        assert await is_closed(reader)


@pytest.mark.parametrize("sent", [b"", HEALTH, HEALTH + b"\r\n"])
async def test_connections_without_a_key_give_way_to_new_ones(cluster, sent):
    gateway, _ = await cluster.start(1, max_keyless_connections=2)
    async with gateway.holding([chat()] * 4) as streams, connect(gateway) as (oldest, writer):
        writer.write(sent)
        async with connect(gateway):
            assert (await gateway.post(chat())).status == 200
            assert await is_closed(oldest)
        assert not any(stream.closed for stream in streams)


async def test_a_burst_of_clients_with_keys_is_not_cut(cluster):
    gateway, _ = await cluster.start(1, max_keyless_connections=4)
    answers = await asyncio.gather(*(gateway.post(chat()) for _ in range(50)))
    assert {answer.status for answer in answers} == {200}


async def test_idle_connections_leave_half_of_the_descriptors(cluster, monkeypatch):
    monkeypatch.setattr("gateway.runtime.service.allow_all_descriptors", lambda: None)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4, 4))
    gateway, _ = await cluster.start(1)
    async with connect(gateway) as (oldest, writer):
        writer.write(request(chat()))
        await read_reply(oldest)
        async with gateway.holding([chat()] * 2) as streams:
            assert await is_closed(oldest)
            assert not any(stream.closed for stream in streams)


async def test_an_unfinished_tls_handshake_has_the_same_limits(cluster):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("tls.pem")
    gateway, _ = await cluster.start(1, ssl_certfile="tls.pem", max_keyless_connections=1)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    async with connect(gateway) as (silent, _), connect(gateway, ssl=context) as (reader, writer):
        assert await is_closed(silent)
        writer.write(request(chat()))
        assert (await read_reply(reader)).status == 200


@pytest.mark.parametrize("piece_bytes", [7, 10_000])
async def test_an_offer_of_h2c_is_ignored(cluster, piece_bytes):
    gateway, [engine] = await cluster.start(1)
    body = json.dumps(chat()).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    sent = request(body, H2C) + head(H2C | {"transfer-encoding": "chunked"}) + chunks
    sent += head(H2C, "GET", "/v1/models")
    async with connect(gateway) as (reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), piece_bytes):
            writer.write(sent[start : start + piece_bytes])
            await asyncio.sleep(0.001)
        assert [(await read_reply(reader)).status for _ in range(3)] == [200] * 3
    assert [received.body for received in engine.received] == [body] * 2
    assert "upgrade" not in engine.received[0].headers


async def test_pipelined_requests_are_bounded_and_end_with_their_connection(cluster):
    gateway, [engine] = await cluster.start(1)
    async with connect(gateway) as (reader, writer):
        writer.write(request(chat(stream=True, max_tokens=FOREVER)))
        await reader.readuntil(b"data:")
        writer.write((HEALTH + b"\r\n") * (MAX_PIPELINED_REQUESTS + 1))
        assert await is_closed(reader)
    await until(lambda: gateway.is_idle and not engine.busy)


async def test_bytes_that_are_not_http_get_a_400(cluster):
    gateway, _ = await cluster.start(1)
    async with connect(gateway) as (reader, writer):
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert "not valid HTTP/1.1" in (await read_reply(reader)).message


@pytest.mark.parametrize(("parser", "status"), [("httptools", 400), ("h11", 200)])
async def test_under_uvicorn_an_offer_of_h2c_works_or_is_explained(cluster, parser, status):
    [engine] = await cluster.engines(1)
    app = create_app(Settings(static_backends=[engine.url], api_key=KEY))
    server = uvicorn.Server(uvicorn.Config(app, port=0, http=parser, log_config=None))
    serving = asyncio.create_task(server.serve())
    try:
        await until(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        client = await cluster.client(f"http://127.0.0.1:{port}")
        async with connect(client) as (reader, writer):
            writer.write(request(chat(), H2C))
            reply = await read_reply(reader)
        assert (reply.status, b"--http h11" in reply.body) == (status, status == 400)
    finally:
        server.should_exit = True
        await serving


async def test_a_client_that_expects_a_100_gets_it(cluster):
    gateway, _ = await cluster.start(1)
    body = json.dumps(chat()).encode()
    async with connect(gateway) as (reader, writer):
        writer.write(head({"Expect": "100-Continue ", "content-length": len(body)}))
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(body)
        assert (await read_reply(reader)).status == 200


async def test_reads_that_wait_for_their_turn_keep_their_order(cluster, monkeypatch):
    monkeypatch.setattr("gateway.http.loop_time.SLICE_SECONDS", 0)
    gateway, [engine] = await cluster.start(1)
    bodies = [json.dumps(chat(padding=text(n, 1 << 10) * 1024)).encode() for n in range(6)]
    answers = await asyncio.gather(*map(gateway.post, bodies))
    assert {answer.status for answer in answers} == {200}
    assert sorted(received.body for received in engine.received) == sorted(bodies)


async def test_trailers_do_not_become_headers(cluster):
    gateway, [engine] = await cluster.start(1)
    body = json.dumps(chat()).encode()
    chunks = b"%x\r\n%b\r\n0\r\nx-late: 1\r\n\r\n" % (len(body), body)
    async with connect(gateway) as (reader, writer):
        writer.write(head({"transfer-encoding": "chunked"}) + chunks)
        assert (await read_reply(reader)).status == 200
    assert "x-late" not in engine.received[0].headers


async def test_a_reply_to_head_has_no_body(cluster):
    gateway, _ = await cluster.start(1)
    async with connect(gateway) as (reader, writer):
        writer.write(head({}, "HEAD", "/nowhere") + request(chat()))
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 404 Not Found\r\ndate: ")
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    "last", [b"GET /health HTTP/1.0\r\n\r\n", HEALTH + b"connection: close\r\n\r\n"]
)
async def test_a_connection_ends_after_the_request_that_asks_for_that(cluster, last):
    gateway, _ = await cluster.start(1)
    async with connect(gateway) as (reader, writer):
        writer.write(last + HEALTH + b"\r\n")
        reply = await read_reply(reader)
        assert (reply.status, reply.headers["connection"]) == (200, "close")
        assert await reader.read() == b""


@pytest.mark.parametrize("value", [b"a\r\nset-cookie: b", b"a\nb", b"a\0"])
def test_a_header_cannot_hold_a_control_character(value):
    assert reply_head(200, [(b"x", b"a\tb")]) == b"HTTP/1.1 200 OK\r\nx: a\tb\r\n\r\n"
    with pytest.raises(ValueError, match="control character"):
        reply_head(200, [(b"x", b"a"), (b"y", value)])


async def test_a_reply_that_is_shorter_than_it_says_ends_its_connection(cluster, monkeypatch):
    async def too_short(app, scope, receive, send):
        await send({"status": 200, "headers": [(b"content-length", b"9")]})
        await send({"body": b"1"})

    gateway, _ = await cluster.start(1)
    monkeypatch.setattr("gateway.app.Gateway.__call__", too_short)
    async with connect(gateway) as (reader, writer):
        writer.write(HEALTH + b"\r\n")
        assert (await reader.read()).endswith(b"\r\n\r\n1")


@pytest.mark.parametrize("error", [None, KeyError("a fault")])
async def test_a_handler_that_gives_no_reply_is_a_500(cluster, monkeypatch, caplog, error):
    async def no_reply(app, scope, receive, send):
        if error:
            raise error

    gateway, _ = await cluster.start(1)
    monkeypatch.setattr("gateway.app.Gateway.__call__", no_reply)
    answer = await gateway.get("/health")
    assert (answer.status, answer.json["error"]["code"]) == (500, "internal_error")
    assert [record.levelname for record in caplog.records].count("ERROR") == 1


async def test_a_client_that_asks_for_a_close_can_finish_sending_a_refused_body(cluster):
    """Python's urllib does this, and would raise a reset and never show the refusal."""
    gateway, _ = await cluster.start(1)
    async with connect(gateway) as (reader, writer):
        writer.write(request(bytes(16 << 20), {"connection": "close"}, key="wrong"))
        await writer.drain()
        assert (await read_reply(reader)).status == 401
        assert await reader.read() == b""


async def test_such_a_client_need_not_send_the_body_to_see_the_close(cluster):
    gateway, _ = await cluster.start(1, header_timeout=600)
    async with connect(gateway) as (reader, writer):
        writer.write(head({"connection": "close", "content-length": 9}, key="wrong"))
        assert (await read_reply(reader)).status == 401
        assert await is_closed(reader)


async def test_a_broken_body_gets_no_second_reply(cluster, caplog):
    gateway, _ = await cluster.start(1)
    async with connect(gateway) as (reader, writer):
        writer.write(head({"connection": "close", "transfer-encoding": "chunked"}, key="wrong"))
        assert (await read_reply(reader)).status == 401
        writer.write(b"no chunk\r\n")
        assert await is_closed(reader)
        assert (await gateway.get("/health")).status == 200
    assert "ERROR" not in [record.levelname for record in caplog.records]


async def test_nothing_that_follows_a_refusal_is_served(cluster, accepted):
    gateway, [engine] = await cluster.start(1, max_header_size="4KiB")
    async with connect(gateway) as (reader, writer):
        writer.write(b"\r\n" * 5000)
        assert (await read_reply(reader)).status == 431
        # A read that was waiting for its turn can arrive as late as this.
        accepted[0].get_protocol().data_received(request(chat()))
        await until(accepted[0].is_closing)
    assert not engine.received


async def test_replies_to_preflights_do_not_pile_up_unread(cluster, accepted):
    gateway, _ = await cluster.start(1, cors_origins="*")
    asked = {"origin": "http://a", "access-control-request-method": "POST"}
    preflight = head(asked | {"access-control-request-headers": "a" * 15_000}, "OPTIONS")
    async with connect(gateway) as (reader, writer):
        await until(lambda: accepted)
        for _ in range(1000):
            writer.write(preflight)
            await asyncio.sleep(0)
            assert accepted[0].get_write_buffer_size() < 1 << 20
        assert {(await read_reply(reader)).status for _ in range(1000)} == {200}


async def test_a_reply_that_breaks_off_unread_does_not_hold_its_connection(
    cluster, accepted, monkeypatch
):
    async def break_off(app, scope, receive, send):
        await send({"status": 200, "headers": []})
        await send({"body": bytes(16 << 20), "more_body": True})

    gateway, _ = await cluster.start(1)
    monkeypatch.setattr("gateway.app.Gateway.__call__", break_off)
    monkeypatch.setattr("gateway.http.client_connection.KEEP_ALIVE_SECONDS", 0.1)
    async with connect(gateway) as (reader, writer):
        writer.write(2 * (HEALTH + b"\r\n"))
        await reader.readline()
        await until(lambda: not undelivered_bytes(accepted[0]))


async def test_a_stop_ends_a_connection_that_is_refused_meanwhile(cluster, monkeypatch):
    async def outlast_the_drain(app, scope, receive, send):
        has_begun.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Future()

    def refuse_after(connection):
        close_when_idle(connection)
        writer.write(b"not HTTP\r\n\r\n")

    gateway, _ = await cluster.start(1)
    has_begun, close_when_idle = asyncio.Event(), ClientConnection.close_when_idle
    monkeypatch.setattr("gateway.app.Gateway.__call__", outlast_the_drain)
    monkeypatch.setattr(ClientConnection, "close_when_idle", refuse_after)
    monkeypatch.setattr("gateway.http.server.STOP_SECONDS", 0.1)
    async with connect(gateway) as (reader, writer):
        writer.write(HEALTH + b"\r\n")
        await has_begun.wait()
        async with asyncio.timeout(10):
            await gateway.stop()
        assert await is_closed(reader)


def random_request(random, name):
    """Return a valid request, the status that it should get, and the padding that is relayed."""
    fields = {"x-request-id": name} | random.choice([{}, {}, H2C])
    if random.random() < 0.3:
        method, path, status = random.choice([("GET", "/health", 200), ("HEAD", "/none", 404)])
        return head(fields, method, path), status, None
    padding = text(name, random.choice([0, 500, 30_000, 300_000]))
    body = json.dumps(chat(name, padding=padding, stream=random.random() < 0.3)).encode()
    key, status = random.choice([(KEY, 200), (KEY, 200), ("wrong", 401)])
    if random.random() < 0.5:
        sent = request(body, fields, key=key)
    else:
        chunks = (b"%x\r\n%b\r\n" % (len(each), each) for each in [*cut(random, body), b""])
        sent = head(fields | {"transfer-encoding": "chunked"}, key=key) + b"".join(chunks)
    return sent, status, padding if status == 200 else None


def cut(random, data):
    start = 0
    while start < len(data):
        size = random.choice([1, 2, 30, 200, 5000, 100_000])
        yield data[start : start + size]
        start += size


@pytest.mark.parametrize("slice_seconds", [0, 1])
async def test_however_pipelined_requests_are_cut_each_gets_its_reply_in_order(
    cluster, monkeypatch, slice_seconds
):
    monkeypatch.setattr("gateway.http.loop_time.SLICE_SECONDS", slice_seconds)
    gateway, [engine] = await cluster.start(1)

    async def converse(seed):
        random, names = Random(seed), [f"{seed}-{number}" for number in range(8)]
        requests, statuses, paddings = zip(*(random_request(random, n) for n in names), strict=True)
        async with connect(gateway) as (reader, writer):
            for piece in cut(random, b"".join(requests)):
                writer.write(piece)
                await asyncio.sleep(random.choice([0, 0, 0.002]))
            for name, status in zip(names, statuses, strict=True):
                if status == 404:
                    # This is the reply to a HEAD, and has no body.
                    assert f"id: {name}\r\n".encode() in await reader.readuntil(b"\r\n\r\n")
                else:
                    reply = await read_reply(reader)
                    assert (reply.headers["x-request-id"], reply.status) == (name, status)
        return {name: each for name, each in zip(names, paddings, strict=True) if each is not None}

    async with asyncio.timeout(60):
        expected = await asyncio.gather(*map(converse, range(25)))
    received = {each.headers["x-request-id"]: json.loads(each.body) for each in engine.received}
    assert {name: body["padding"] for name, body in received.items()} == ChainMap(*expected)
    await until(lambda: gateway.is_idle and not gateway.service.budget.held_bytes)
