"""A front gets its hosts from a real Slurm, with simulated engines."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from loadtests.engine.dialects import numbers
from loadtests.routers import free_port
from tests.slurm.conftest import slurm
from tests.support.cluster import KEY, chat, text
from tests.support.hosts import configure, problems, start_front, streaming
from tests.support.processes import wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(400)]

WHOLE_NODE = "--gpus=1 --exclusive"


@pytest.fixture
def start(kvgate):
    port = free_port()

    def start_with(sbatch=WHOLE_NODE, jobs=None, **model):
        section = {"sbatch": sbatch, "join_url": f"http://127.0.0.1:{port}"} | (jobs or {})
        entry = {"model": "sim", "engine_args": "--sim-counts", "slurm": section} | model
        return kvgate(*configure(entry, drain_timeout=10), port=port).ready()

    return start_with


def queue():
    return slurm("squeue", "--noheader", "--format=%i").split()


def test_a_request_gets_a_job_that_is_handed_over_at_its_limit_and_ends_when_idle(start):
    def talk():
        workers = []
        while len(set(workers)) < 2 or len(queue()) > 1:
            with streaming(front, 200) as (worker, read):
                assert read() == numbers(0, 200)
            workers.append(worker)
        return workers

    front = start(f"{WHOLE_NODE} --time=2", idle_stop=10)
    assert (front.engines[0]["state"], queue()) == ("stopped", [])
    assert front.post(chat()).status == 200
    [first] = queue()
    shown = slurm("scontrol", "show", "job", first) + slurm(
        "scontrol", "write", "batch_script", first, "-"
    )

    with ThreadPoolExecutor(3) as clients:
        talks = [clients.submit(talk) for _ in range(3)]
        nodes = {worker.partition("@")[2][:2] for each in talks for worker in each.result()}
    assert nodes == {"n0", "n1"}
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", first)
    assert "failed on" not in front.output

    wait_for(lambda: not queue(), 60)
    assert (front.output.count("Submitted Slurm job"), problems(front)) == (2, [])
    shown += "".join(path.read_text() for path in Path().glob("slurm-*.out"))
    assert "kvgate has joined" in shown
    assert "kvg-" not in shown
    assert KEY not in shown


def test_a_queue_gets_a_further_job_up_to_max_jobs(start):
    def ask():
        while not is_done:
            assert front.post(chat(text(os.urandom(4)), max_tokens=100), seconds=120).status == 200

    front, is_done = start(jobs={"max_jobs": 2}, engine_args="--max-num-seqs 1"), False
    with ThreadPoolExecutor(8) as clients:
        asking = [clients.submit(ask) for _ in range(8)]
        try:
            wait_for(lambda: [engine["state"] for engine in front.engines] == ["ready"] * 2, 120)
        finally:
            is_done = True
    assert [each.result() for each in asking] == [None] * 8
    assert len(queue()) == 2


def test_a_restarted_front_adopts_its_job(start):
    front = start()
    assert front.post(chat()).status == 200
    jobs, [before] = queue(), front.engines
    front.kill()
    front = start()
    assert front.post(chat()).status == 200
    front.expect("Adopted Slurm job")
    assert (queue(), front.engines[-1]["pid"]) == (jobs, before["pid"])


def test_a_job_ends_by_itself_after_its_front_has_restarted_without_the_section(kvgate):
    port = free_port()
    section = {"sbatch": WHOLE_NODE, "min_jobs": 1, "join_url": f"http://127.0.0.1:{port}"}
    flags = configure({"model": "sim", "slurm": section, "idle_stop": 30})
    constants = {"gateway.hosts.slurm_jobs.ORPHAN_SECONDS": 30}
    front = start_front(kvgate, *flags, port=port, constants=constants)
    assert front.post(chat()).status == 200
    [job] = queue()
    front.kill()
    start_front(kvgate, port=port)
    wait_for(lambda: not queue(), 120)
    assert "no longer wants this Slurm job" in Path(f"slurm-{job}.out").read_text()


def test_a_pending_job_shows_its_reason_and_ends_with_its_front(start):
    front = start(f"{WHOLE_NODE} --begin=now+1hour", jobs={"min_jobs": 1})
    wait_for(lambda: "is pending (BeginTime)" in front.engines[0]["detail"])
    assert "pending (BeginTime)" in front.command("status").stdout
    front.process.terminate()
    assert (front.process.wait(30), queue()) == (0, [])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"sbatch": "--partition=none"}, "Invalid partition"),
        ({"engine_args": "--no-such-flag"}, "vLLM refused a flag"),
    ],
)
def test_a_failure_reaches_the_request_and_is_not_repeated(start, fault, cause):
    front = start(**fault)
    assert front.post(chat()).status == 503
    wait_for(lambda: any("no new job" in each and cause in each for each in problems(front)))
    assert cause in front.post(chat()).message
    assert (front.output.count("Submitted") + front.output.count("Can't submit"), queue()) == (
        1,
        [],
    )
