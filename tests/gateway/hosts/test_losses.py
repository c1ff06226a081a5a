"""No request is lost with a host or a front."""

import asyncio
import signal
import socket
from contextlib import contextmanager

import pytest

from engines.vllm.client import EngineClient
from gateway.hosts.protocol import DEMAND_PATH
from loadtests.engine.dialects import numbers
from tests.support.cluster import chat, until, using
from tests.support.hosts import (
    EAGER,
    JOIN_KEY,
    PATIENT,
    configure,
    problems,
    start_front,
    start_host,
    streaming,
    until_states,
)
from tests.support.processes import SIM, wait_for

TOKENS = 400
BOTH = {"sim-0@a": "ready", "sim-0@b": "ready"}
IDLE_DEMAND = "gateway.hosts.protocol.IDLE_DEMAND_SECONDS"
IN_PROCESS = {"model": "sim", "engine_command": SIM, "on_demand": True}
IN_PROCESS |= {"no_local_workers": True, "join_key": JOIN_KEY}
COUNTING = {"engine_args": "--sim-counts"}


def two_hosts(kvgate, *flags, **options):
    front = start_front(kvgate, *configure(**COUNTING), *flags, **options)
    hosts = {f"sim-0@{name}": start_host(kvgate, front, name) for name in "ab"}
    until_states(front, BOTH)
    return front, hosts


@contextmanager
def stuck_on_a(kvgate, *flags, **options):
    """Begin a stream that would take minutes on host a. Then b joins, and can end it at once."""
    front = start_front(kvgate, *configure(**COUNTING), *flags, **options)
    slow = start_host(kvgate, front, "a", "--sim-speed", "0.02")
    until_states(front, {"sim-0@a": "ready"})
    with streaming(front, TOKENS) as (_, read):
        start_host(kvgate, front, "b", "--sim-speed", "20")
        until_states(front, BOTH)
        yield front, slow, read


def test_a_killed_hosts_stream_goes_on_at_another(kvgate):
    with stuck_on_a(kvgate) as (front, host, read):
        host.kill()
        assert read() == numbers(0, TOKENS)
    until_states(front, {"sim-0@b": "ready"})
    assert problems(front) == ["The host a is out of use: its connection broke."]


def test_a_silent_host_is_dropped_and_joins_again_when_it_is_back(kvgate):
    constants = PATIENT | {"gateway.hosts.link.LOST_AFTER_BEATS": 5}
    with stuck_on_a(kvgate, constants=constants) as (front, host, read):
        host.process.send_signal(signal.SIGSTOP)
        assert read() == numbers(0, TOKENS)
    wait_for(lambda: any("a is out of use: it has fallen silent" in p for p in problems(front)))
    host.process.send_signal(signal.SIGCONT)
    until_states(front, BOTH)
    wait_for(lambda: not problems(front))


def test_a_crashed_engines_stream_goes_on_and_its_host_restarts_it(kvgate):
    with stuck_on_a(kvgate) as (front, _, read):
        front.workers[0].kill()
        assert read() == numbers(0, TOKENS)
    wait_for(lambda: sum(engine["restarts"] for engine in front.engines) == 1)
    until_states(front, BOTH)


def test_a_host_that_is_told_to_stop_drains_first(kvgate):
    front, hosts = two_hosts(kvgate, "--drain-timeout", "60")
    with streaming(front, TOKENS) as (worker, read):
        leaving = hosts.pop(worker)
        leaving.process.terminate()
        assert {front.post(chat()).status for _ in range(20)} == {200}
        assert read() == numbers(0, TOKENS)
    assert leaving.process.wait(30) == 0
    until_states(front, dict.fromkeys(hosts, "ready"))
    assert "failed on" not in front.output
    assert (problems(front), "Traceback" in leaving.output) == ([], False)


def test_a_stream_that_outlasts_its_hosts_drain_goes_on_at_another(kvgate):
    with stuck_on_a(kvgate, "--drain-timeout", "0.01") as (front, host, read):
        host.process.terminate()
        assert read() == numbers(0, TOKENS)
    assert host.process.wait(30) == 0
    until_states(front, {"sim-0@b": "ready"})
    assert "failed on" in front.output
    assert (problems(front), "Traceback" in host.output) == ([], False)


async def test_a_hello_that_comes_after_its_host_has_left_is_no_problem(kvgate, cluster):
    front = await cluster.gateway(**IN_PROCESS)
    members = front.service.capacity.members
    host = await asyncio.to_thread(start_host, kvgate, front, "a")
    await until(lambda: list(members), 30)
    [hello] = (each.hello.model_dump(mode="json") for each in members)
    host.process.terminate()
    assert await asyncio.to_thread(host.process.wait, 30) == 0
    await until(lambda: not list(members))
    await front.post(hello, "/join", using(JOIN_KEY))
    await until(lambda: "host a" not in (task.get_name() for task in asyncio.all_tasks()))
    assert list(members.problems) == []


def test_hosts_keep_their_engines_through_a_restart_of_the_front(kvgate):
    front, _ = two_hosts(kvgate)
    pids = {engine["pid"] for engine in front.engines}
    front.kill()
    front = start_front(kvgate, *configure(**COUNTING), port=front.port)
    assert front.post(chat()).status == 200
    until_states(front, BOTH)
    assert {engine["pid"] for engine in front.engines} == pids


def test_fronts_share_hosts_through_redis_and_outlive_each_other(kvgate, redis_server):
    shared = ("--redis-url", redis_server.url)
    first, hosts = two_hosts(kvgate, *shared)
    second = start_front(kvgate, *configure(**COUNTING), *shared)
    until_states(second, BOTH)
    assert all(b"https" not in each for each in redis_server.client.hvals("kvgate:v1:hosts"))
    assert second.call("/drain?id=sim-0@a", {}).status == 200
    until_states(first, BOTH | {"sim-0@a": "draining"})

    with streaming(first, TOKENS) as (_, read), streaming(second, TOKENS) as (_, read_other):
        first.process.terminate()
        assert read() == read_other() == numbers(0, TOKENS)
    assert first.process.wait(30) == 0
    assert second.post(chat()).worker == "sim-0@b"
    hosts["sim-0@a"].process.terminate()
    wait_for(lambda: redis_server.client.hlen("kvgate:v1:hosts") == 1)


def test_a_killed_hosts_next_run_has_its_name_and_clears_its_problem(kvgate, redis_server):
    front = start_front(kvgate, *configure(), "--redis-url", redis_server.url)
    killed = start_host(kvgate, front, "a")
    until_states(front, {"sim-0@a": "ready"})
    killed.kill()
    until_states(front, {"sim": "stopped"})
    # Redis still lists the old run, and a try to reach it now hangs as after a power cut.
    with socket.create_server(("127.0.0.1", killed.port)) as silent:
        silent.settimeout(30)
        with silent.accept()[0]:
            start_host(kvgate, front, "a")
            until_states(front, {"sim-0@a": "ready"})
        silent.accept()[0].close()
    assert (problems(front), front.output.count("is out of use")) == ([], 1)


def test_hosts_of_one_name_are_told_apart(kvgate):
    front = start_front(kvgate)
    start_host(kvgate, front, "a")
    until_states(front, {"sim-0@a": "ready"})
    second = start_host(kvgate, front, "a")
    until_states(front, {"sim-0@a": "ready", "sim-0@a.2": "ready"})
    second.expect(f"kvgate has joined {front.url} as a.2, with 1 worker")
    second.kill()
    until_states(front, {"sim-0@a": "ready"})
    assert problems(front) == ["The host a.2 is out of use: its connection broke."]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_host_without_a_front_exits_after_its_orphan_timeout(kvgate, fate):
    front = start_front(kvgate, constants=PATIENT | {IDLE_DEMAND: 0.1})
    constants = EAGER | {"gateway.join.fronts.SILENT_SECONDS": 1}
    host = start_host(kvgate, front, "a", "--orphan-timeout", "2", constants=constants)
    # A stalled front may not follow the host in time, which must end it too.
    wait_for(lambda: "The host a has joined" in front.output or host.process.poll())
    front.process.send_signal(fate)
    assert "No front has followed this host for 2 s" in host.failure(60)


async def test_an_idle_front_keeps_telling_its_host_that_it_is_there(kvgate, cluster, monkeypatch):
    async def call(client, method, path, *body, **options):
        answer = await real_call(client, method, path, *body, **options)
        statuses.extend([answer[0]] * path.startswith(DEMAND_PATH))
        return answer

    real_call, statuses = EngineClient.call, []
    monkeypatch.setattr(EngineClient, "call", call)
    monkeypatch.setattr(IDLE_DEMAND, 0.01)
    await asyncio.to_thread(start_host, kvgate, await cluster.gateway(**IN_PROCESS), "a")
    await until(lambda: statuses.count(200) >= 3, 30)
