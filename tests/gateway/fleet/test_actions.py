"""Control routes that do not wait, and restarts of workers that can't drain."""

import asyncio

import psutil
import pytest

from engines.lifecycle import worker as worker_module
from engines.lifecycle.phases import Phase
from tests.support.cluster import chat, until
from tests.support.processes import LAUNCH, SIM, wait_for


@pytest.fixture
def launch(cluster, monkeypatch):
    monkeypatch.setattr(worker_module, "SILENT_SECONDS", 1.5)

    async def launch(*flags, **settings):
        flags = ["--enable-sleep-mode", *flags]
        gateway = await cluster.gateway(
            model="sim", engine_command=SIM, workers=1, engine_args=flags, **settings
        )
        [worker] = gateway.service.workers
        return gateway, worker

    return launch


async def order(gateway, route):
    assert (await gateway.post(None, f"/{route}?id=sim-0&wait=false")).status == 200


async def test_an_action_goes_on_after_its_answer_until_the_next_calls_it_off(launch):
    gateway, worker = await launch()
    running = asyncio.create_task(gateway.post(chat(max_tokens=100_000)))
    await until(lambda: worker.activity.in_flight)
    await order(gateway, "sleep")
    await until(lambda: worker.phase is Phase.DRAINING)
    assert gateway.service.actions.describe(worker) == {"route": "sleep", "problem": None}
    await order(gateway, "wake_up")
    await until(lambda: worker.accepts_requests and not gateway.service.actions.describe(worker))
    assert not running.done()
    running.cancel()


def test_an_actions_failure_is_shown_until_the_worker_moves_on(kvgate):
    flags = ("--idle-park", "600", "--sim-checkpoint", "refused")
    gateway = kvgate(*LAUNCH, *flags, env={"CUDA_VISIBLE_DEVICES": "GPU-aa"}).ready()
    assert gateway.post({}, "/park?id=sim-0&wait=false").status == 200
    assert "sim-0 can't be parked" in wait_for(lambda: gateway.engines[0]["action"]["problem"])
    assert (gateway.post(chat()).status, gateway.engines[0]["action"]) == (200, None)


async def test_a_worker_that_is_starting_gets_a_new_process(launch):
    gateway, worker = await launch("--sim-start-seconds", "600", on_demand=True)
    await order(gateway, "wake_up")
    await until(lambda: worker.pid)
    first = worker.pid
    await order(gateway, "restart")
    await until(lambda: worker.pid not in (first, None), 30)
    assert (worker.restarts, worker.status.last_failure) == (1, None)


@pytest.mark.parametrize("route", ["wake_up", "sleep"])
@pytest.mark.unforked_sim
async def test_a_frozen_worker_is_a_problem_and_is_restarted_once(launch, route):
    gateway, worker = await launch(stall_timeout=600)
    await gateway.post(None, f"/{route}?id=sim-0")
    psutil.Process(first := worker.pid).suspend()
    await until(lambda: worker.is_silent)
    assert "sim-0 does not answer" in (await gateway.get("/status")).json["problems"][0]
    await order(gateway, "restart")
    await until(lambda: worker.accepts_requests and worker.pid != first, 30)
    assert ((await gateway.post(chat())).status, worker.restarts) == (200, 1)


@pytest.mark.unforked_sim
async def test_a_frozen_sleeper_is_replaced_unasked(launch):
    gateway, worker = await launch(stall_timeout=3)
    await gateway.post(None, "/sleep?id=sim-0")
    psutil.Process(worker.pid).suspend()
    await until(lambda: worker.restarts and worker.accepts_requests, 60)
    assert "did not answer for 3 s while asleep" in worker.status.last_failure.cause


async def test_a_crash_on_demand_counts_as_a_restart_only_once_it_is_started_again(launch):
    gateway, worker = await launch(on_demand=True)
    await gateway.post(chat())
    psutil.Process(worker.pid).kill()
    await until(lambda: worker.phase is Phase.DORMANT, 30)
    assert worker.restarts == 0
    assert ((await gateway.post(chat())).status, worker.restarts) == (200, 1)
