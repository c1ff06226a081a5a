"""What a request gets while its model's only worker is being restarted."""

import asyncio
import os
import signal
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import psutil
import pytest

from engines.errors import StartError
from engines.lifecycle.phases import Phase
from engines.lifecycle.process_runner import EXIT_STATUS_SECONDS, ProcessRunner
from engines.process.restarts import keep_restarting
from engines.process.tree import is_alive
from tests.support.cluster import chat, until
from tests.support.processes import SIM, wait_for

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory"
CAUSE = "do not fit in memory"


@pytest.fixture
def launch(cluster):
    async def launch(**settings):
        """The engine's starts fail while the file `broken` exists."""
        flags = ["--sim-start-error", OUT_OF_MEMORY, "--sim-only-while", "broken"]
        gateway = await cluster.gateway(
            model="sim", engine_command=SIM, workers=1, engine_args=flags, **settings
        )
        [worker] = gateway.service.workers
        return gateway, worker

    return launch


async def crash(worker):
    os.kill(worker.pid, signal.SIGKILL)
    await until(lambda: worker.status.is_down)


async def test_a_request_waits_for_a_crashed_worker_though_the_gateway_is_not_ready(launch):
    gateway, worker = await launch()
    await crash(worker)
    ready, answer = await asyncio.gather(gateway.get("/ready"), gateway.post(chat()))
    assert (ready.status, answer.status, worker.restarts) == (503, 200, 1)
    assert (await gateway.get("/ready")).status == 200


@pytest.mark.unforked_sim
async def test_a_crash_is_named_by_its_exit_status_though_the_clean_up_is_slow(launch):
    _, worker = await launch()
    reaper = psutil.Process(worker.pid).parent()
    reaper.suspend()
    try:
        await crash(worker)
        await asyncio.sleep(2 * EXIT_STATUS_SECONDS)
    finally:
        reaper.resume()
    await until(lambda: worker.restarts == 1)
    assert "it was ended by SIGKILL" in worker.status.last_failure.cause


async def test_a_request_waits_through_one_failed_start(launch):
    gateway, worker = await launch()
    Path("broken").touch()
    await crash(worker)
    waiting = asyncio.create_task(gateway.post(chat()))
    await until(lambda: CAUSE in worker.status.detail)
    Path("broken").unlink()
    assert (await waiting).status == 200


async def test_the_wait_ends_at_the_queue_timeout(launch):
    gateway, worker = await launch(queue_timeout=0.1)
    await crash(worker)
    answer = await gateway.post(chat())
    assert (answer.status, "queue_timeout" in answer.message) == (503, True)


async def test_a_worker_that_keeps_failing_to_start_gives_requests_its_cause(launch):
    gateway, worker = await launch()
    Path("broken").touch()
    await crash(worker)
    has_waited = await gateway.post(chat())
    assert worker.restarts == 2
    await until(lambda: worker.phase is Phase.STARTING)
    during_next_start = await gateway.post(chat())
    for answer in (has_waited, during_next_start):
        assert (answer.status, CAUSE in answer.message) == (503, True)


@pytest.mark.unforked_sim
async def test_a_request_waits_if_it_finds_the_crash_before_the_gateway_has(launch):
    gateway, worker = await launch()
    engine = psutil.Process(worker.pid)
    await gateway.get("/health")
    engine.kill()
    # This holds up the event loop, so the gateway can't notice the crash meanwhile.
    wait_for(lambda: not is_alive(engine))
    assert (await gateway.post(chat())).status == 200


async def test_a_start_that_was_called_off_earns_a_bad_start_no_more_attempts():
    runner = ProcessRunner(Mock(phase=Phase.STARTING, hooks=[]))
    runner._enter, runner._until_start_is_desired = Mock(), AsyncMock()
    runner._until_free_to_start = AsyncMock(side_effect=[False, *[StartError("bad", "")] * 20])
    with pytest.raises(StartError, match="bad"):
        await keep_restarting(runner._run_once, AsyncMock())
    assert runner._until_free_to_start.await_count == 2
