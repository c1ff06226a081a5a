"""One name never stands for two models."""

import asyncio
import os
import socket
from contextlib import aclosing
from pathlib import Path
from unittest.mock import Mock

import pytest

from engines.errors import SetupError
from engines.lifecycle import weights
from engines.lifecycle.phases import Phase
from engines.models.identity import weights_digest
from engines.tasks import background
from engines.vllm.endpoint import Endpoint
from gateway.fleet.addresses import keep_claiming
from gateway.redis_client import RedisClient
from tests.support.cluster import chat, until
from tests.support.processes import SIM

LAUNCHED = {"model": "folder", "served_model_name": ["sim"], "engine_command": SIM}


def train(content):
    Path("folder").mkdir(exist_ok=True)
    Path("folder/model.safetensors").write_text(content)
    return weights_digest("folder")


async def listed_weights(gateway):
    return {card["id"]: card["weights"] for card in (await gateway.get("/v1/models")).json["data"]}


async def answering(gateway):
    return {(await gateway.post(chat())).worker for _ in range(4)}


@pytest.mark.parametrize("other_sleeps", [False, True])
async def test_replicas_follow_the_one_that_restarts_with_new_weights(cluster, other_sleeps):
    old = train("old")
    gateway = await cluster.gateway(**LAUNCHED, workers=2, aliases={"alias": "sim"})
    fleet = gateway.service.fleet
    first, other = fleet.workers
    assert await listed_weights(gateway) == {"sim": old, "alias": old}
    if other_sleeps:
        assert (await gateway.post({}, f"/sleep?id={other.name}")).status == 200

    new = train("new")
    assert fleet.weights_of("sim") == old
    os.kill(first.pid, 9)
    await until(lambda: first.weights == new, 60)
    assert {worker.weights for worker in fleet.serving("sim")} == {new}
    await until(lambda: first.phase is other.phase is Phase.READY and other.weights == new, 60)
    assert (await listed_weights(gateway))["sim"] == new
    assert len(fleet.serving("sim")) == 2


async def test_a_dormant_model_shows_its_files_and_a_wake_does_not_swap_them(cluster, monkeypatch):
    monkeypatch.setattr(weights, "POLL_SECONDS", 0.02)
    train("first")
    gateway = await cluster.gateway(**LAUNCHED, workers=1, on_demand=True)
    fleet = gateway.service.fleet
    [worker] = fleet.workers
    second = train("second")
    await until(lambda: fleet.weights_of("sim") == second)

    assert (await gateway.post(chat())).status == 200
    pid = worker.pid
    assert (await gateway.post({}, f"/sleep?id={worker.name}&level=2")).status == 200
    third = train("third")
    assert (await gateway.post(chat())).status == 200
    assert (worker.pid != pid, fleet.weights_of("sim")) == (True, third)


async def test_a_start_during_which_the_files_change_is_repeated(cluster):
    train("old")
    gateway = await cluster.gateway(**LAUNCHED, workers=1, on_demand=True)
    [worker] = gateway.service.fleet.workers
    async with asyncio.TaskGroup() as group:
        answer = group.create_task(gateway.post(chat()))
        await until(lambda: worker.pid)
        new = train("new")
    assert (answer.result().status, worker.restarts, worker.weights) == (200, 1, new)


async def test_an_attached_engine_with_other_weights_is_left_out_unless_it_is_vouched_for(cluster):
    [first] = await cluster.engines(1, names=["a", "sim"])
    [second] = await cluster.engines(1, names=["b", "sim"])
    gateway, reload = await cluster.reloading([first], routing_logic="roundrobin")
    urls = [second.url, first.url]
    assert (await reload(static_backends=urls)).status == 200
    assert await answering(gateway) == {first.name}
    assert await listed_weights(gateway) == {"a": "a", "sim": "a", "b": "b"}
    [problem] = (await gateway.get("/status")).json["problems"]
    assert f"{second.name} gets no request for sim" in problem

    assert (await reload(static_backends=urls, static_models=["sim", "sim"])).status == 200
    assert await answering(gateway) == {first.name, second.name}


async def test_a_front_gateway_tells_hosts_apart_by_their_content(cluster):
    old = train("old")
    first = await cluster.gateway(**LAUNCHED, workers=1)
    train("new")
    second = await cluster.gateway(**LAUNCHED, workers=1)
    front, reload = await cluster.reloading([first])
    await reload(static_backends=[first.url, second.url])
    assert await listed_weights(front) == {"sim": old}
    assert [worker.endpoint.url for worker in front.service.fleet.serving("sim")] == [first.url]


@pytest.mark.parametrize(
    "second",
    [
        {"model": "b", "served_model_name": ["a"]},
        {"model": "a", "engine_args": "--revision v2"},
        {"model": "b", "engine_args": "--lora-modules a=files"},
    ],
)
async def test_settings_that_give_one_name_to_two_models_are_refused(cluster, second):
    with pytest.raises(SetupError, match="The name a would stand for both"):
        await cluster.gateway(models=[{"model": "a"}, second], engine_command=SIM)


@pytest.mark.parametrize("other", [{"root": "other"}, {"host": "other"}, {}])
async def test_engines_with_one_url_share_their_keys_in_redis_only_if_they_are_one(
    redis_server, monkeypatch, other
):
    url, identities = "http://localhost:8001", []
    async with aclosing(RedisClient(redis_server.url)) as redis:
        await redis.check()
        for traits in ({}, other):
            monkeypatch.setattr(socket, "gethostname", lambda t=traits: t.get("host", "here"))
            models = {"sim": {"id": "sim", "root": traits.get("root", "folder")}}
            worker = Mock(endpoint=Endpoint(url), models=models, launch=None, identity=None)
            async with background(keep_claiming(redis, [worker])):
                await until(lambda w=worker: w.identity)
            identities.append(worker.identity)
    assert (identities[0], identities[1] == url) == (url, not other)
