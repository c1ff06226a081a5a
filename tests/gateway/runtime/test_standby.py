"""Engines under `uvicorn --workers`, while uvicorn's processes come and go."""

import asyncio
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from uvicorn import Config, Server

from engines.process.tree import is_alive
from gateway.app import create_app
from gateway.config import Settings
from loadtests.routers import free_port
from tests.support.cluster import KEY, chat, named_key, until
from tests.support.processes import SIM, wait_for

LAUNCHED = "Starting 1 worker"
BROKEN = "--sim-start-error torch.OutOfMemoryError --sim-only-while broken"
STANDBY = "waits as a standby"
# Each of these programs runs two gateways, of the models `a` and `b`.
PRELUDE = f"""
import multiprocessing, sys, uvicorn
from gateway.app import create_app
from gateway.config import Settings

def app_of(model):
    return create_app(Settings(model=model, engine_command={SIM!r}, workers=1, data_dir=model))
"""
TWO_PROCESSES = """
def serve(model, port):
    uvicorn.run(app_of(model), port=int(port))

if __name__ == "__main__":
    multiprocessing.Process(target=serve, args=("a", sys.argv[-1])).start()
    multiprocessing.Process(target=serve, args=("b", sys.argv[1])).start()
"""
TWO_APPS = """
import asyncio
apps = {name: app_of(name) for name in "ab"}

async def app(scope, receive, send):
    if scope["type"] == "http":
        _, name, path = scope["path"].split("/", 2)
        return await apps[name](scope | {"path": "/" + path}, receive, send)
    replies, orders = asyncio.Queue(), [asyncio.Queue() for _ in apps]
    tasks = [
        asyncio.create_task(one(scope, own.get, replies.put))
        for one, own in zip(apps.values(), orders)
    ]
    for _ in ("startup", "shutdown"):
        order = await receive()
        for own in orders:
            own.put_nowait(order)
            reply = await replies.get()
        await send(reply)
"""


def configure(*models, **settings):
    config = {"engine_command": SIM, "workers": 1, "models": models, **settings}
    Path("kvgate.yaml").write_text(json.dumps(config))


@pytest.fixture
def uvicorn(kvgate):
    def start(app="gateway.app:app", **options):
        # uvicorn also waits this long whenever it pings a process that is just exiting.
        flags = "--workers", "2", "--timeout-worker-healthcheck", "20"
        environment = {"KVGATE_CONFIG": "kvgate.yaml"} if Path("kvgate.yaml").exists() else {}
        return kvgate(*flags, program=("uvicorn", app), env=environment, **options)

    return start


def started(gateway):
    gateway.expect("Application startup complete", 60)
    gateway.expect(STANDBY, 60)
    return gateway


def keys_of(program):
    return [Path(path).read_text() for path in re.findall(r"API key file: (\S+)", program.output)]


def engines_of(gateway):
    engines = []
    for process in gateway.descendants:
        with suppress(psutil.Error):
            if process.cmdline()[1:3] == [SIM, "serve"]:
                engines.append(process)
    return engines


def server_of(gateway):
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


@pytest.mark.unforked_sim
def test_a_rolling_restart_launches_the_engines_once_more_and_fails_no_request(uvicorn):
    configure({"model": "sim"}, cache_dir="kv")
    gateway = started(uvicorn(key=None))
    [gateway.key] = keys_of(gateway)
    with answered_throughout(gateway):
        gateway.process.send_signal(signal.SIGHUP)
        gateway.expect(r"(?s)(Terminated child process.*){2}", 120)
        gateway.expect(r"(?s)(Application startup complete.*){2}", 60)
    assert gateway.post(chat()).status == 200
    descendants = gateway.descendants
    gateway.process.terminate()
    gateway.process.wait(30)
    wait_for(lambda: not any(map(is_alive, descendants)))
    counts = [gateway.output.count(words) for words in (LAUNCHED, "API key", "Traceback")]
    assert counts == [2, 1, 0]


def test_one_process_does_everything_and_its_standby_takes_over_with_the_latest_settings(uvicorn):
    Path("sql-files").mkdir()
    model = {"model": "sim", "on_demand": True, "runtime_lora": True}
    configure(model, keys=[named_key("ann")])
    gateway = started(uvicorn())
    load = {"lora_name": "sql", "lora_path": "sql-files"}
    assert gateway.post(load, "/v1/load_lora_adapter").status == 200
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(gateway.post, [chat(model="sql")] * 32)
        assert {answer.status for answer in answers} == {200}
    configure(model, aliases={"new": "sim"})
    assert gateway.post({}, "/reload").status == 200

    # While its parent is stopped, nobody replaces the process that is killed.
    gateway.process.send_signal(signal.SIGSTOP)
    server_of(gateway).kill()
    assert gateway.post(chat(model="new")).status == 200
    gateway.key = "ann"
    assert gateway.post(chat()).status == 401


def assert_a_key_and_a_model_each(program, *urls):
    reached = []
    for key in keys_of(program):
        program.key = key
        answers = [program.call("/v1/models") for program.url in urls]
        reached.append([answer.json["data"][0]["id"] for answer in answers if answer.status == 200])
    assert sorted(reached) == [["a"], ["b"]]


def test_two_gateways_that_one_script_starts_stay_apart(kvgate):
    Path("two.py").write_text(PRELUDE + TWO_PROCESSES)
    port = free_port()
    first = kvgate(str(port), program=("python", "two.py"), key=None)
    first.expect(r"(?s)(Uvicorn running.*){2}", 60)
    assert_a_key_and_a_model_each(first, first.url, f"http://127.0.0.1:{port}")


def test_two_gateways_in_one_server_stay_apart(uvicorn):
    Path("two.py").write_text(PRELUDE + TWO_APPS)
    gateway = uvicorn("two:app", key=None)
    gateway.expect("Application startup complete", 60)
    assert_a_key_and_a_model_each(gateway, f"{gateway.url}/a", f"{gateway.url}/b")
    assert len(engines_of(gateway)) == 2


async def test_gunicorn_hears_from_a_process_that_has_not_finished_its_start_up(cluster):
    heartbeats = []

    async def notify():
        heartbeats.append(server.started)

    [engine] = await cluster.engines(1)
    app = create_app(Settings(static_backends=[engine.url], backend_api_key=KEY))
    server = Server(Config(app, callback_notify=notify, log_config=None))
    serving = asyncio.create_task(server.serve([socket.create_server(("127.0.0.1", 0))]))
    await until(lambda: server.started)
    server.should_exit = True
    await serving
    assert heartbeats[0] is False


def test_a_model_that_cannot_start_stops_uvicorn(uvicorn):
    Path("broken").touch()
    configure({"model": "bad", "engine_args": BROKEN})
    gateway = uvicorn()
    gateway.process.wait(60)
    assert "kvgate: bad-0 failed to start" in gateway.output
