import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import KEY, until
from tests.support.processes import BIN, LAUNCH, SIM, wait_for

FILES = ("-i", "in.jsonl", "-oout.jsonl")


def results():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_a_killed_job_goes_on_and_a_failed_line_sets_the_status():
    lines = [{"prompt": f"Question {n}" * (200 if n == 7 else 1)} for n in range(120)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = [BIN / "kvgate", "batch", *LAUNCH, *FILES, "--concurrency", "4", "--max_tokens", "3"]
    command += ["-cc.cudagraph_mode=NONE", "--max-model-len", "100"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: Path("out.jsonl").exists() and Path("out.jsonl").stat().st_size > 5000)
        first.kill()
    assert len(results()) < 120
    second = subprocess.run(command, capture_output=True, text=True)
    assert (second.returncode, "were there already" in second.stderr) == (3, True)
    assert sorted(result["custom_id"] for result in results()) == sorted(
        f"line-{n + 1}" for n in range(120)
    )
    assert [result["custom_id"] for result in results() if result["error"]] == ["line-8"]

    third = subprocess.run(command, capture_output=True, text=True)
    assert (third.returncode, "worker" in third.stderr) == (3, False)
    other = subprocess.run([*command, "--seed", "1"], capture_output=True, text=True)
    assert (other.returncode, len(results())) == (1, 120)
    retried = subprocess.run([*command, "--max-model-len", "9000", "--retry-failed"])
    assert (retried.returncode, [result["error"] for result in results()]) == (0, [None] * 120)


def test_a_line_for_another_model_is_named_before_any_engine_starts():
    Path("in.jsonl").write_text('"a"\n{"prompt": "b", "model": "gpt-4o", "by": "c", "at": 1}')
    command = [BIN / "kvgate", "batch", *LAUNCH, *FILES, "--workers", "1", "--ignore-fields=by,at"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert 'line 2: its model, "gpt-4o", is not served' in refused.stderr
    assert (refused.returncode, "worker" in refused.stderr) == (1, False)
    assert subprocess.run([*command, "--aliases", "gpt-4o=sim"]).returncode == 0


def test_a_job_takes_no_other_weights_from_the_same_folder():
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    Path("model/model.safetensors").write_text("old")
    Path("in.jsonl").write_text('"a"\n"b"\n')
    command = [BIN / "kvgate", "batch", "./model", "--engine-command", SIM, "--workers=1", *FILES]
    assert subprocess.run(command).returncode == 0
    whole = Path("out.jsonl").read_text()
    assert subprocess.run(command).returncode == 0
    Path("model/model.safetensors").write_text("new")
    for content in (whole, whole.splitlines(keepends=True)[0]):
        Path("out.jsonl").write_text(content)
        refused = subprocess.run(command, capture_output=True, text=True)
        assert (refused.returncode, "worker" in refused.stderr) == (1, False)
        assert "never mix two sets of weights" in refused.stderr
        assert Path("out.jsonl").read_text() == content


async def start(url, *flags):
    return await asyncio.create_subprocess_exec(
        *(BIN / "kvgate", "batch", *FILES, "--url", url, *flags),
        env=os.environ | {"KVGATE_API_KEY": KEY},
        stderr=subprocess.PIPE,
    )


@pytest.mark.parametrize("death", ["core", "process"])
def test_only_the_line_that_crashes_a_worker_is_blamed(death):
    Path("in.jsonl").write_text('"a"\n"b"\n"poison"\n"c"\n"d"\n"e"\n"f"\n')
    flags = ("--workers", "1", "--max-tokens", "20", f"--sim-{death}-dies-on", "poison")
    done = subprocess.run([BIN / "kvgate", "batch", *LAUNCH, *FILES, *flags], capture_output=True)
    assert (done.returncode, len(results())) == (3, 7)
    assert [result["custom_id"] for result in results() if result["error"]] == ["line-3"]
    assert b"The first to fail was line-3: " in done.stderr


async def test_a_stopped_job_says_so_and_takes_no_results_of_another_model(cluster):
    gateway, _ = await cluster.start(1)
    Path("in.jsonl").write_text('"a"\n' * 200)
    job = await start(gateway.url, "--concurrency", "1")
    await until(lambda: Path("out.jsonl").exists() and Path("out.jsonl").stat().st_size)
    job.terminate()
    _, said = await job.communicate()
    assert (job.returncode, b"again to resume" in said) == (130, True)

    other = await cluster.gateway(await cluster.engines(1, names=["other"]))
    _, said = await (job := await start(other.url)).communicate()
    assert (job.returncode, b"other than this job's" in said) == (1, True)
    assert await (await start(gateway.url, "sim")).wait() == 0
    assert len(results()) == 200


async def test_with_a_url_it_waits_for_a_model_and_stops_when_its_weights_change(cluster):
    def count():
        return Path("out.jsonl").exists() and Path("out.jsonl").read_text().count("\n")

    [engine], others = await cluster.engines(1), await cluster.engines(1, names=["other"])
    gateway, reload = await cluster.reloading([engine, *others])
    Path("in.jsonl").write_text('"a"\n' * 5000)
    job = await start(gateway.url, "sim", "--concurrency", "1")
    await until(count, 60)
    await reload(static_backends=[others[0].url])
    while b'Waiting: There is no model "sim"' not in (said := await job.stderr.readline()):
        assert said
    before = count()
    await reload()
    await until(lambda: count() > before)
    gateway.service.fleet.weights_of = lambda _name: "retrained"
    _, said = await job.communicate()
    assert (job.returncode, b"never mix two sets of weights" in said) == (1, True)
    assert [result for result in results() if result["error"]] == []
    before = count()
    assert (await (await start(gateway.url, "sim")).wait(), count()) == (1, before)


def test_with_a_url_it_waits_out_a_full_gateway(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "1", "--max-requests", "4").ready()
    Path("in.jsonl").write_text("".join(f'"Question {n}"\n' for n in range(6)))
    assert (
        "does not serve" in gateway.command("batch", "other", *FILES, "--url", gateway.url).stderr
    )
    assert gateway.command("batch", "sim", *FILES, "--url", gateway.url).returncode == 0
    assert [result["response"]["status_code"] for result in results()] == [200] * 6


@pytest.mark.parametrize("through_gateway", [True, False])
async def test_an_aborted_reply_is_not_recorded_as_done(cluster, through_gateway):
    gateway, [engine] = await cluster.start(1)
    Path("in.jsonl").write_text('"a"\n')
    job = await start((gateway if through_gateway else engine).url, "--max-tokens", "100")
    await until(lambda: engine.engine.core.batcher.generated_tokens, 60)
    engine.engine.core.abort_all()
    assert await job.wait() == 0
    [result] = results()
    assert result["response"]["body"]["usage"]["completion_tokens"] == 100
