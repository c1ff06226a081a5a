"""The history of requests, and what the log says of a refused key."""

import asyncio
import json
import shutil
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from gateway.database import StorageError
from gateway.priority import Priority
from gateway.usage.history import HistoryStore, Search
from gateway.usage.record import RequestRecord
from tests.support.cluster import CHAT, chat, named_key, until, using
from tests.support.forked import run_kvgate

FOLDER = Path("data/kvgate")
DATABASE = FOLDER / "history/requests.sqlite"
NOON = 1_800_014_400  # 2027-01-15T12:00Z
RECORDS = [
    RequestRecord("a", CHAT, NOON - 60, "ann", model="small", status=200, first_token=9, total=10),
    RequestRecord(
        "b", CHAT, NOON, "app", "Zoë's", model="big", status=200, first_token=1, total=30
    ),
    RequestRecord("c", CHAT, NOON + 60, "app", "7", model="big", status=503, total=20),
    RequestRecord("d", CHAT, NOON + 120, "ann", model="big", status=200, error="worker_failed"),
]


async def ids(gateway, query=""):
    found = (await gateway.get(f"/requests?{query}")).json["requests"]
    return "".join(request["id"] for request in found)


async def test_requests_are_found_by_any_of_their_facts(cluster):
    HistoryStore(FOLDER).save(RECORDS, 100)
    gateway, _ = await cluster.start(1)
    expected = {
        "": "dcba",
        "id=b": "b",
        "key=ann&model=big": "d",
        "user=Zoë's": "b",
        "user=7": "c",
        "key=' OR 1 --": "",
        "slower_than=15": "cb",
        "first_token_after=5": "ca",
        "failed=true": "dc",
        "sort=slowest&limit=3": "bca",
        f"since=2027-01-15T12:00&until={NOON + 61}": "cb",
        "until=2027-01-15T13:00%2B01:00": "a",
    }
    assert {query: await ids(gateway, query) for query in expected} == expected
    for wrong in ("limit=1001", "since=yesterday", "slower_than=nan", "sort=id", "person=ann"):
        refused = await gateway.get(f"/requests?{wrong}")
        assert (refused.status, refused.json["error"]["param"]) == (400, wrong.partition("=")[0])


@pytest.mark.parametrize("kind", [{"priority": Priority.BACKGROUND}, {"status": 429}])
def test_a_large_batch_or_a_flood_of_retries_pushes_out_only_its_own_kind(kind):
    lines = [RequestRecord(str(n), CHAT, NOON + n, "ann", total=15, **kind) for n in range(50)]
    (store := HistoryStore(FOLDER)).save(RECORDS, 8)
    store.save(lines, 8)
    assert [each["id"] for each in store.find(Search())] == ["d", "c", "49", "48", "b", "a"]
    slowest = store.find(Search(sort="slowest", limit=3))
    assert [each["total"] for each in slowest] == [30, 20, 15]


def test_an_age_counts_back_from_now():
    before, since, after = time.time(), Search(since="2h").since, time.time()
    assert before - 7200 <= since <= after - 7200


async def test_the_history_is_bounded_outlasts_a_restart_and_holds_no_prompt(cluster):
    keys = [named_key("app", per_user={})]
    gateway, engines = await cluster.start(1, keys=keys, max_history=3)
    for id in "abcd":
        body = chat("a secret prompt", user="ann")
        await gateway.post(body, headers=using("app") | {"x-request-id": id})
    await gateway.post(chat(), headers=using("wrong") | {"x-request-id": "e"})
    await gateway.stop()
    gateway = await cluster.gateway(engines, keys=keys)
    assert await ids(gateway, "user=ann") == "dcb" == await ids(gateway)
    [request] = (await gateway.get("/requests?id=d")).json["requests"]
    assert (request["worker"], request["output_tokens"]) == (engines[0].name, 2)
    assert b"secret" not in DATABASE.read_bytes()
    assert (await gateway.get("/requests", using("app"))).status == 403


async def test_a_history_of_no_requests_writes_nothing(cluster):
    gateway, _ = await cluster.start(1, max_history=0)
    await gateway.post(chat())
    assert (await ids(gateway), DATABASE.exists()) == ("", False)


async def test_a_disk_that_fails_or_stalls_costs_no_request(cluster, monkeypatch):
    Path("data").write_text("not a folder")
    gateway, _ = await cluster.start(1)
    await gateway.post(chat(), headers={"x-request-id": "a"})
    assert "is not being saved" in (await gateway.get("/requests")).json["problem"]
    has_stalled, recovery, save = threading.Event(), threading.Event(), HistoryStore.save

    def stalling(*arguments):
        has_stalled.set()
        recovery.wait(30)
        save(*arguments)

    monkeypatch.setattr(HistoryStore, "save", stalling)
    gateway.service.history.syncer.soon()
    await until(has_stalled.is_set)
    assert (await gateway.post(chat(), headers={"x-request-id": "b"})).status == 200
    Path("data").unlink()
    recovery.set()
    assert (await ids(gateway), gateway.service.history.problem) == ("ba", None)


async def test_the_command_reads_format_1_from_the_folder_and_from_a_gateway(cluster):
    DATABASE.parent.mkdir(0o700, parents=True)
    shutil.copyfile(Path(__file__).with_name("requests-format-1.sqlite"), DATABASE)
    gateway, _ = await cluster.start(1)

    async def command(words):
        variables = {"KVGATE_API_KEY": gateway.key}
        return await asyncio.to_thread(run_kvgate, "requests", *words.split(), env=variables)

    for source in (f"--url {gateway.url}", f"--data-dir {FOLDER}"):
        done = await command(f"--since 2027-01-15T12:00Z --sort slowest --limit 1 {source}")
        _, row = done.stdout.splitlines()
        assert " ".join(row.split()[2:]) == "b app Zoë's big 200 1.0 s 30.0 s"
        found = json.loads((await command(f"--failed --json {source}")).stdout)["requests"]
        assert [request["id"] for request in found] == ["d", "c"]
    assert "worker_failed" in (await command(f"d {source}")).stdout
    assert "since is not valid" in (await command("--since x")).stderr


@pytest.mark.parametrize(
    ("forwarded", "logged"),
    [("", ""), ("6.6.6.6, 10.0.0.9", " forwarded_for=10.0.0.9"), ("1 client=6.6.6.6", "")],
)
async def test_a_refused_key_is_logged_with_its_clients_address(cluster, caplog, forwarded, logged):
    caplog.set_level("INFO")
    gateway, _ = await cluster.start(1)
    await gateway.post(chat(), headers=using("a wrong key") | {"x-forwarded-for": forwarded})
    await until(lambda: "invalid_api_key" in caplog.text)
    assert f"key=None client=127.0.0.1{logged} error=invalid_api_key" in caplog.text
    assert "a wrong key" not in caplog.text


def test_a_damaged_row_is_a_storage_error():
    (store := HistoryStore(FOLDER)).save(RECORDS, 100)
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("UPDATE requests SET record = '{'")
    with pytest.raises(StorageError, match="a row is damaged"):
        store.find(Search())
