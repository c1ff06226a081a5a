"""A batch waits out what passes, leaves its place to others meanwhile, and says why."""

import asyncio
from pathlib import Path

import pytest

from gateway.batches import claims
from tests.support.batches import has_results, ids, is_waiting, line, results, submit, until_batch
from tests.support.cluster import named_key, until
from tests.support.processes import SIM

# With this limit a batch sends one request at a time.
ANN = named_key("ann", max_concurrent=4)
LINES = [line(number, max_tokens=8) for number in range(40)]


@pytest.fixture(autouse=True)
def one_place(monkeypatch):
    monkeypatch.setattr(claims, "MAX_RUNNING", 1)


async def assert_waits(gateway, sdk, batch, code, said):
    batch = await until_batch(sdk, batch, is_waiting)
    [error] = batch.errors.data
    assert (error.code, said in error.message, batch.request_counts.failed) == (code, True, 0)
    # /status learns of a new batch a moment later, and a batch has no obstacle while it is retried.
    async with asyncio.timeout(30):
        while not await is_a_problem(gateway, batch):
            await asyncio.sleep(0.05)
    return batch


async def is_a_problem(gateway, batch):
    [listed] = [each for each in (await gateway.get("/batches")).json if each["id"] == batch.id]
    problems = (await gateway.get("/status")).json["problems"]
    return any(problem.endswith(f" waiting. {listed['obstacle']}") for problem in problems)


async def assert_completes(sdk, batch, lines):
    batch = await until_batch(sdk, batch)
    assert (batch.status, batch.errors, batch.error_file_id) == ("completed", None, None)
    assert ids(await results(sdk, batch.output_file_id)) == ids(lines)


async def assert_another_runs(gateway, model):
    lines = [line(0, model=model)]
    await assert_completes(gateway.sdk(), await submit(gateway.sdk(), lines), lines)


async def test_a_model_that_goes_away_fails_no_line_of_a_running_or_a_queued_batch(cluster):
    [engine], [other] = await cluster.engines(1), await cluster.engines(1, names=["other"])
    gateway, reload = await cluster.reloading([engine, other], keys=[ANN], aliases={"g*": "sim"})
    sdk = (await cluster.client(gateway.url, "ann")).sdk()
    running = await until_batch(sdk, await submit(sdk, LINES), has_results)
    aliased = [line(0, model="gpt")]
    queued = await submit(sdk, aliased)
    await reload(static_backends=[other.url])
    await assert_waits(gateway, sdk, running, "model_not_found", 'no model "sim"')
    await assert_waits(gateway, sdk, queued, "model_not_found", 'no model "gpt"')
    await assert_another_runs(gateway, "other")
    await reload()
    await assert_completes(sdk, running, LINES)
    await assert_completes(sdk, queued, aliased)


async def test_a_model_that_cannot_start_holds_no_place(cluster):
    [engine] = await cluster.engines(1)
    broken = {"model": "bad", "on_demand": True, "workers": 1, "engine_command": SIM}
    broken["engine_args"] = "--sim-start-error ValueError:broken"
    gateway = await cluster.gateway(models=[{"static_backends": [engine.url]}, broken], keys=[ANN])
    sdk = (await cluster.client(gateway.url, "ann")).sdk()
    batch = await submit(sdk, [line(0, model="bad")])
    batch = await assert_waits(gateway, sdk, batch, "unavailable", "It failed to start")
    assert ".log" not in batch.errors.data[0].message
    await assert_another_runs(gateway, "sim")


async def test_a_spent_budget_holds_no_place_and_keeps_no_batch_from_being_cancelled(cluster):
    engines = await cluster.engines(1)
    gateway, reload = await cluster.reloading(engines, keys=[ANN | {"tokens_per_day": 100}])
    sdk = (await cluster.client(gateway.url, "ann")).sdk()
    first, second = [await submit(sdk, LINES) for _ in range(2)]
    for batch in (first, second):
        await assert_waits(gateway, sdk, batch, "insufficient_quota", "00:00 UTC")
    await assert_another_runs(gateway, "sim")
    await sdk.batches.cancel(second.id)
    assert (await until_batch(sdk, second)).status == "cancelled"
    await reload(keys=[ANN])
    await assert_completes(sdk, first, LINES)


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_damaged_result_is_dropped_and_the_others_are_kept(cluster, is_cancelled):
    engines = await cluster.engines(1)
    gateway, reload = await cluster.reloading(engines, keys=[ANN | {"tokens_per_day": 100}])
    sdk = (await cluster.client(gateway.url, "ann")).sdk()
    batch = await until_batch(sdk, await submit(sdk, LINES), is_waiting)
    [output] = Path("data/kvgate/batches/files").glob("*-output")
    with output.open("r+b") as file:
        _, *sound = file.readlines()
        file.seek(0)
        file.write(bytes(8))
    await (sdk.batches.cancel(batch.id) if is_cancelled else reload(keys=[ANN]))
    batch = await until_batch(sdk, batch)
    kept = (await sdk.files.content(batch.output_file_id)).content.splitlines(keepends=True)
    assert kept[: len(sound)] == sound != []
    expected = ("cancelled", len(sound)) if is_cancelled else ("completed", len(LINES))
    assert (batch.status, len(kept)) == (batch.status, batch.request_counts.completed) == expected


async def test_an_answer_that_the_budget_has_cut_short_is_a_failure(cluster):
    gateway, _ = await cluster.start(1, keys=[ANN | {"tokens_per_day": 30}])
    sdk = (await cluster.client(gateway.url, "ann")).sdk()
    batch = await until_batch(sdk, await submit(sdk, [line(0, max_tokens=500)]))
    [failure] = await results(sdk, batch.error_file_id)
    assert (batch.output_file_id, failure["error"]["code"]) == (None, "insufficient_quota")
    assert "cut the answer short" in failure["error"]["message"]


async def test_other_weights_answer_no_line_of_a_running_or_a_queued_batch(cluster):
    gateway, [engine] = await cluster.start(1, keys=[ANN])
    sdk, fleet = (await cluster.client(gateway.url, "ann")).sdk(), gateway.service.fleet
    running = await until_batch(sdk, await submit(sdk, LINES), has_results)
    queued = await submit(sdk, LINES[:1])
    fleet.weights_of = lambda _name: "retrained"
    sent_before = len(engine.received)
    await assert_waits(gateway, sdk, queued, "weights_changed", "sim has other weights")
    running = await assert_waits(gateway, sdk, running, "weights_changed", "never mixes")
    assert running.request_counts.completed <= sent_before
    del fleet.weights_of
    await assert_completes(sdk, running, LINES)
    await assert_completes(sdk, queued, LINES[:1])
    await until(lambda: not gateway.service.jobs.problems)
