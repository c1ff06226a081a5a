import asyncio

import pytest

from engines.tasks import background


@pytest.mark.parametrize("turns", range(1, 8))
async def test_a_cancellation_is_not_lost_while_a_block_fails(turns):
    async def retry_for_ever():
        while True:
            try:
                async with background(asyncio.sleep(3600)):
                    await asyncio.sleep(0)
                    raise ConnectionError
            except ConnectionError:
                if task.cancelling():
                    return "it would have gone on"

    task = asyncio.create_task(retry_for_ever())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
