import logging

import anthropic
import pytest

from gateway import errors
from tests.support.cluster import chat, named_key, until, using
from tests.support.sockets import connect, head, read_reply

NO_KEY = {"authorization": None}
ANN = using("ann")


async def logged_errors(gateway):
    return [record["error"] for record in (await gateway.get("/status")).json["recent"]]


async def test_the_root_leads_to_the_dashboard(cluster):
    gateway, _ = await cluster.start(1)
    for method in ("GET", "HEAD"):
        answer = await gateway.call(method, "/", headers=NO_KEY)
        assert (answer.status, answer.headers["content-type"][:9]) == (200, "text/html")


async def test_a_head_probe_is_not_logged_as_a_wrong_key(cluster):
    gateway, _ = await cluster.start(1)
    for path in ("/", "/api/hello", "/v1/messages"):
        await gateway.call("HEAD", path, headers=NO_KEY)
    assert await logged_errors(gateway) == []
    await gateway.call("HEAD", "/v1/models", headers=using("a guess"))
    assert await logged_errors(gateway) == ["invalid_api_key"]


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "lacks /v1"),
        ("/models", "lacks /v1"),
        ("/v1//models", "slash off the end of the client's base URL"),
        ("/v1/v1/messages", "a /v1 too many"),
        ("/v1/completions/", "slash"),
        ("/api/tags", "/docs"),
        ("/ui/other.js", "/docs"),
    ],
)
async def test_an_unknown_route_is_a_404_that_the_log_names(cluster, caplog, path, advice):
    caplog.set_level(logging.INFO)
    gateway, _ = await cluster.start(1, keys=[named_key("ann")])
    for headers in (ANN, {}):
        answer = await gateway.post(chat(), f"{path}?key=secret", headers)
        assert (answer.status, advice in answer.message) == (404, True)
    assert (caplog.text.count(f"POST '{path}'"), "secret" in caplog.text) == (2, False)
    assert await logged_errors(gateway) == ["unknown_route"] * 2
    assert (await gateway.get("/engines", ANN)).status == 403


async def test_a_path_can_not_forge_a_line_of_the_log(cluster, caplog):
    caplog.set_level(logging.INFO)
    gateway, _ = await cluster.start(1)
    await gateway.get("/a%0Aforged%1B")
    assert r"'/a\nforged\x1b'" in caplog.text


async def test_a_websocket_offer_gets_a_426(cluster):
    gateway, _ = await cluster.start(1)
    async with connect(gateway) as (reader, writer):
        offer = {"connection": "Upgrade", "upgrade": "WebSocket", "sec-websocket-version": 13}
        writer.write(head(offer, "GET", "/v1/responses"))
        assert (await read_reply(reader)).status == 426


async def test_errors_on_messages_have_both_shapes(cluster):
    gateway, _ = await cluster.start(1)
    for key, kind, code in [
        ("wrong", "authentication_error", "invalid_api_key"),
        (gateway.key, "not_found_error", "model_not_found"),
    ]:
        async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key) as client:
            with pytest.raises(anthropic.APIStatusError) as raised:
                await client.messages.create(**chat(model="none"))
        body = raised.value.body
        assert (body["type"], body["error"]["type"], body["error"]["code"]) == ("error", kind, code)


async def test_only_an_admin_is_told_about_the_workers(cluster):
    gateway, [engine] = await cluster.start(1, keys=[named_key("ann")])
    await engine.crash()
    failed = await gateway.post(chat(), headers=ANN)
    await until(lambda: not gateway.service.fleet.available)
    for answer in (failed, await gateway.post(chat(), headers=ANN)):
        assert (answer.status, engine.name in answer.message) == (503, False)
        assert answer.headers["retry-after"]
    assert engine.name in (await gateway.post(chat())).message


@pytest.mark.parametrize("family", [errors.WorkerFailed, errors.Unavailable, errors.ReplyTooSlow])
def test_every_error_about_workers_hides_its_details_and_keeps_its_headers(family):
    for kind in {family, *family.__subclasses__()} - {errors.Busy}:
        error = kind("/home/ann/log").without_details()
        assert (type(error), "/home" in str(error)) == (kind, False)
