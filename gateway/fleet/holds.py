"""Keeps workers awake for kvgate's own work, such as loading an adapter or testing a KV tier."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from engines.lifecycle.activity import Hold
from engines.lifecycle.worker import Worker
from engines.tasks import now
from gateway.errors import unavailable


@asynccontextmanager
async def holding_awake(
    workers: Sequence[Worker], queue_seconds: float, *, is_use: bool = False
) -> AsyncIterator[None]:
    """Start or wake the workers, and keep them awake for the length of the block.

    This waits as long as a request would, and then raises Unavailable. With `is_use`, the block
    resets the workers' idle time, as a request does.
    """
    holds = {worker: Hold(now(), is_use) for worker in workers}
    for worker, hold in holds.items():
        worker.activity.holds.add(hold)
    try:
        for worker in workers:
            worker.announce_change()
        for worker, hold in holds.items():
            await _until_ready(worker, hold.since + queue_seconds)
            hold.is_granted = True
        yield
    finally:
        for worker, hold in holds.items():
            worker.activity.release(hold, now())


async def _until_ready(worker: Worker, deadline: float) -> None:
    try:
        async with asyncio.timeout_at(deadline + worker.may_stop * worker.timeouts.start_seconds):
            await worker.until(lambda: worker.accepts_requests or not worker.may_queue_for)
    except TimeoutError:
        raise unavailable("The worker was not ready within the queue_timeout", [worker]) from None
    if not worker.accepts_requests:
        raise unavailable("The worker is not expected to serve", [worker])
