import base64
import json
from ipaddress import ip_address

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.keys import inference_key_of
from gateway.request import media_fetch
from gateway.request.rewrite import replace_values
from tests.support.cluster import CHAT, FOREVER, KEY, chat, named_key, until, using
from tests.support.processes import LAUNCH
from tests.support.sockets import connect, read_reply, request

KEYS = [named_key(name, cache_group="all") for name in ("ann", "bob")]
PICTURE = bytes(range(256)) * 800
INLINE = f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"


async def start(cluster, **settings):
    """The simulated engine takes a picture's base64 for a long text, so it is made fast."""
    [engine] = await cluster.engines(1, speed=1000)
    return await cluster.gateway([engine], keys=KEYS, **settings), [engine]


def showing(url, **more):
    return chat([{"type": "image_url", "image_url": {"url": url}, **more}])


def places(url):
    """Each route with a body, for every place in which vLLM reads a URL."""
    image = {"type": "image", "source": {"type": "url", "url": url}}
    part = {"type": "input_image", "image_url": url}
    return [
        (CHAT, showing(url)),
        (CHAT, chat(["text", {"audio_url": url}, {"video_url": {"url": url}}])),
        ("/v1/chat/completions/batch", {"messages": [showing(url)["messages"]]}),
        ("/v1/messages", chat([{"type": "tool_result", "content": [image]}])),
        ("/v1/messages/count_tokens", chat([image])),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [part]}]}),
        ("/tokenize", showing(url)),
        ("/v1/rerank", {"query": "a", "documents": {"content": [part]}}),
        ("/v2/embed", {"images": [url], "inputs": [{"content": [part]}]}),
        ("/v1/systemone", {"videos": [url]}),
    ]


@pytest.fixture
async def site():
    """A server on 127.0.0.1 and 127.0.0.2, which notes the address and host of each request."""

    async def serve(request):
        asked.append((request.transport.get_extra_info("sockname")[0], request.url.host))
        if "to" in request.query:
            raise web.HTTPFound(request.query["to"] or request.path_qs)
        return web.Response(body=PICTURE, content_type="image/png")

    asked, app = [], web.Application()
    app.router.add_get("/", serve)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    port = runner.addresses[0][1]
    await web.TCPSite(runner, "127.0.0.2", port).start()
    yield port, asked
    await runner.cleanup()


async def test_no_inference_key_has_a_private_address_fetched(cluster, site):
    port, asked = site
    gateway, [engine] = await start(cluster)
    cases = places(f"http://127.0.0.1:{port}/")
    hosts = ["localhost", "2130706433", "127.1", "0x7f.0.0.1", "[::ffff:127.0.0.1]", "0.0.0.0"]
    cases += [(CHAT, showing(f"http://{host}:{port}/")) for host in hosts]
    cases += [
        (CHAT, showing(f"{start}://127.0.0.1:{port}/")) for start in ("HTTP", " http", "httpx")
    ]
    for path, body in cases:
        for key in ("ann", inference_key_of(KEY)):
            answer = await gateway.post(body, path, using(key))
            assert (answer.status, "media URL" in answer.body.decode()) == (400, True), body
    assert (asked, list(engine.received)) == ([], [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_the_engine_gets_the_content_in_place_of_each_url(cluster, site, encoding):
    gateway, [engine] = await start(cluster, media_hosts="127.0.0.0/8")
    url = f"http://127.0.0.1:{site[0]}/"
    for (path, body), (_, expected) in zip(places(url), places(INLINE), strict=True):
        await gateway.post(json.dumps(body).encode(encoding), path, using("ann"))
        sent = json.loads(engine.received[-1].body)
        assert {name: sent[name] for name in expected} == expected


async def test_a_port_out_of_range_does_not_wrap_around(cluster):
    [engine] = engines = await cluster.engines(1)
    gateway = await cluster.gateway(engines, keys=[named_key("ann")], media_hosts=["127.0.0.1"])
    url = f"http://127.0.0.1:{engine.port + (1 << 16)}/health"
    body = chat([{"type": "image_url", "image_url": {"url": url}}])
    answer = await gateway.post(body, headers=using("ann"))
    assert (answer.status, b"out of range" in answer.body) == (400, True)


async def test_what_is_no_remote_medium_stays_as_it_is(cluster, site):
    gateway, [engine] = await start(cluster)
    arguments = {"image_url": f"http://127.0.0.1:{site[0]}/", "uuid": "a"}
    body = chat([{"type": "tool_use", "input": arguments}, {"image_url": "DATA:,"}])
    await gateway.post(body | {"documents": [arguments]}, "/v1/messages", using("ann"))
    sent = json.loads(engine.received[-1].body)
    assert (sent["messages"], sent["documents"]) == (body["messages"], [arguments])
    for_admin = showing(arguments["image_url"])
    await gateway.post(for_admin)
    assert json.loads(engine.received[-1].body) == for_admin


async def test_neither_a_redirect_nor_a_second_lookup_leads_elsewhere(cluster, site, monkeypatch):
    port, asked = site
    answers = iter(["127.0.0.2", "127.0.0.2", "127.0.0.1"])

    async def resolve(_host):
        return [ip_address(next(answers, "127.0.0.2"))]

    monkeypatch.setattr(media_fetch, "_resolve", resolve)
    gateway, _ = await start(cluster, media_hosts="127.0.0.2")
    url = f"http://pictures.invalid:{port}/"
    for query, said in (("", "tok"), ("?to=/", "media_hosts"), ("?to=", "10 redirects")):
        assert said in (await gateway.post(showing(url + query), CHAT, using("ann"))).body.decode()
    assert set(asked) == {("127.0.0.2", "pictures.invalid")}


async def test_a_urls_credentials_and_the_next_address_are_used(cluster, monkeypatch):
    async def resolve(_host):
        return [ip_address("127.0.0.3"), ip_address("127.0.0.1")]

    async def serve(request):
        is_known = request.headers["authorization"] == "Basic " + base64.b64encode(b"a:b@").decode()
        return web.Response(status=200 if is_known else 401, body=b"abc", content_type="image/png")

    monkeypatch.setattr(media_fetch, "_resolve", resolve)
    gateway, [engine] = await start(cluster, media_hosts="127.0.0.0/8")
    async with RawTestServer(serve) as server:
        await gateway.post(
            showing(f"http://a:b%40@pictures.invalid:{server.port}/"), CHAT, using("ann")
        )
    assert b'"data:image/png;base64,YWJj"' in engine.received[-1].body


async def test_media_count_towards_the_size_of_a_body(cluster, site):
    gateway, _ = await start(cluster, media_hosts="localhost", max_body_size="512KiB")
    part = {"image_url": f"http://localhost:{site[0]}/"}
    answers = [
        await gateway.post(chat([part] * count), CHAT, using("ann")) for count in (1, 2, 300)
    ]
    assert [answer.status for answer in answers] == [200, 413, 400]


async def test_a_failed_fetch_does_not_harm_the_connections_next_request(cluster):
    gateway, [engine] = await start(cluster)
    recent = gateway.service.observer.recent
    async with connect(gateway) as (reader, writer):
        writer.write(request(showing(f"http://127.0.0.1:{engine.port}/health"), key="ann"))
        assert (await read_reply(reader)).status == 400
        writer.write(request(chat(stream=True, max_tokens=FOREVER), key="ann"))
        await reader.readuntil(b"data:")
    await until(lambda: len(recent) == 2)
    assert (recent[1].status, recent[1].error) == (499, None)


def test_a_launched_engines_own_list_of_hosts_holds(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "1", "--allowed-media-domains", "localhost").ready()
    gateway.key = inference_key_of(gateway.key)
    assert (
        "answers 401"
        in gateway.post(showing(gateway.url.replace("127.0.0.1", "localhost") + "/version")).message
    )
    assert "media_hosts" in gateway.post(showing(gateway.url + "/version")).message


@pytest.mark.parametrize(
    ("addresses", "is_public"),
    [
        ("8.8.8.8 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::808:808", True),
        ("10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 0.0.0.0", False),
        ("::1 :: fe80::1 fd00::1 fec0::1", False),
        ("::ffff:100.64.0.1 64:ff9b::a00:1 2002:7f00:1:: ::7f00:1", False),
    ],
)
def test_which_addresses_are_public(addresses, is_public):
    assert {media_fetch.is_public(ip_address(each)) for each in addresses.split()} == {is_public}


async def test_a_medium_has_one_id_for_one_key_and_another_for_the_next(cluster):
    gateway, [engine] = await start(cluster)

    async def sent_id(key, uuid):
        await gateway.post(showing("data:,", uuid=uuid), CHAT, using(key))
        return json.loads(engine.received[-1].body)["messages"][0]["content"][0]["uuid"]

    anns = await sent_id("ann", "page")
    assert await sent_id("ann", "page") == anns
    others = [await sent_id(key, uuid) for key in ("bob", KEY) for uuid in ("page", anns)]
    assert len({anns, await sent_id("ann", "other"), *others}) == 6


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
)


@settings(derandomize=True, deadline=None)
@given(JSON, JSON, st.sampled_from(["utf-8", "utf-8-sig"]), st.randoms())
def test_any_values_can_be_replaced_even_behind_a_doubled_field(shadowed, value, encoding, random):
    chosen = {}

    def replaced(value, path):
        if random.random() < 0.3:
            return chosen.setdefault(path, f"é{len(chosen)}")
        if isinstance(value, dict):
            return {name: replaced(value[name], (*path, name)) for name in value}
        if isinstance(value, list):
            return [replaced(member, (*path, index)) for index, member in enumerate(value)]
        return value

    expected = {"a": replaced(value, ("a",))}
    texts = [json.dumps(each, ensure_ascii=False, indent=1) for each in (shadowed, value)]
    raw = f'{{"a":{texts[0]}, "a" : {texts[1]}}}'.encode(encoding)
    for start, end, replacement in sorted(replace_values(raw, chosen).values(), reverse=True):
        raw = raw[:start] + replacement + raw[end:]
    assert json.loads(raw) == expected
