"""Engines under `uvicorn --workers`, while uvicorn's processes come and go."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from engines.process.tree import is_alive
from tests.support.cluster import chat
from tests.support.processes import SIM, wait_for

LAUNCHED = "Starting 1 worker"
BROKEN = "--sim-start-error torch.OutOfMemoryError --sim-only-while broken"


@pytest.fixture
def uvicorn(kvgate):
    def start(*models, **settings):
        config = {"engine_command": SIM, "workers": 1, "models": models, **settings}
        Path("kvgate.yaml").write_text(json.dumps(config))
        flags = "--workers", "2", "--timeout-worker-healthcheck", "20"
        program = "uvicorn", "gateway.app:app"
        return kvgate(*flags, program=program, env={"KVGATE_CONFIG": "kvgate.yaml"})

    return start


def started(gateway):
    gateway.expect(r"(?s)(Application startup complete.*){2}", 60)
    return gateway


def engines_of(gateway):
    engines = []
    for process in gateway.descendants:
        with suppress(psutil.Error):
            if process.cmdline()[1:3] == [SIM, "serve"]:
                engines.append(process)
    return engines


def leader_of(gateway):
    [engine] = engines_of(gateway)
    return engine.parent().parent()


@contextmanager
def answered_throughout(gateway):
    going = [True]

    def lane():
        statuses = set()
        while going:
            # uvicorn closes a new connection whose request has not arrived when a process stops.
            with suppress(OSError):
                statuses.add(gateway.post(chat(max_tokens=50)).status)
        return statuses

    with ThreadPoolExecutor() as pool:
        lanes = [pool.submit(lane) for _ in range(4)]
        try:
            yield
        finally:
            going.clear()
    assert [lane.result() for lane in lanes] == [{200}] * 4


@pytest.mark.parametrize("tiers", [{}, {"cache_dir": "kv"}], ids=["plain", "tiers"])
def test_a_rolling_restart_launches_the_engines_once_more_and_fails_no_request(uvicorn, tiers):
    gateway = started(uvicorn({"model": "sim"}, drain_timeout=600, **tiers))
    with answered_throughout(gateway):
        gateway.process.send_signal(signal.SIGHUP)
        gateway.expect(r"(?s)(Finished server process.*){2}", 90)
    assert gateway.post(chat()).status == 200
    assert gateway.output.count(LAUNCHED) == 2
    descendants = gateway.descendants
    gateway.process.terminate()
    gateway.process.wait(30)
    wait_for(lambda: not any(map(is_alive, descendants)))
    assert (gateway.output.count(LAUNCHED), "Traceback" in gateway.output) == (2, False)


def test_a_follower_takes_over_from_a_killed_leader_that_nobody_replaces(uvicorn):
    gateway = started(uvicorn({"model": "sim"}, idle_sleep=2))
    leader = leader_of(gateway)
    gateway.process.send_signal(signal.SIGSTOP)
    leader.kill()
    gateway.expect("takes over")
    assert gateway.post(chat()).status == 200
    assert gateway.output.count(LAUNCHED) == 2
    wait_for(lambda: [engine["state"] for engine in gateway.engines] == ["asleep"])


def test_a_stopping_follower_does_not_wait_for_engines_that_nobody_will_start(uvicorn):
    gateway = started(uvicorn({"model": "sim"}))
    leader = leader_of(gateway)
    leader.suspend()
    engines_of(gateway)[0].kill()
    gateway.expect("sim-0 failed")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.post, chat())
        wait_for(lambda: gateway.call("/status").json["queued"])
        gateway.process.send_signal(signal.SIGSTOP)
        [follower] = [p for p in leader.parent().children() if p != leader and p.net_connections()]
        follower.terminate()
        gateway.expect("Waiting for connections to close")
        leader.kill()
        assert "shutting down" in waiting.result().message
    assert gateway.output.count(LAUNCHED) == 1


def test_every_process_waits_for_a_crashed_engine(uvicorn):
    # The restart must outlast the gap between two probes, or one process may never see the crash.
    gateway = started(uvicorn({"model": "sim", "engine_args": "--sim-start-seconds 3"}))
    engines_of(gateway)[0].kill()
    gateway.expect(r"(?s)(sim-0 failed.*){2}")
    with ThreadPoolExecutor(16) as pool:
        assert {answer.status for answer in pool.map(gateway.post, [chat()] * 16)} == {200}


def test_every_process_serves_without_a_model_that_failed(uvicorn):
    Path("broken").touch()
    gateway = started(uvicorn({"model": "sim"}, {"model": "bad", "engine_args": BROKEN}))
    leader = leader_of(gateway)
    leader.suspend()
    assert gateway.post(chat()).status == 200
    refused = gateway.post(chat(model="bad"))
    assert (refused.status, "bad-0 failed to start" in refused.message) == (503, True)

    Path("broken").unlink()
    leader.kill()
    wait_for(lambda: gateway.post(chat(model="bad")).status == 200)


def test_a_model_that_cannot_start_stops_uvicorn(uvicorn):
    Path("broken").touch()
    gateway = uvicorn({"model": "bad", "engine_args": BROKEN})
    gateway.process.wait(60)
    assert "kvgate: bad-0 failed to start" in gateway.output
