"""A fault in any background task is retried and shown, or ends the gateway with its cause."""

import asyncio
import errno
import os
import resource
import signal
import socket
from contextlib import ExitStack
from dataclasses import replace

import pytest

from engines import supervisor
from engines.errors import SetupError
from engines.lifecycle.phases import Phase
from engines.process import restarts, tree
from gateway.config import Settings
from gateway.runtime.sighup import handling_sighup
from tests.support.cluster import KEY, chat, until
from tests.support.processes import LAUNCH, SIM, wait_for


def fail(monkeypatch, owner, name, error, times=1):
    """Make the next calls of a function raise. Return the list of the errors still to come."""
    original, errors = getattr(owner, name), [error] * times

    def failing(*args, **kwargs):
        if errors:
            raise errors.pop()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    return errors


async def problems(gateway):
    return " ".join((await gateway.get("/status")).json["problems"])


@pytest.fixture
async def launched(cluster):
    gateway = await cluster.gateway(model="sim", engine_command=SIM, workers=1)
    [worker] = gateway.service.workers
    return gateway, worker


@pytest.mark.parametrize("error", [OSError(errno.EMFILE, "Too many open files"), KeyError("bug")])
async def test_a_restart_that_fails_in_the_gateway_is_shown_and_retried(
    launched, monkeypatch, error
):
    gateway, worker = launched
    pending = fail(monkeypatch, tree, "spawn", error)
    os.kill(worker.pid, signal.SIGKILL)
    await until(lambda: not pending and worker.phase is Phase.BACKING_OFF)
    assert type(error).__name__ in await problems(gateway)
    await until(lambda: worker.accepts_requests)
    assert (await gateway.post(chat())).status == 200


async def test_a_long_shortage_of_descriptors_is_no_reason_to_give_up(cluster, monkeypatch):
    monkeypatch.setattr(restarts, "MAX_DELAY_SECONDS", 0.01)
    [worker] = (await cluster.gateway(model="sim", engine_command=SIM, workers=1)).service.workers
    shortage = OSError(errno.EMFILE, "Too many open files")
    pending = fail(monkeypatch, tree, "spawn", shortage, times=2 * restarts.ATTEMPTS_AFTER_SERVING)
    os.kill(worker.pid, signal.SIGKILL)
    await until(lambda: not pending and worker.accepts_requests)


async def test_a_start_that_can_not_even_create_its_process_times_out(launched, monkeypatch):
    gateway, worker = launched
    worker.timeouts = replace(worker.timeouts, start_seconds=0.1)
    monkeypatch.setattr(tree, "spawn", lambda *_, **__: asyncio.Future())
    os.kill(worker.pid, signal.SIGKILL)
    await until(lambda: worker.restarts and worker.phase is Phase.BACKING_OFF)
    assert "TimeoutError" in await problems(gateway)


async def test_a_bug_while_a_worker_serves_restarts_it(launched, monkeypatch):
    gateway, worker = launched
    fail(monkeypatch, gateway.service.router, "worker_probed", KeyError("bug"))
    await until(lambda: worker.phase is Phase.BACKING_OFF)
    assert "KeyError" in await problems(gateway)
    await until(lambda: worker.accepts_requests)
    assert (await gateway.post(chat())).status == 200


async def test_a_first_start_that_keeps_failing_in_the_gateway_ends_with_the_cause(
    cluster, monkeypatch
):
    fail(monkeypatch, tree, "spawn", OSError(errno.EMFILE, "Too many open files"), times=99)
    with pytest.raises(SetupError, match=r"(?s)Too many open files.*ulimit"):
        await cluster.gateway(model="sim", engine_command=SIM, workers=1)


def test_a_worker_comes_back_after_the_gateway_has_run_out_of_descriptors(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "1").ready()
    [worker] = gateway.workers
    resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (64, 64))
    with ExitStack() as idle:
        for _ in range(100):
            idle.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
        gateway.expect("Can't accept connections")
        worker.kill()
        gateway.expect(r"could not run its process.*Too many open files")
    wait_for(lambda: gateway.post(chat()).status == 200, explain=lambda: gateway.output)


async def test_an_attached_worker_is_watched_again_after_a_bug(cluster, monkeypatch):
    gateway, [engine] = await cluster.start(1)
    pending = fail(monkeypatch, gateway.service.router, "worker_probed", KeyError("bug"))
    await until(lambda: not pending and gateway.service.supervisor.problems)
    await until(lambda: gateway.worker(engine).accepts_requests)
    assert f"worker {engine.name}" in await problems(gateway)
    assert (await gateway.post(chat())).status == 200


async def test_workers_still_wake_after_the_controller_has_crashed(cluster, monkeypatch):
    [engine] = await cluster.engines(1, dev_mode=True)
    gateway = await cluster.gateway([engine])
    assert (await gateway.post(None, "/sleep?model=sim")).status == 200
    fail(monkeypatch, gateway.service.controller, "_review", KeyError("bug"), times=2)
    assert (await gateway.post(chat())).status == 200
    assert "'worker controller' has crashed 2 time(s)" in await problems(gateway)


async def test_a_controller_that_keeps_crashing_ends_the_gateway(cluster, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_ESSENTIAL_CRASHES", 3)
    gateway, _ = await cluster.start(1)
    fail(monkeypatch, gateway.service.controller, "_review", KeyError("bug"), times=99)
    with pytest.raises(SetupError, match="'worker controller' keeps crashing: KeyError"):
        await asyncio.wait_for(gateway.service.until_failed(), 30)


@pytest.mark.parametrize("error", [SetupError("Bad file.", "Fix it."), KeyError("bug")])
async def test_sighup_works_after_a_failed_reload(cluster, error):
    [engine] = await cluster.engines(1)
    errors = [error]

    def read_settings():
        if errors:
            raise errors.pop()
        return Settings(static_backends=[engine.url], api_key=KEY, aliases={"new": "sim"})

    gateway = await cluster.gateway([engine], read_settings)
    service, handler = gateway.service, signal.getsignal(signal.SIGHUP)
    try:
        async with handling_sighup(service, pytest.fail):
            signal.raise_signal(signal.SIGHUP)
            await until(lambda: service.reloader.problem or service.supervisor.problems)
            assert str(error) in await problems(gateway)
            signal.raise_signal(signal.SIGHUP)
            await until(lambda: "new" in service.fleet.cards())
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert "Bad file" not in await problems(gateway)


async def test_a_bug_in_a_reload_leaves_the_old_settings_in_force(cluster, monkeypatch):
    gateway, reload = await cluster.reloading(await cluster.engines(1))
    fail(monkeypatch, gateway.service.reconciler, "update_launched", KeyError("bug"))
    assert (await reload(max_queue=7)).status == 500
    assert gateway.service.settings.max_queue != 7
    new_connection = await cluster.client(gateway.url)
    assert (await new_connection.post(chat())).status == 200


async def test_redis_is_found_working_again_without_the_prefix_index(
    cluster, redis_server, monkeypatch
):
    gateway, _ = await cluster.start(1, redis_url=redis_server.url)
    redis = gateway.service.redis
    redis_server.stop()
    await until(lambda: redis.problem)
    monkeypatch.setattr(gateway.service.redis_index, "sync", lambda: asyncio.sleep(0))
    redis_server.start()
    await until(lambda: not redis.problem)


async def test_a_read_only_redis_stays_unusable(cluster, redis_server):
    redis_server.client.config_set("min-replicas-to-write", 1)
    gateway, _ = await cluster.start(1, redis_url=redis_server.url)
    await gateway.service.redis.check()
    assert "Redis is unusable" in await problems(gateway)
