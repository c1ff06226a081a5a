"""Keys' limits across gateways that share a real Redis."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from engines.supervisor import Supervisor
from gateway import redis_client
from gateway.access import shared_budgets, shared_limits
from gateway.access.limits import KeyLimiter, Slot
from gateway.access.shared_limits import SharedLimits
from gateway.config.keys import NamedKey
from gateway.errors import OverQuota
from gateway.priority import Priority
from gateway.redis_client import MAX_CONNECTIONS, RedisClient
from tests.support.cluster import CHAT, FOREVER, chat, named_key, until, using


@pytest.fixture
async def clients(redis_server):
    clients = [RedisClient(redis_server.url) for _ in range(2)]
    for client in clients:
        await client.check()
    yield clients
    for client in clients:
        await client.aclose()


@pytest.fixture
async def limiters(clients):
    async with AsyncExitStack() as stack:
        shared = [SharedLimits(client) for client in clients]
        for each in shared:
            await stack.enter_async_context(each.syncer.running("limits", Supervisor()))
        yield [KeyLimiter(each) for each in shared]


async def is_admitted(stack, limiter, key):
    slot = Slot(key.name, lambda: key, Priority.NORMAL)
    stack.callback(limiter.release, slot)
    try:
        await limiter.take(slot, None)
    except OverQuota:
        return False
    return True


async def test_a_burst_over_two_gateways_gets_exactly_its_limit(cluster, redis_server):
    engines = await cluster.engines(1)
    shared = {"keys": [named_key("ann", requests_per_minute=150)], "redis_url": redis_server.url}
    gateways = [await cluster.gateway(engines, **shared) for _ in range(2)]
    burst = (gateways[n % 2].post(chat(), headers=using("ann")) for n in range(400))
    assert Counter(answer.status for answer in await asyncio.gather(*burst)) == {200: 150, 429: 250}
    assert [gateway.service.redis.problem for gateway in gateways] == [None, None]


async def test_a_burst_takes_one_connection_and_frees_all_its_slots(limiters, redis_server):
    key = NamedKey(**named_key("ann", max_concurrent=1500))
    connections = len(redis_server.client.client_list())
    async with AsyncExitStack() as stack:
        burst = (is_admitted(stack, limiters[n % 2], key) for n in range(3000))
        assert sum(await asyncio.gather(*burst)) == 1500
    await until(lambda: not redis_server.client.keys("*:running:*"), seconds=5)
    assert len(redis_server.client.client_list()) == connections


async def test_a_gateway_that_stalls_does_not_blame_redis(clients, limiters, monkeypatch):
    monkeypatch.setattr(redis_client, "CALL_SECONDS", shared_limits.ASK_SECONDS)
    key = NamedKey(**named_key("ann", requests_per_minute=1))
    async with AsyncExitStack() as stack:
        assert await is_admitted(stack, limiters[0], key)
        second = asyncio.create_task(is_admitted(stack, limiters[1], key))
        for _ in range(3):
            await asyncio.sleep(0)
            time.sleep(1.2 * shared_limits.ASK_SECONDS)
        assert (await second, clients[1].problem) == (False, None)


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_request_that_leaves_while_it_asks_keeps_no_slot(limiters, turns):
    key = NamedKey(**named_key("ann", max_concurrent=1))
    async with AsyncExitStack() as stack:
        leaving = asyncio.create_task(is_admitted(stack, limiters[0], key))
        for _ in range(turns):
            await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait([leaving])
    async with AsyncExitStack() as stack:
        assert await is_admitted(stack, limiters[0], key)


async def test_a_frozen_redis_refuses_nobody(clients, limiters, redis_server):
    redis_server.process.send_signal(signal.SIGSTOP)
    async with AsyncExitStack() as stack:
        assert await is_admitted(stack, limiters[0], NamedKey(**named_key("a", max_concurrent=1)))
        assert clients[0].problem is None
        await until(lambda: clients[0].problem)


async def test_more_calls_than_connections_wait_their_turn(clients):
    async def call():
        [answer] = await clients[0].send(("INCR", "calls"))
        return answer

    count = 3 * MAX_CONNECTIONS
    assert set(await asyncio.gather(*(call() for _ in range(count)))) == set(range(1, count + 1))


async def test_a_long_request_keeps_its_slot_and_its_tokens(cluster, redis_server, monkeypatch):
    monkeypatch.setattr(shared_limits, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(shared_budgets, "RENEW_SECONDS", 0.05)
    keys = [named_key("ann", max_concurrent=2, tokens_per_day=10**6)]
    gateway, _ = await cluster.start(1, keys=keys, redis_url=redis_server.url)
    redis, endless = redis_server.client, chat(stream=True, max_tokens=FOREVER)
    async with gateway.open("POST", CHAT, endless, using("ann") | {"x-kvgate-batch": "1"}):
        names = [f"kvgate:v1:{kind}:ann" for kind in ("running", "background-running")]
        [slot] = redis.zrange(names[0], 0, -1)
        first = redis.zscore(names[0], slot)
        redis.delete("kvgate:v1:reserved:ann")
        await until(lambda: all(redis.zscore(name, slot) > first for name in names))
        await until(lambda: redis.exists("kvgate:v1:reserved:ann"))
    await until(lambda: not redis.exists(*names))
