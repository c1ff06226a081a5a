"""Background work never gets a person's request refused."""

from contextlib import AsyncExitStack

from tests.support.cluster import CHAT, FOREVER, chat

BATCH = {"x-kvgate-batch": "1"}


async def flood(stack, client, count):
    """Begin endless streams of background work, and return their statuses."""
    endless = chat(stream=True, max_tokens=FOREVER)
    opened = (client.open("POST", CHAT, endless, BATCH) for _ in range(count))
    return [(await stack.enter_async_context(each)).status for each in opened]


async def test_background_work_leaves_all_of_max_requests_to_others(cluster):
    gateway, _ = await cluster.start(1, max_requests=4)
    async with AsyncExitStack() as stack:
        assert await flood(stack, gateway, 4) == [200, 200, 503, 503]
        async with gateway.holding([chat()] * 5) as replies:
            assert [reply.status for reply in replies] == [200, 200, 200, 200, 503]
