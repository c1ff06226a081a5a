"""Loading and unloading LoRA adapters while the gateway serves."""

from pathlib import Path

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
    assert (listed(gateway), gateway.post(chat()).status) == (["sim"], 200)
    assert "could not load sql" in gateway.call("/status").json["problems"][0]
    assert gateway.post({"lora_name": "sql"}, UNLOAD).status == 200
    wait_for(lambda: not gateway.call("/status").json["problems"])


def test_an_adapter_of_the_flags_starts_its_model_and_stays_unloaded_after_a_restart(kvgate):
    flags = ("--on-demand", "--workers", "1", "--lora-modules", "sql=sql-files")
    gateway = kvgate(*LAUNCH, *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}).ready()
    assert gateway.post(chat(model="sql")).status == 200
    assert gateway.post({"lora_name": "sql"}, UNLOAD).status == 200
    assert gateway.command("restart").returncode == 0
    assert listed(gateway) == ["sim"]
