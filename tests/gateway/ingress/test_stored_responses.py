import asyncio
import json

import pytest
from aiohttp import web

from gateway.ingress.response_owners import ResponseOwners, new_response_id
from tests.support.cluster import KEY, named_key, using

PATH = "/v1/responses"
KEYS = [named_key("ann"), named_key("bob"), named_key("root", role="admin")]


async def make(gateway, key, **fields):
    answer = await gateway.post({"input": "private"} | fields, PATH, using(key))
    assert answer.status == 200
    if fields.get("stream"):
        return json.loads(answer.body.split(b"data: ")[1].split(b"\n")[0])["response"]["id"]
    return answer.json["id"]


async def statuses(gateway, key, made):
    """The statuses of reading, cancelling and continuing a response."""
    answers = [
        await gateway.get(f"{PATH}/{made}", using(key)),
        await gateway.post(None, f"{PATH}/{made}/cancel", using(key)),
        await gateway.post({"input": "more", "previous_response_id": made}, PATH, using(key)),
    ]
    return {answer.status for answer in answers}


async def delete(gateway, key, made):
    return await gateway.call("DELETE", f"{PATH}/{made}", headers=using(key))


@pytest.mark.parametrize("stream", [False, True])
async def test_only_its_key_reaches_a_response_through_any_gateway(cluster, stream):
    gateway, engines = await cluster.start(keys=KEYS)
    made = await make(gateway, "ann", stream=stream)
    for each in (gateway, await cluster.gateway(engines, keys=KEYS)):
        for other in ("bob", "root", KEY):
            assert await statuses(each, other, made) == {404}
            assert (await delete(each, other, made)).status == 404
        assert await statuses(each, "ann", made) == {200}
    theirs, missing = [await gateway.get(f"{PATH}/{id}", using("bob")) for id in (made, "resp_0")]
    assert theirs.body == missing.body


async def test_a_response_whose_owner_is_unknown_is_for_admins(cluster):
    gateway, engines = await cluster.start(keys=KEYS)
    other = await cluster.gateway(engines, keys=KEYS)
    made = await make(gateway, KEY)
    assert await statuses(gateway, "root", made) == await statuses(other, "ann", made) == {404}
    assert await statuses(other, KEY, made) == {200}


@pytest.mark.parametrize("key", ["ann", KEY])
async def test_the_sdk_deletes_a_response(cluster, key):
    gateway, _ = await cluster.start(keys=KEYS)
    made, kept = await make(gateway, key), await make(gateway, key)
    await gateway.sdk().with_options(api_key=key).responses.delete(made)
    assert await statuses(gateway, key, made) == {404}
    assert (await delete(gateway, key, made)).status == 404
    assert (await delete(gateway, key, kept)).json == {
        "id": kept,
        "object": "response",
        "deleted": True,
    }


async def test_redis_shares_deletions_and_the_owners_of_other_ids(cluster, redis_server):
    gateway, engines = await cluster.start(keys=KEYS, redis_url=redis_server.url)
    other = await cluster.gateway(engines, keys=KEYS, redis_url=redis_server.url)
    for made in (await make(gateway, "ann"), await make(gateway, "ann", request_id="mine")):
        await asyncio.sleep(0.1)
        assert await statuses(other, "root", made) == {404}
        assert await statuses(other, "ann", made) == {200}
        assert (await delete(other, "ann", made)).status == 200
        assert await statuses(gateway, "ann", made) == {404}
    made = await make(gateway, "ann")
    redis_server.stop()
    assert [await statuses(other, key, made) for key in ("ann", "bob")] == [{200}, {404}]


async def test_no_key_can_store_over_anothers_response(cluster):
    gateway, engines = await cluster.start(keys=KEYS)
    taken = [await make(gateway, "ann"), await make(gateway, "ann", request_id="mine")]
    taken += [await make(gateway, KEY), new_response_id("ann"), 'a"']
    for each in (gateway, await cluster.gateway(engines, keys=KEYS)):
        for request_id in taken:
            answer = await each.post({"input": "a", "request_id": request_id}, PATH, using("bob"))
            assert (answer.status, answer.json["error"]["param"]) == (400, "request_id")


async def test_the_owner_is_known_if_the_engine_chooses_its_own_id(cluster):
    async def own_id(_request):
        return web.json_response({"id": "resp_own"})

    gateway, [engine] = await cluster.start(1, keys=KEYS)
    engine.engine.fault = own_id
    made = await make(gateway, "ann")
    answers = [await gateway.post(None, f"{PATH}/{made}/cancel", using(k)) for k in ("ann", "bob")]
    assert [answer.status for answer in answers] == [200, 404]


async def test_a_request_that_stores_nothing_is_not_changed(cluster):
    gateway, [engine] = await cluster.start(1, keys=KEYS)
    await make(gateway, "ann", store=False)
    assert json.loads(engine.received[0].body) == {"input": "private", "store": False}


async def test_the_oldest_owners_are_forgotten_and_deletions_are_not(cluster, monkeypatch):
    monkeypatch.setattr("gateway.ingress.response_owners.MAX_ENTRIES", 2)
    gateway, _ = await cluster.start(1, keys=KEYS)
    ann, owners = gateway.service.settings.keys[0], ResponseOwners(None, gateway.service.supervisor)
    await owners.delete("gone")
    for made in "abc":
        owners.record(made, "ann")
    assert [await owners.is_owner(ann, made) for made in ("gone", "a", "b")] == [False, None, True]
