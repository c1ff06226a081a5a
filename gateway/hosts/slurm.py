"""Runs Slurm's commands. These calls block."""

import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engines.text import one_line, printable

COMMAND_SECONDS = 60
# A job must not inherit the front's keys and settings, nor the variables of the front's own job.
_NOT_PASSED_ON = re.compile(
    r"(?i)(KVGATE|SQUEUE|SCANCEL|SLURMD|SLURM(?!_(CONF|CONF_SERVER|JWT)$))_.*"
    r"|VLLM_API_KEY|(CUDA|ROCR)_VISIBLE_DEVICES"
)
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


class SlurmError(Exception):
    """A command has failed. The message has what it said."""


@dataclass(frozen=True)
class Job:
    id: str
    name: str
    state: str = "PENDING"
    limit_seconds: float = math.inf
    # The job had this long left when squeue listed it. That is infinite without a time limit.
    left_seconds: float = math.inf
    reason: str = "None"

    @property
    def is_running(self) -> bool:
        return self.state == "RUNNING"


def list_jobs(name_prefixes: tuple[str, ...]) -> list[Job]:
    """List this user's jobs that have not ended, and whose names begin with one of these."""
    listing = _run(["squeue", "--me", "--all", "--noheader", "--format=%i|%j|%T|%l|%L|%r"])
    return parse_jobs(listing, name_prefixes)


def parse_jobs(listing: str, name_prefixes: tuple[str, ...]) -> list[Job]:
    rows = (line.strip().split("|", 5) for line in listing.split("\n"))
    return [
        Job(number, name, state, _seconds(limit), _seconds(left), printable(reason))
        for number, name, state, limit, left, reason in (row for row in rows if len(row) == 6)
        if number.isdecimal() and name.startswith(name_prefixes) and state != "COMPLETING"
    ]


def submit(name: str, options: Sequence[str], url: str, flags: Sequence[str], join_key: str) -> Job:
    """Submit a job that runs `kvgate join`. The key goes in its environment, not its script."""
    command = [sys.executable, "-P", "-m", "gateway", "join", url, *flags]
    script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    # These follow the user's options, since sbatch takes the last of a repeated option.
    own = ["--parsable", "--no-requeue", "--export=ALL", f"--job-name={name}"]
    printed = _run(["sbatch", *options, *own], script, {"KVGATE_JOIN_KEY": join_key})
    if not (number := re.search(r"(?m)^(\d+)(;.*)?$", printed)):
        raise SlurmError(f"sbatch printed no job's id, but: {_brief(printed)}")
    return Job(number[1], name)


def drain(job: Job) -> None:
    """Signal only kvgate, so that its engines go on until their requests have ended."""
    _run(["scancel", "--batch", "--signal=USR1", job.id])


def cancel(job: Job) -> None:
    _run(["scancel", job.id])


def _run(command: Sequence[str], script: str = "", variables: Mapping[str, str] = {}) -> str:
    kept = {name: value for name, value in os.environ.items() if not _NOT_PASSED_ON.fullmatch(name)}
    try:
        done = subprocess.run(
            command,
            input=script,
            env=kept | dict(variables),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer in {COMMAND_SECONDS} s") from None
    except OSError as error:
        raise SlurmError(f"{command[0]} can't be run: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(_brief(done.stderr) or f"{command[0]} exited with {done.returncode}")
    return done.stdout


def _brief(output: str) -> str:
    return printable(one_line(output)[:500])


def _seconds(duration: str) -> float:
    """Read [[DAYS-]HOURS:]MINUTES:SECONDS. Slurm prints INVALID for a job past its limit."""
    if not (match := _DURATION.fullmatch(duration)):
        return 0 if duration == "INVALID" else math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
