"""Which key reaches an attached engine that has no backend_api_key."""

import os
from dataclasses import replace

import pytest

from engines.vllm.client import EngineFault
from tests.support.cluster import KEY, chat, until


async def attach(cluster, backends, **settings):
    del os.environ["KVGATE_BACKEND_API_KEY"]
    return await cluster.gateway(backends, **settings)


@pytest.mark.parametrize("api_key", [KEY, []], ids=["given", "generated"])
async def test_the_admins_key_is_not_tried_on_an_engine(cluster, api_key):
    [engine] = await cluster.engines(1)
    gateway = await attach(cluster, [engine], api_key=api_key)
    gateway.key = gateway.service.key
    await engine.crash()
    engine.options = replace(engine.options, api_key=gateway.key)
    await engine.start()
    with pytest.raises(EngineFault, match=r"needs an API key \(401\); set KVGATE_BACKEND_API_KEY"):
        await gateway.worker(engine).client.probe()


async def test_vllm_api_key_goes_only_to_an_engine_that_has_needed_it_from_the_start(cluster):
    os.environ["VLLM_API_KEY"] = KEY
    [guarded], [bare] = await cluster.engines(1), await cluster.engines(1, api_key=None)
    gateway = await attach(cluster, [guarded, bare], routing_logic="roundrobin")
    assert [(await gateway.post(chat())).status for _ in range(2)] == [200, 200]
    assert guarded.received[0].headers["authorization"] == f"Bearer {KEY}"
    assert "authorization" not in bare.received[0].headers

    await bare.crash()
    bare.options = guarded.options
    await bare.start()
    await until(lambda: "needs an API key" in gateway.worker(bare).status.detail)


async def test_a_gateway_with_the_same_key_is_sent_one_without_an_admins_rights(cluster):
    host, _ = await cluster.start(1)
    front = await attach(cluster, [host])
    [worker] = front.service.fleet.workers
    assert (await front.post(chat())).status == 200
    statuses = [(await worker.client.call("GET", path))[0] for path in ("/metrics", "/status")]
    assert statuses == [200, 403]
