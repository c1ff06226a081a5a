"""Whose files and batches are, between gateways that share a folder and across releases."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from gateway.batches.records import unix_time
from gateway.config.keys import fingerprint_of
from tests.support.batches import ids, line, results, submit, until_batch
from tests.support.cluster import CHAT, named_key, until

# The release after 0.1.0 wrote this folder, and listed what is in listed.json for each key.
SAMPLE = Path(__file__).parent / "format-1"
FOLDER = Path("data/kvgate/batches")
KEYS = [named_key("ann"), named_key("bob")]
STRANGERS = {"api_key": "other-admin", "keys": [{"name": "ann", "hash": fingerprint_of(b"other")}]}


async def listed(client):
    return {kind: (await client.get(f"/v1/{kind}")).json["data"] for kind in ("files", "batches")}


async def assert_sees_nothing(cluster, gateway, batch):
    for secret in ("other", "other-admin"):
        client = await cluster.client(gateway.url, secret)
        assert await listed(client) == {"files": [], "batches": []}
        assert (await client.get(f"/v1/files/{batch.input_file_id}/content")).status == 404
        assert (await client.get(f"/v1/batches/{batch.id}")).status == 404
        assert (await client.post(None, f"/v1/batches/{batch.id}/cancel")).status == 404
    assert (await client.get("/batches")).json == []
    assert (await client.get("/status")).json["problems"] == []


async def test_a_gateway_whose_keys_have_the_same_names_sees_and_takes_nothing(cluster):
    first, _ = await cluster.start(1, keys=KEYS)
    first.service.jobs.send_requests_to(None)
    owners = [(await cluster.client(first.url, "ann")).sdk(), first.sdk()]
    batches = [await submit(sdk, [line(0)]) for sdk in owners]
    engines = await cluster.engines(1, api_key=None)
    second = await cluster.gateway(engines, **STRANGERS)
    for batch in batches:
        await assert_sees_nothing(cluster, second, batch)
    own = (await cluster.client(second.url, "other")).sdk()
    assert (await until_batch(own, await submit(own, [line(1)]))).status == "completed"
    for sdk, batch in zip(owners, batches, strict=True):
        assert (await sdk.batches.retrieve(batch.id)).status == "validating"


async def test_a_renamed_key_keeps_its_files_and_a_new_key_of_its_name_gets_none(cluster):
    gateway, reload = await cluster.reloading(await cluster.engines(1), keys=KEYS)
    ann = await cluster.client(gateway.url, "ann")
    file = await ann.sdk().files.create(file=("a", b"private"), purpose="batch")
    await reload(keys=[named_key("ann") | {"name": "anne"}, *STRANGERS["keys"]])
    assert (await ann.get(f"/v1/files/{file.id}/content")).body == b"private"
    successor = await cluster.client(gateway.url, "other")
    assert (await successor.get(f"/v1/files/{file.id}")).status == 404
    assert (
        await successor.post({"input_file_id": file.id, "endpoint": CHAT}, "/v1/batches")
    ).status == 404


def place_sample():
    """Copy the sample, and return what was listed, with all that expires still a day from it."""
    shutil.copytree(SAMPLE / "batches", FOLDER)
    FOLDER.chmod(0o700)
    later = unix_time() + 86400
    with closing(sqlite3.connect(FOLDER / "batches.sqlite")) as database, database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        renewed = f"CAST(json_set(CAST(record AS TEXT), '$.expires_at', {later}) AS BLOB)"
        database.execute(f"UPDATE files SET expires_at = {later}, record = {renewed}")
        database.execute(
            f"UPDATE batches SET forget_at = forget_at * 0 + {later}, record = {renewed}"
        )
    then = json.loads((SAMPLE / "listed.json").read_text())
    for lists in then.values():
        lists["files"] = [file | {"expires_at": later} for file in lists["files"]]
        lists["batches"] = [b | {"expires_at": later, "usage": None} for b in lists["batches"]]
    return then


async def test_format_1_opens_whole_and_its_half_finished_batch_resumes(cluster):
    then = await asyncio.to_thread(place_sample)
    [earlier] = [path.read_text().splitlines() for path in FOLDER.glob("jobs/*/results.jsonl")]
    # A gateway that only starts, and can't run the batch, takes nothing for its keys.
    stranger = await cluster.gateway(
        await cluster.engines(1, names=["x"], api_key=None), **STRANGERS
    )
    gateway, [engine] = await cluster.start(1, keys=KEYS)
    ann, bob = [await cluster.client(gateway.url, name) for name in ("ann", "bob")]

    for name, client in (("default", gateway), ("bob", bob)):
        assert await listed(client) == then[name]
        for file in then[name]["files"]:
            content = (await client.get(f"/v1/files/{file['id']}/content")).body
            assert content == (SAMPLE / "batches/files" / file["id"]).read_bytes()

    sdk = ann.sdk()
    batch = await until_batch(sdk, await sdk.batches.retrieve(then["ann"]["batches"][0]["id"]))
    done, failed = [await results(sdk, id) for id in (batch.output_file_id, batch.error_file_id)]
    assert (batch.status, len(done), batch.usage.output_tokens) == ("completed", 8, 8 * 40)
    assert ids(done + failed) == ids(map(line, range(12)))
    assert all(json.loads(each) in done + failed for each in earlier)
    assert len(engine.received) <= 12 - len(earlier)
    assert then["ann"]["files"][0] in (await listed(ann))["files"]
    # Until its next look at the folder, the stranger reports a waiting batch that nobody owns.
    await until(lambda: not stranger.service.jobs.problems)
    await assert_sees_nothing(cluster, stranger, batch)
