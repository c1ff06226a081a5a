"""A front's use of Slurm's commands, which are scripts here. `tests/slurm` has a real Slurm."""

import asyncio
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from gateway.config import ModelSettings
from gateway.hosts.hosted import HostedModel
from gateway.hosts.job_policy import JobPolicy
from gateway.hosts.slurm_jobs import SlurmJobs
from tests.support.hosts import PATIENT, configure, problems, start_front, start_host, until_states
from tests.support.processes import wait_for

# Each job stays pending. It is a file in `queue`, which has its name and then its options.
COMMANDS = {
    "sbatch": """
        touch submitting
        while [ -e held ]; do sleep 0.05; done
        echo >> count; id=$(wc -l < count)
        for last; do :; done
        printf '%s\\n' "${last#--job-name=}" "$1" > draft; mv draft queue/$id
        echo $id
    """,
    "squeue": """
        for id in $(ls queue); do echo "$id|$(head -1 queue/$id)|PENDING|10:00|10:00|Priority"; done
    """,
    "scancel": "for id; do :; done; rm queue/$id",
}
EAGER = PATIENT | {"gateway.hosts.slurm_jobs.LISTING_SECONDS": (1, 1)}


@pytest.fixture(autouse=True)
def commands(monkeypatch):
    for folder in "bin", "queue":
        Path(folder).mkdir()
    for name, script in COMMANDS.items():
        Path("bin", name).touch(0o700)
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)


def one_job(sbatch):
    section = {"sbatch": sbatch, "min_jobs": 1, "join_url": "http://127.0.0.1:1"}
    return configure({"model": "sim", "slurm": section})


def queue():
    return [path.name for path in Path("queue").iterdir()]


def until_queue(*job_ids):
    wait_for(lambda: queue() == list(job_ids))


def start_job(kvgate, front, *arguments):
    """Run the host of job 1. No signal from `scancel` reaches it."""
    until_queue("1")
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NAME": Path("queue/1").read_text().split()[0]}
    host = start_host(kvgate, front, "a", "--model=sim", *arguments, **job)
    until_states(front, {"sim-0@a:1": "ready"})
    return host


def test_a_reload_replaces_a_pending_job_and_ends_it_with_its_section(kvgate):
    front = start_front(kvgate, *one_job("--partition=full"), constants=EAGER)
    until_queue("1")
    one_job("--partition=free")
    assert front.call("/reload", {}).status == 200
    until_queue("2")
    assert "--partition=free" in Path("queue/2").read_text()
    configure()
    assert front.call("/reload", {}).status == 200
    until_queue()


async def test_a_reload_may_remove_the_section_just_before_a_submission(monkeypatch):
    def decide_and_reload(*_):
        asyncio.get_running_loop().call_soon(model.use_entry, ModelSettings(model="sim"))
        return Mock(drain=[], cancel=[], submits=True)

    monkeypatch.setattr(JobPolicy, "steps", decide_and_reload)
    model = HostedModel(ModelSettings(model="sim", slurm={"sbatch": "--gpus=1"}))
    await SlurmJobs(Mock(current=Mock(drain_timeout=1)), {"sim": model}, [], Mock())._review()
    assert (model.entry.slurm, queue()) == (None, [])


def test_a_job_is_followed_to_its_end_after_the_last_model_for_hosts_has_gone(kvgate):
    front = start_front(kvgate, *one_job("--gpus=1"), constants=EAGER)
    until_queue("1")
    Path("bin/scancel").write_text("#!/bin/sh\ntouch tried; exit 1\n")
    configure(no_local_workers=False)
    assert front.call("/reload", {}).status == 200
    wait_for(Path("tried").exists)
    Path("queue/1").unlink()
    wait_for(lambda: front.call("/status").json["jobs"] == [])


def test_a_front_that_stops_during_sbatch_cancels_that_job(kvgate):
    Path("held").touch()
    try:
        front = start_front(kvgate, *one_job("--gpus=1"), constants=EAGER)
        wait_for(Path("submitting").exists)
        front.process.terminate()
        front.expect("Waiting for sbatch")
    finally:
        Path("held").unlink()
    assert front.process.wait(30) == 0
    assert (Path("count").read_text(), queue()) == ("\n", [])


def test_a_killed_fronts_pending_job_is_adopted(kvgate):
    front = start_front(kvgate, *one_job("--gpus=1"), constants=EAGER)
    until_queue("1")
    front.kill()
    front = start_front(kvgate, *one_job("--gpus=1"), constants=EAGER)
    wait_for(lambda: front.engines[0]["detail"] == "Slurm job 1 is pending (Priority)")
    front.process.terminate()
    assert (front.process.wait(30), queue()) == (0, [])
    assert "Submitted" not in front.output


def test_a_front_that_restarts_without_its_section_takes_only_jobs_of_the_users_own(kvgate):
    front = start_front(kvgate, *one_job("--gpus=1"), constants=EAGER)
    job = start_job(kvgate, front)
    front.kill()
    front = start_front(kvgate, port=front.port)
    job.expect("no longer wants this Slurm job")
    start_host(kvgate, front, "b", SLURM_JOB_ID="2", SLURM_JOB_NAME="kvgate")
    until_states(front, {"sim-0@b:2": "ready"})


def test_a_job_that_is_no_longer_wanted_ends_by_itself_although_a_front_follows_it(kvgate):
    front = start_front(kvgate, *one_job("--gpus=1"), constants=EAGER)
    job = start_job(kvgate, front, "--orphan-timeout=5")
    configure()
    assert front.call("/reload", {}).status == 200
    assert "no longer wants this Slurm job" in job.failure(60)


def test_a_reload_ends_the_wait_after_a_failure_and_a_change_of_keys_does_not(kvgate):
    Path("bin/sbatch").rename("sbatch")
    Path("bin/sbatch").symlink_to("/bin/false")
    front = start_front(kvgate, *one_job("--gpus=1"), constants=EAGER)
    [problem] = wait_for(lambda: problems(front))
    assert "sbatch exited with 1" in problem
    Path("sbatch").replace("bin/sbatch")
    assert front.call("/keys", {"name": "ann"}).json["key"]
    assert (problems(front), queue()) == ([problem], [])
    assert front.call("/reload", {}).status == 200
    until_queue("1")
