import asyncio
import csv
import io
import json
import shutil
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.supervisor import Supervisor
from engines.vllm.command import Launch
from gateway.usage import ledger
from gateway.usage.record import RequestRecord
from gateway.usage.store import Query, RedisPosition, Tally, UsageStore, today
from tests.support.cluster import CHAT, FOREVER, chat, named_key, text, until, using
from tests.support.forked import run_kvgate
from tests.support.processes import LAUNCH, wait_for

DATABASE = Path("data/kvgate/usage/usage.sqlite")
BODIES = {
    CHAT: chat(text(1), max_tokens=5),
    "/v1/completions": {"prompt": text(2), "max_tokens": 5},
    "/v1/messages": chat(text(3), max_tokens=5),
    "/v1/responses": {"input": text(4), "max_output_tokens": 5},
}


async def rows(gateway, query="", key=None):
    return (await gateway.get(f"/usage?{query}", key and using(key))).json["rows"]


async def until_requests(gateway, count):
    for _ in range(100):
        if sum(row["requests"] for row in await rows(gateway)) == count:
            return
        await asyncio.sleep(0.1)
    pytest.fail(f"usage never reached {count} requests: {await rows(gateway)}")


@pytest.mark.parametrize("path", BODIES)
async def test_a_stream_counts_as_much_as_a_whole_reply(cluster, path):
    keys = [named_key(name, cache_group="default") for name in ("whole", "stream")]
    gateway, _ = await cluster.start(1, keys=keys)
    await gateway.post(BODIES[path], path)
    await gateway.post(BODIES[path], path, using("whole"))
    await gateway.post(BODIES[path] | {"stream": True}, path, using("stream"))
    cold, stream, whole = [list(row.values())[1:-1] for row in await rows(gateway)]
    assert stream == whole
    assert (cold[0], cold[1] >= 500, cold[2], cold[3]) == (1, True, 0, 5)
    assert (whole[1], whole[2] > 400) == (cold[1], True)


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
@pytest.mark.parametrize(
    "options",
    [None, {"include_usage": False}, {"include_usage": True}, {"continuous_usage_stats": True}],
)
async def test_a_client_gets_only_the_counts_that_it_asked_for(cluster, path, options):
    gateway, [engine] = await cluster.start(1)
    body = BODIES[path] | {"stream": True, "stream_options": options, "request_id": "same"}
    direct = await cluster.client(engine.url)
    await direct.post(body, path)
    assert (await gateway.post(body, path)).body == (await direct.post(body, path)).body


@pytest.mark.parametrize("path", BODIES)
async def test_an_abandoned_stream_counts_what_it_got(cluster, path):
    gateway, [engine] = await cluster.start(1)
    limits = {name: FOREVER for name in BODIES[path] if name.startswith("max_")}
    async with gateway.open("POST", path, BODIES[path] | limits | {"stream": True}) as reply:
        for _ in range(20):
            await reply.content.readuntil(b"tok ")
        [sequence] = engine.engine.core.batcher.running
    await until(lambda: gateway.is_idle and not engine.busy)
    [row] = await rows(gateway)
    assert 20 <= row["output_tokens"] <= sequence.generated
    assert row["input_tokens"] == pytest.approx(sequence.prompt_tokens, rel=0.1)


async def test_an_abandoned_request_for_absurdly_many_answers_harms_no_worker(cluster):
    gateway, [engine] = await cluster.start(1)
    request = asyncio.create_task(gateway.post(chat(n=10**400, max_tokens=FOREVER)))
    await until(lambda: any(each.generated > 10 for each in engine.engine.core.batcher.running))
    request.cancel()
    await until_requests(gateway, 1)
    assert gateway.service.problems() == []
    assert (await gateway.post(chat())).status == 200


@pytest.mark.parametrize(
    ("parser", "key", "asks"),
    [("qwen3", "free", True), ("deepseek_r1", "free", False), ("deepseek_r1", "budgeted", True)],
)
async def test_an_engine_that_would_recount_at_each_step_gives_only_final_counts(
    cluster, monkeypatch, parser, key, asks
):
    keys = [named_key("free"), named_key("budgeted", tokens_per_day=1000)]
    gateway, [engine] = await cluster.start(1, keys=keys)
    command = ("vllm", "serve", "sim", f"--reasoning-parser={parser}")
    launch = Launch(command, {}, Path("socket"), Path("log"))
    with monkeypatch.context() as patch:
        patch.setattr(
            gateway.worker(engine), "has_slow_running_counts", launch.has_slow_running_counts
        )
        answer = await gateway.post(chat(stream=True), headers=using(key))
    options = json.loads(engine.received[-1].body)["stream_options"]
    assert ("continuous_usage_stats" in options, b"usage" in answer.body) == (asks, False)
    assert (await rows(gateway))[0]["output_tokens"] == 2


async def test_a_refused_request_or_one_that_computes_nothing_adds_no_tokens(cluster):
    gateway, _ = await cluster.start(1)
    await gateway.post(chat(max_tokens=10**6))
    await gateway.post(chat(model="unknown"))
    await gateway.post(chat(), "/tokenize")
    await gateway.post(chat(), "/v1/messages/count_tokens")
    assert sum(row["input_tokens"] + row["output_tokens"] for row in await rows(gateway)) == 0


async def test_an_inference_key_sees_only_its_own_with_its_limits(cluster):
    keys = [named_key("ann", tokens_per_day=1000, queue=True), named_key("bob")]
    gateway, _ = await cluster.start(1, keys=keys, aliases={"alias": "sim"})
    for key in ("ann", "bob", "bob"):
        await gateway.post(chat(model="alias"), headers=using(key))
    everyone = await rows(gateway, "by=key,model,day&since=7d")
    assert [(row["key"], row["model"], row["requests"]) for row in everyone] == [
        ("ann", "sim", 1),
        ("bob", "sim", 2),
    ]
    own = (await gateway.get("/usage?by=model", using("ann"))).json
    [row] = own["rows"]
    assert (row["requests"], own["limits"]["tokens_per_day"]) == (1, 1000)
    assert own["limits"]["tokens_today"] == row["input_tokens"] + row["output_tokens"]
    for query in ("by=prompt", "by=", "since=7", "since=2027-13-01"):
        assert (await gateway.get(f"/usage?{query}")).status == 400


async def test_a_budget_holds_across_a_restart_and_ends_with_the_day(cluster, monkeypatch):
    keys = [named_key("ann", tokens_per_day=600)]
    gateway, engines = await cluster.start(1, keys=keys)
    answers = [
        await gateway.post(BODIES[CHAT] | {"stream": True}, headers=using("ann")) for _ in range(3)
    ]
    assert [answer.status for answer in answers] == [200, 200, 429]
    assert 0 < int(answers[2].headers["retry-after"]) <= 86400
    await gateway.stop()
    gateway = await cluster.gateway(engines, keys=keys)
    assert (await gateway.post(chat(), headers=using("ann"))).status == 429
    assert (await gateway.post(chat())).status == 200
    monkeypatch.setattr(ledger, "today", lambda: today() + 1)
    assert (await gateway.post(chat(), headers=using("ann"))).status == 200


async def test_usage_goes_to_the_day_that_the_clock_shows_however_it_jumps(monkeypatch):
    book, expected = ledger.Ledger(Path("data")), Counter()
    async with book.running(Supervisor()):
        for day in (0, 30, 0, 1, 2, 3, 4, 5, 0, 30):
            monkeypatch.setattr(ledger, "today", lambda day=day: 20_000 + day)
            book.add(RequestRecord("id", CHAT, key="ann", model="m", prompt_tokens=7))
            expected[day] += 7
            by_day = await book.report(Query(("day",)))
            assert book.tokens_today("ann") == expected[day]
    assert [row["input_tokens"] for row in by_day] == [expected[day] for day in sorted(expected)]


@pytest.mark.parametrize("shared", ["folder", "redis", "both"])
async def test_gateways_answer_for_each_other_and_count_nothing_twice(
    cluster, redis_server, shared
):
    engines = await cluster.engines(1)
    settings = {"keys": [named_key("ann", tokens_per_day=1000)]}
    if shared != "folder":
        settings["redis_url"] = redis_server.url
    folders = ["a", "b" if shared == "redis" else "a"]
    gateways = [await cluster.gateway(engines, data_dir=name, **settings) for name in folders]
    for gateway in gateways:
        await gateway.post(BODIES[CHAT], headers=using("ann"))
    for gateway in gateways:
        await until_requests(gateway, 2)
        # A report reads the folder directly, and so can be a second ahead of the budget.
        ledger_of_gateway = gateway.service.ledger
        await until(lambda own=ledger_of_gateway: own.tokens_today("ann") >= 1000)
        assert (await gateway.post(chat(), headers=using("ann"))).status == 429
    # Each report begins with a round of sharing and saving, which must add nothing.
    for gateway in gateways * 3:
        assert [row["requests"] for row in await rows(gateway)] == [2]
    assert await rows(gateways[0]) == await rows(gateways[1])


async def test_usage_from_a_redis_outage_reaches_a_new_replica(cluster, redis_server):
    first, engines = await cluster.start(1, data_dir="a", redis_url=redis_server.url)
    await first.post(chat())
    await until_requests(first, 1)
    redis_server.stop()
    await first.post(chat())
    await until_requests(first, 2)
    redis_server.start()
    second = await cluster.gateway(engines, data_dir="b", redis_url=redis_server.url)
    await until_requests(second, 2)


async def test_a_disk_that_fails_costs_no_request_and_no_count(cluster):
    Path("data").write_text("not a folder")
    gateway, _ = await cluster.start(1)
    assert (await gateway.post(chat())).status == 200
    await until(lambda: gateway.service.ledger.problem)
    assert "Usage is not being saved" in (await gateway.get("/status")).json["problems"][0]
    assert (await gateway.post(chat())).status == 200
    Path("data").unlink()
    await until_requests(gateway, 2)
    assert gateway.service.ledger.problem is None


async def test_a_disk_that_stalls_delays_no_request(cluster, monkeypatch):
    gateway, _ = await cluster.start(1)
    store, save = gateway.service.ledger.store, gateway.service.ledger.store.save
    has_stalled, recovery = threading.Event(), threading.Event()

    def stalling(*arguments):
        has_stalled.set()
        recovery.wait(30)
        save(*arguments)

    monkeypatch.setattr(store, "save", stalling)
    await gateway.post(chat())
    await until(has_stalled.is_set)
    assert [(await gateway.post(chat())).status for _ in range(5)] == [200] * 5
    recovery.set()
    await until_requests(gateway, 6)


async def test_a_newer_format_is_left_alone(cluster):
    DATABASE.parent.mkdir(parents=True)
    with closing(sqlite3.connect(DATABASE)) as database:
        database.execute("PRAGMA user_version = 3")
    before = DATABASE.read_bytes()
    gateway, _ = await cluster.start(1)
    assert (await gateway.post(chat())).status == 200
    assert "needs a newer kvgate" in (await gateway.get("/usage")).message
    assert DATABASE.read_bytes() == before


def test_format_1_is_read_as_it_is_and_migrated_whole_by_the_first_write():
    DATABASE.parent.mkdir(0o700, parents=True)
    shutil.copyfile(sample := Path(__file__).with_name("format-1.sqlite"), DATABASE)
    store = UsageStore(Path("data/kvgate"))

    def contents():
        report = store.report(Query.parse("day,user,model", None))
        return [tuple(row.values()) for row in report], store.changes(2, 9)

    before = contents()
    assert before[0] == [
        ("2026-12-13", "ann", None, "sim", 6, 600, 114, 60, 4.5),
        ("2026-12-14", "bob", None, "big", 3, 300, 0, 30, 3.5),
    ]
    assert DATABASE.read_bytes() == sample.read_bytes()
    store.save([Tally(20800, "a", "ann", "sim", 4, 400, 64, 40, 4.5)])
    assert (contents(), store.redis_position("epoch")) == (before, RedisPosition("epoch", 3, 7))
    store.save([new := Tally(20800, "a", "ann", "sim", 1, 5, user="cy")])
    assert store.changes(before[1][1], 9)[0] == [new]
    assert [row["input_tokens"] for row in store.report(Query())] == [605, 300]


async def test_a_months_budget_outlasts_days_and_restarts_and_ends_with_the_month(
    cluster, monkeypatch
):
    async def ask_on(day):
        monkeypatch.setattr(ledger, "today", lambda: (day - date(1970, 1, 1)).days)
        return await gateway.post(BODIES[CHAT], headers=using("ann"))

    keys = [named_key("ann", tokens_per_day=400, tokens_per_month=800)]
    gateway, engines = await cluster.start(1, keys=keys)
    assert (await ask_on(date(2027, 2, 1))).status == 200
    assert "400 tokens of this day" in (await ask_on(date(2027, 2, 1))).message
    assert (await ask_on(date(2027, 2, 2))).status == 200
    assert "800 tokens of this month" in (await ask_on(date(2027, 2, 28))).message
    await gateway.stop()
    gateway = await cluster.gateway(engines, keys=keys)
    assert "800 tokens of this month" in (await ask_on(date(2027, 2, 28))).message
    assert (await ask_on(date(2027, 3, 1))).status == 200


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 5)), min_size=1, max_size=8))
def test_saving_copies_of_tallies_in_any_order_gives_the_newest_of_each(copies):
    DATABASE.unlink(missing_ok=True)
    store = UsageStore(Path("data/kvgate"))
    store.save(Tally(9, origin, "ann", "sim", n, 10 * n, 0, n, n) for origin, n in copies)
    [row] = store.report(Query(("day", "key")))
    total = sum(dict(sorted(copies)).values())
    assert (row["day"], row["requests"], row["input_tokens"]) == ("1970-01-10", total, 10 * total)


def test_the_command_reads_what_a_killed_gateway_counted(kvgate):
    flags = "--workers", "1", "--served-model-name", "=sim"
    gateway = kvgate(*LAUNCH, *flags, constants={"gateway.usage.ledger.SAVE_SECONDS": 0.1}).ready()
    for _ in range(2):
        gateway.post(chat("a secret prompt", model="=sim"))
    store = UsageStore(Path("data/kvgate"))
    wait_for(lambda: [row["requests"] for row in store.report(Query())] == [2], 5)
    live = json.loads(gateway.command("usage", "--json").stdout)
    gateway.kill()
    assert json.loads(gateway.command("usage", "--json").stdout) == live
    [row] = csv.DictReader(io.StringIO(gateway.command("usage", "--by", "model", "--csv").stdout))
    assert (row["model"], row["requests"], row["output_tokens"]) == ("'=sim", "2", "4")
    assert "default" in gateway.command("usage", "--since", "1d").stdout
    assert "Nothing has been used" in gateway.command("usage", "--since", "2999-01-01").stdout
    assert b"secret" not in DATABASE.read_bytes()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--by team", "key, user, model or day"),
        ("--since x", "such as 7d"),
        ("--data-dir no", "not a folder"),
    ],
)
def test_the_command_names_a_wrong_option(words, said):
    done = run_kvgate("usage", *words.split())
    assert (done.returncode, said in done.stderr, list(Path().iterdir())) == (1, True, [])
