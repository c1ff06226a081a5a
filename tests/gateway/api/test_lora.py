"""Loading and unloading LoRA adapters while the gateway serves."""

import json
import os
from pathlib import Path

import psutil
import pytest
import yaml
from aiohttp import web

from gateway.config.keys import fingerprint_of
from tests.support.cluster import chat, until
from tests.support.processes import LAUNCH, SIM, wait_for

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SQL = {"lora_name": "sql", "lora_path": "sql-files"}


@pytest.fixture(autouse=True)
def adapter_files():
    Path("sql-files").mkdir()


def listed(gateway):
    return [card["id"] for card in gateway.call("/v1/models").json["data"]]


async def test_an_adapter_is_loaded_on_every_worker_and_unloaded_from_every_one(cluster):
    gateway, engines = await cluster.start(runtime_lora=True)
    assert (await gateway.post(SQL, LOAD)).body.startswith(b"Success: LoRA adapter 'sql' added")
    answers = [await gateway.post(chat(f"{n}" * 500, model="sql")) for n in range(4)]
    assert {(answer.status, answer.worker) for answer in answers} == {
        (200, e.name) for e in engines
    }
    assert "Set load_inplace" in (await gateway.post(SQL, LOAD)).message
    assert (await gateway.post(SQL | {"load_inplace": True}, LOAD)).status == 200
    assert [sum(call.path == LOAD for call in e.received) for e in engines] == [2, 2]
    assert (await gateway.post({"lora_name": "sql"}, UNLOAD)).status == 200
    assert [server.engine.adapters for server in engines] == [[], []]
    assert (await gateway.post(chat(model="sql"))).status == 404
    assert (await gateway.post({"lora_name": "sql"}, UNLOAD)).status == 404


async def test_it_takes_the_setting_and_an_admins_key(cluster):
    gateway, engines = await cluster.start(1)
    assert "--runtime-lora" in (await gateway.post(SQL, LOAD)).message
    user = {"name": "user", "hash": fingerprint_of(b"user-key")}
    gateway = await cluster.gateway(engines, runtime_lora=True, keys=[user])
    for path in (LOAD, UNLOAD):
        assert (await gateway.post(SQL, path, {"authorization": "Bearer user-key"})).status == 403
    assert not engines[0].received


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"lora_name": "sql"}, "lora_path: Field required"),
        (SQL | {"lora_name": "a\nb"}, "lora_name"),
        (SQL | {"lora_name": "sim"}, "taken by another model"),
        (SQL | {"lora_name": "gpt-4"}, "taken by another model"),
        (SQL | {"lora_path": "nowhere"}, "No adapter found for nowhere"),
        (b"[", "Invalid JSON"),
    ],
)
async def test_a_bad_request_changes_nothing(cluster, body, said):
    gateway, _ = await cluster.start(runtime_lora=True, aliases={"gpt-4": "sim"})
    answer = await gateway.post(body, LOAD)
    assert (answer.status, said in answer.message) == (400, True), answer.message
    assert list(gateway.service.fleet.cards()) == ["sim", "gpt-4"]


async def test_if_one_worker_refuses_it_none_keeps_it(cluster):
    gateway, [first, second] = await cluster.start(runtime_lora=True)

    async def refuse(request):
        return web.json_response({"error": {"message": "out of memory"}}, status=500)

    second.engine.fault = refuse
    answer = await gateway.post(SQL, LOAD)
    assert (answer.status, answer.message) == (502, f"{second.name} refused: out of memory")
    await until(lambda: not first.engine.adapters and "sql" not in gateway.service.fleet.cards())
    assert (await gateway.get("/status")).json["problems"] == []


async def test_a_sleeping_worker_gets_it_when_it_wakes(cluster):
    gateway, [_, second] = await cluster.start(runtime_lora=True)
    assert (await gateway.post({}, f"/sleep?id={second.name}")).status == 200
    assert (await gateway.post(SQL, LOAD)).status == 200
    assert second.engine.adapters == []
    assert (await gateway.post({}, f"/wake_up?id={second.name}")).status == 200
    assert second.engine.adapters == ["sql"]


def test_it_is_there_after_a_crash_a_stop_and_a_reload(kvgate):
    def configure(**settings):
        config = {"model": "sim", "engine_command": SIM, "workers": 1, "runtime_lora": True}
        Path("kvgate.yaml").write_text(yaml.safe_dump(config | {"idle_stop": 3} | settings))

    configure()
    gateway = kvgate("--config", "kvgate.yaml").ready()
    assert gateway.post(SQL, LOAD).status == 200
    gateway.workers[0].kill()
    assert gateway.post(chat(model="sql")).status == 200
    wait_for(lambda: not gateway.descendants)
    assert listed(gateway) == ["sim", "sql"]
    assert gateway.post(chat(model="sql")).status == 200
    configure(engine_args="--seed 2", idle_stop=60)
    assert gateway.post({}, "/reload").status == 200
    wait_for(lambda: len(gateway.engines) == 1)
    assert gateway.post(chat(model="sql")).status == 200

    Path("sql-files").rmdir()
    assert gateway.command("restart").returncode == 0
    assert gateway.post(chat(model="sql")).status == 200


async def test_an_attached_engine_serves_without_an_adapter_whose_files_are_gone(cluster):
    gateway, [engine] = await cluster.start(1, runtime_lora=True)
    assert (await gateway.post(SQL, LOAD)).status == 200
    Path("sql-files").rmdir()
    await engine.crash()
    await engine.start()
    await until(lambda: list(gateway.service.adapters.problems))
    assert "could not load sql" in (await gateway.get("/status")).json["problems"][0]
    assert (await gateway.post(chat())).status == 200
    assert (await gateway.post({"lora_name": "sql"}, UNLOAD)).status == 200
    await until(lambda: not list(gateway.service.adapters.problems))


async def test_an_attached_engine_never_gets_one_name_and_path_twice(cluster):
    gateway, [engine] = await cluster.start(1, runtime_lora=True)
    Path("org/repo").mkdir(parents=True)
    statuses = []
    for path in ("sql-files", "org/repo"):
        for _ in range(2):
            statuses.append((await gateway.post(SQL | {"lora_path": path}, LOAD)).status)
            await gateway.post({"lora_name": "sql"}, UNLOAD)
    assert statuses == [200, 200, 200, 400]
    sent = [json.loads(call.body)["lora_path"] for call in engine.received if call.path == LOAD]
    assert len(set(sent)) == 3
    assert list(map(os.path.normpath, sent)) == ["sql-files", "sql-files", "org/repo"]


async def test_a_refused_replacement_keeps_an_adapter_that_somebody_else_loaded(cluster):
    gateway, [engine] = await cluster.start(1, runtime_lora=True)
    [worker] = gateway.service.fleet.workers
    Path("org/repo").mkdir(parents=True)
    load = SQL | {"lora_path": "org/repo"}
    assert (await gateway.post(load, LOAD)).status == 200
    assert (await gateway.post({"lora_name": "sql"}, UNLOAD)).status == 200
    assert (await worker.client.call("POST", LOAD, load))[0] == 200
    await until(lambda: "sql" in worker.models)
    assert "may hold KV" in (await gateway.post(load | {"load_inplace": True}, LOAD)).message
    await until(lambda: worker.adapters.is_in_step)
    assert engine.engine.adapters == ["sql"]


@pytest.mark.parametrize("source", ["folder", "hub"])
async def test_a_launched_engine_gets_a_copy_that_training_does_not_change(cluster, source):
    folder = Path("sql-files")
    if source == "hub":
        os.environ["HF_HUB_CACHE"] = str(Path("hub").absolute())
        (folder := Path("hub/models--org--sql/snapshots", "0" * 40)).mkdir(parents=True)
        Path("hub/models--org--sql/refs").mkdir()
        Path("hub/models--org--sql/refs/main").write_text(folder.name)
    load = SQL | {"lora_path": "org/sql" if source == "hub" else "sql-files", "load_inplace": True}
    gateway = await cluster.gateway(model="sim", engine_command=SIM, workers=1, runtime_lora=True)
    [worker] = gateway.service.fleet.workers
    call, sent, weights = worker.client.call, [], []

    async def spy(method, path, body=None, **options):
        if path == LOAD and body["lora_path"] == "org/sql":
            # The simulated engine downloads nothing.
            body = body | {"lora_path": str(folder)}
        elif path == LOAD:
            sent.append(Path(body["lora_path"], "adapter_model.safetensors"))
        return await call(method, path, body, **options)

    worker.client.call = spy
    for content in ("old", "new"):
        (folder / "adapter_model.safetensors").write_text(content)
        assert (await gateway.post(load, LOAD)).status == 200
        weights.append((await gateway.get("/v1/models/sql")).json["weights"])
    assert [file.read_text() for file in sent] == ["old", "new"]
    assert weights[0] != weights[1]
    assert list(gateway.service.fleet.cards()) == ["sim", "sql"]
    assert (await gateway.get("/v1/models/sql")).json["root"] == load["lora_path"]
    assert (await gateway.post({"lora_name": "sql"}, UNLOAD)).status == 200
    assert not sent[0].exists()


async def test_an_adapter_of_the_flags_gets_a_new_path_when_it_is_retrained(cluster):
    flags = "--lora-modules sql=sql-files"
    gateway = await cluster.gateway(model="sim", engine_command=SIM, workers=1, engine_args=flags)
    [worker] = gateway.service.fleet.workers
    seen = []
    for content in ("old", "new"):
        Path("sql-files/adapter_model.safetensors").write_text(content)
        os.kill(pid := worker.pid, 9)
        await until(lambda: worker.pid not in (pid, None) and worker.accepts_requests, 60)
        copy = Path(psutil.Process(worker.pid).cmdline()[-1].removeprefix("sql="))
        assert (copy / "adapter_model.safetensors").read_text() == content
        seen += [copy, gateway.service.fleet.weights_of("sql")]
    assert len(set(seen)) == 4


async def test_a_reload_cannot_give_an_adapters_name_to_another_model(cluster):
    gateway, reload = await cluster.reloading(await cluster.engines(1), runtime_lora=True)
    assert (await gateway.post(SQL, LOAD)).status == 200
    for change in (
        {"aliases": {"sql": "sim"}},
        {"presets": [{"name": "sql", "model": "sim"}]},
        {"models": [{"model": "sql", "engine_command": SIM}]},
    ):
        assert "taken by a LoRA adapter of sim" in (await reload(**change)).message


async def test_an_adapter_leaves_with_its_model_and_gives_way_to_a_model_of_its_name(cluster):
    [a], [b], [sql] = [await cluster.engines(1, names=[name]) for name in ("a", "b", "sql")]
    gateway, reload = await cluster.reloading([a, b], runtime_lora=True)
    assert (await gateway.post(SQL | {"model": "a"}, LOAD)).status == 200
    await reload(static_backends=[b.url])
    assert (await gateway.post(SQL | {"model": "b"}, LOAD)).status == 200
    for engines, expected in ([a, b], b), ([a, b, sql], sql):
        await reload(static_backends=[engine.url for engine in engines])
        assert [worker.name for worker in gateway.service.fleet.serving("sql")] == [expected.name]


def test_an_adapter_of_the_flags_starts_its_model_and_stays_unloaded_after_a_restart(kvgate):
    flags = ("--on-demand", "--workers", "1", "--lora-modules", "sql=sql-files")
    gateway = kvgate(*LAUNCH, *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}).ready()
    assert gateway.post(chat(model="sql")).status == 200
    assert gateway.post({"lora_name": "sql"}, UNLOAD).status == 200
    assert gateway.command("restart").returncode == 0
    assert listed(gateway) == ["sim"]
