"""Keys that are made and changed through the API, with no config file and no reload."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.access import key_sync
from gateway.access.key_store import KeyStore
from gateway.access.keyring import Author, after
from gateway.config.key_entries import KeyEntry
from gateway.database import StorageError
from tests.support.cluster import KEY, chat, named_key, text, until, using
from tests.support.forked import run_kvgate
from tests.support.processes import LAUNCH

DATABASE = Path("data/kvgate/keys/keys.sqlite")


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(key_sync, "POLL_SECONDS", 0.02)
    monkeypatch.setattr("gateway.redis_client.RETRY_SECONDS", 0.1)


async def make(gateway, name="ann", headers=None, **fields):
    return (await gateway.post({"name": name, **fields}, "/keys", headers)).json["key"]


async def status(gateway, secret):
    return (await gateway.post(chat(), headers=using(secret))).status


async def listed(gateway):
    return {key["name"]: key for key in (await gateway.get("/keys")).json["keys"]}


def in_force(gateway):
    return {key.name: key for key in gateway.service.settings.keys}


async def test_a_key_is_made_edited_and_revoked_and_each_change_is_recorded(cluster, caplog):
    caplog.set_level("INFO")
    gateway, _ = await cluster.start(1)
    root = using(await make(gateway, "root", role="admin"))
    ann = await make(gateway, headers=root, per_user={"queue": True}, expires="30d")
    assert await status(gateway, ann) == 200
    assert (await gateway.get("/keys", using(ann))).status == 403

    patch = {"tokens_per_month": 1, "expires": None, "per_user": {"max_users": 5}}
    edited = (await gateway.call("PATCH", "/keys/ann", patch, root)).json
    assert (edited["expires"], edited["per_user"]["queue"], "key" in edited) == (None, True, False)
    assert await status(gateway, ann) == 429
    shown = (await listed(gateway))["ann"]
    assert (shown["per_user"]["max_users"], shown["budgets"][0]["tokens_left"]) == (5, 0)
    assert shown["last_used"]

    assert (await gateway.call("DELETE", "/keys/ann")).json["deleted"]
    assert await status(gateway, ann) == 401
    report = await gateway.get("/keys")
    assert [(c["action"], c["name"], c["by"], c["client"]) for c in report.json["changes"]] == [
        ("revoke", "ann", "default", "127.0.0.1"),
        ("edit", "ann", "root", "127.0.0.1"),
        ("create", "ann", "root", "127.0.0.1"),
        ("create", "root", "default", "127.0.0.1"),
    ]
    assert "Key change: revoke ann {} by=default" in caplog.text
    assert "sha256" not in report.body.decode() + caplog.text
    assert ann.encode() not in report.body + DATABASE.read_bytes() + caplog.text.encode()
    assert await status(gateway, await make(gateway)) == 200


@pytest.mark.parametrize(
    ("call", "body", "expected", "said"),
    [
        ("POST /keys", {"name": "ann"}, 409, "named ann already"),
        ("POST /keys", {"name": "default"}, 409, "named default already"),
        ("POST /keys", {"name": "../x"}, 400, "name: "),
        ("POST /keys", {}, 400, "name: Field required"),
        ("POST /keys", b"[]", 400, "The body"),
        ("POST /keys", named_key("bob"), 400, "'hash' is not a key's field"),
        ("POST /keys", {"name": "bob", "expires": "2020-01-01"}, 400, "in the past"),
        ("PATCH /keys/ann", {"per_user": {"role": "admin"}}, 400, "per_user.role"),
        ("PATCH /keys/ann", {"tokens_per_day": 0}, 400, "tokens_per_day"),
        ("PATCH /keys/ann", {"name": "bob"}, 400, "can't change"),
        ("POST /keys/ann/rotate", {"overlap_seconds": -1}, 400, "overlap_seconds"),
        ("DELETE /keys/default", None, 404, "No key is named 'default'"),
    ],
)
async def test_a_wrong_change_is_named_and_stores_nothing(cluster, call, body, expected, said):
    gateway, _ = await cluster.start(1, keys=[named_key("ann")])
    answer = await gateway.call(*call.split(), body)
    assert (answer.status, said in answer.message, DATABASE.exists()) == (expected, True, False)


async def test_a_gateway_that_asks_for_no_key_makes_none(cluster):
    gateway, _ = await cluster.start(1, no_auth=True, api_key=[])
    assert "no_auth" in (await gateway.post({"name": "ann"}, "/keys")).message


async def test_a_change_that_cannot_be_stored_is_not_made(cluster):
    Path("data").write_text("not a folder")
    gateway, _ = await cluster.start(1)
    assert (await gateway.post({"name": "ann"}, "/keys")).status == 503
    assert not in_force(gateway)


async def test_rotation_keeps_limits_usage_and_what_the_key_owns(cluster, monkeypatch):
    gateway, engines = await cluster.start(1)
    old = await make(gateway, tokens_per_day=10**6)
    stored = (await gateway.post({"input": text(1)}, "/v1/responses", using(old))).json["id"]
    await gateway.post(chat(text(2)), headers=using(old))
    identity, before = in_force(gateway)["ann"].identity, (await listed(gateway))["ann"]
    rotated = (await gateway.post(None, "/keys/ann/rotate")).json
    new = rotated["key"]
    assert (rotated["budgets"], in_force(gateway)["ann"].identity) == (before["budgets"], identity)
    await gateway.call("PATCH", "/keys/ann", {"max_concurrent": 3})

    await gateway.stop()
    gateway = await cluster.gateway(engines)
    assert (await gateway.get(f"/v1/responses/{stored}", using(new))).status == 200
    assert (await gateway.post(chat(text(2)), headers=using(new))).cached_tokens > 0
    assert await status(gateway, old) == 200
    with monkeypatch.context() as patch:
        patch.setattr("gateway.config.keys.time", SimpleNamespace(time=lambda: time.time() + 3601))
        assert [await status(gateway, each) for each in (old, new)] == [401, 200]
    third = (await gateway.post({"overlap_seconds": 0}, "/keys/ann/rotate")).json["key"]
    assert [await status(gateway, each) for each in (old, new, third)] == [401, 401, 200]
    assert "ann has a new secret" in (await gateway.post(chat(), headers=using(new))).message
    assert in_force(gateway)["ann"].identity == identity


async def test_a_key_of_the_config_can_be_changed_and_still_ends_with_its_entry(cluster):
    keys = [named_key("ann", max_concurrent=1), named_key("bob")]
    gateway, reload = await cluster.reloading(await cluster.engines(1), keys=keys)
    await gateway.call("PATCH", "/keys/ann", {"tokens_per_day": 9000, "queue": None})
    new = (await gateway.post({"overlap_seconds": 0}, "/keys/ann/rotate")).json["key"]
    await gateway.call("DELETE", "/keys/bob")
    cy = await make(gateway, "cy")
    await reload(keys=[named_key("ann", max_concurrent=2, tokens_per_day=5, queue=True), keys[1]])
    ann = (await listed(gateway))["ann"]
    assert (ann["source"], ann["overridden"]) == ("config", ["hash", "queue", "tokens_per_day"])
    assert (ann["max_concurrent"], ann["tokens_per_day"], ann["queue"]) == (2, 9000, False)
    assert [await status(gateway, each) for each in ("ann", new, "bob")] == [401, 200, 401]
    await reload(keys=[])
    assert [await status(gateway, each) for each in (new, cy)] == [401, 200]


@pytest.mark.parametrize("shared", ["folder", "redis"])
async def test_a_change_reaches_every_gateway(cluster, redis_server, shared):
    engines = await cluster.engines(1)
    redis = {"redis_url": redis_server.url} if shared == "redis" else {}
    folders = "ab" if redis else "aa"
    first, second = [await cluster.gateway(engines, data_dir=each, **redis) for each in folders]
    ann = await make(first)
    await until(lambda: in_force(second))
    assert await status(second, ann) == 200
    await second.call("PATCH", "/keys/ann", {"max_concurrent": 4})
    await until(lambda: in_force(first)["ann"].max_concurrent == 4)
    await first.call("DELETE", "/keys/ann")
    await until(lambda: not in_force(second))
    assert await status(second, ann) == 401


async def test_changes_outlast_the_loss_of_redis(cluster, redis_server):
    engines, redis = await cluster.engines(1), {"redis_url": redis_server.url}
    first, second = [await cluster.gateway(engines, data_dir=each, **redis) for each in "ab"]
    await make(first, "ann")
    await make(first, "bob")
    await until(lambda: len(KeyStore(Path("b")).changes()[0]) == 2)
    redis_server.stop()
    await until(lambda: first.service.redis.problem)
    assert "Redis is unusable" in (await first.call("DELETE", "/keys/ann")).json["problem"]
    await second.call("PATCH", "/keys/ann", {"queue": True})
    await second.call("PATCH", "/keys/ann", {"queue": False})
    redis_server.start()
    third = await cluster.gateway(engines, data_dir="c", **redis)
    await until(lambda: all(list(in_force(each)) == ["bob"] for each in (first, second, third)))
    [name] = redis_server.client.keys("kvgate:v1:keys:*")
    await until(lambda: redis_server.client.hlen(name) == 3)


async def test_writing_to_redis_is_not_enough_to_make_a_key(cluster, redis_server):
    engines, redis = await cluster.engines(1), {"redis_url": redis_server.url}
    gateway = await cluster.gateway(engines, data_dir="a", **redis)
    await make(gateway)
    await until(lambda: redis_server.client.keys("kvgate:v1:keys:*"))
    [name] = redis_server.client.keys("kvgate:v1:keys:*")
    forged = KeyEntry("id", "eve", False, named_key("eve", role="admin"))
    redis_server.client.hset(name, mapping={"stamp": "new", "0" * 32: msgspec.json.encode(forged)})
    replica = await cluster.gateway(engines, data_dir="b", **redis)
    await until(lambda: in_force(replica))
    unrelated = await cluster.gateway(engines, data_dir="c", api_key="another", **redis)
    assert (list(in_force(replica)), in_force(unrelated)) == (["ann"], {})


async def test_gateways_without_an_api_key_take_no_keys_from_each_other(cluster, redis_server):
    engines = await cluster.engines(1)
    shared = {"redis_url": redis_server.url, "api_key": [], "keys": [named_key(KEY, role="admin")]}
    mine, theirs = [await cluster.gateway(engines, data_dir=each, **shared) for each in "ab"]
    made = (await theirs.post({"name": "eve", "role": "admin"}, "/keys", using(KEY))).json
    assert "Without --api-key" in made["problem"]
    await mine.service.key_sync.catch_up()
    assert await status(mine, made["key"]) == 401
    assert redis_server.client.keys("kvgate:v1:keys:*") == []


@given(st.lists(st.sampled_from(["edit", "rotate", "revoke"]), min_size=1, max_size=5), st.data())
def test_copies_saved_in_any_order_agree_and_a_revocation_wins(actions, data):
    copies = [after(KeyEntry("id", "ann", False), "create", Author("root"), {})]
    for action in actions:
        base = data.draw(st.sampled_from([each for each in copies if not each.is_revoked]))
        copies.append(after(base, action, Author("root"), {"max_concurrent": len(copies)}))
    results = []
    for order in (copies, data.draw(st.permutations(copies))):
        DATABASE.unlink(missing_ok=True)
        (store := KeyStore(Path("data/kvgate"))).save(order)
        results += store.changes()[0]
    assert (results[0], results[0].is_revoked) == (results[1], "revoke" in actions)


@pytest.mark.parametrize("row", ['{"id": "a', "{}", b'{"id": "\xff"}'])
def test_a_damaged_row_is_a_storage_error_that_names_the_file(row):
    entries = [KeyEntry("a", "ann", amends_config=False)]
    (store := KeyStore(Path("data/kvgate"))).save(entries)
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("UPDATE entries SET entry = ?", [row])
    for use in (store.changes, lambda: store.save(entries)):
        with pytest.raises(StorageError, match=r"keys\.sqlite: a row is damaged"):
            use()


async def test_format_1_opens_whole_and_a_newer_one_is_a_problem(cluster):
    DATABASE.parent.mkdir(0o700, parents=True)
    shutil.copyfile(Path(__file__).with_name("keys-format-1.sqlite"), DATABASE)
    gateway, _ = await cluster.start(1, keys=[named_key("bob")])
    assert [await status(gateway, each) for each in ("ann", "new", "bob")] == [401, 200, 401]
    assert (await listed(gateway))["ann"]["tokens_per_month"] == 5000
    with closing(sqlite3.connect(DATABASE)) as database:
        database.execute("PRAGMA user_version = 2")
    await until(lambda: gateway.service.key_sync.problem)
    assert "needs a newer kvgate" in str((await gateway.get("/status")).json["problems"])


async def test_an_inference_key_learns_what_it_has_left_and_how_to_connect(cluster):
    engines = await cluster.engines(1) + await cluster.engines(1, names=["private"])
    keys = [named_key("ann", models=["sim"], tokens_per_day=900, tokens_per_month=5000)]
    gateway = await cluster.gateway(engines, keys=keys)
    ann = await cluster.client(gateway.url, "ann")
    used = (await ann.post(chat())).json["usage"]["total_tokens"]
    me = (await ann.get("/v1/me")).json
    assert (me["name"], me["tokens_this_month"], "hash" in me) == ("ann", used, False)
    left = {budget["period"]: budget["tokens_left"] for budget in me["budgets"]}
    assert left == {"day": 900 - used, "month": 5000 - used}
    for client in me["clients"]:
        shown = (await ann.get(f"/v1/me/connect?client={client}&url=https://gpu/a/")).json
        assert "https://gpu/a" in shown["settings"]
        assert shown["key_placeholder"] in shown["settings"]
    assert f"{gateway.url}/v1" in (await ann.get("/v1/me/connect?client=codex")).json["settings"]
    wrong = ("client=vi", "client=codex&url=javascript:x", "client=codex&model=private")
    assert [(await ann.get(f"/v1/me/connect?{each}")).status for each in wrong] == [400, 400, 404]


def test_the_commands_change_a_gateway_that_has_no_config_file(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "1").ready()

    def command(words):
        done = gateway.command("key", *words.split())
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def status_of(secret):
        gateway.key = secret
        return gateway.post(chat()).status

    old = command("new ann --model sim --max-concurrent 2 --user-limit tokens_per_day=900")
    command("new bob --role metrics")
    assert (status_of(old), Path("kvgate.yaml").exists()) == (200, False)
    said = command(
        "edit ann --tokens-per-month 7000 --user-limit queue=true --priority high "
        "--unset max-concurrent --unset per_user.tokens_per_day"
    )
    settings = (
        'tokens_per_month: 7000, models: ["sim"], priority: "high", per_user: {"queue": true}'
    )
    assert said.endswith(f"Settings: {settings}.")
    new = command(f"rotate ann --overlap 0 --url {gateway.url}")
    assert [status_of(old), status_of(new)] == [401, 200]
    assert "Nothing to change" in gateway.command("key", "edit", "ann").stderr
    assert "no per_user" in gateway.command("key", "edit", "bob", "--unset=per_user.queue").stderr
    assert "No key is named 'cy'" in gateway.command("key", "revoke", "cy").stderr
    assert (command("revoke ann"), status_of(new)) == ("Revoked ann.", 401)
    assert [key["name"] for key in json.loads(command("list --json"))] == ["bob"]
    gateway.kill()
    assert run_kvgate("key", "list").stdout.split()[-4:] == ["bob", "metrics", "never", "never"]
    assert run_kvgate("key", "revoke", "bob").stdout == "Revoked bob.\n"
    assert "bob" not in run_kvgate("key", "list").stdout
