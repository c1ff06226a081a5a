"""Decides when to submit and to end one model's Slurm jobs. It does no I/O, and reads no clock."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engines.backoff import Backoff
from gateway.hosts.slurm import Job

# The wait before a failed job is replaced doubles with each failure, between these two bounds.
RETRY_SECONDS = (60.0, 3600.0)
# Once a job has served for this long, its end no longer counts as a failure.
PROVEN_SECONDS = 60
# A job is assumed to take this long from `sbatch` to serving, until one has been measured.
GUESSED_START_SECONDS = 300
# A drain begins this much earlier than the time limit requires, as squeue and scancel take time.
MARGIN_SECONDS = 15


class Limits(NamedTuple):
    start_seconds: float
    drain_seconds: float
    idle_seconds: float


@dataclass(eq=False)
class Followed:
    """A Slurm job that this front tracks, with what it has observed of the job."""

    job: Job
    listed_at: float
    # The front submitted the job at this time, or adopted it by finding its name in squeue.
    known_since: float
    is_adopted: bool = False
    # The model's sbatch options have changed since the job was submitted.
    is_outdated: bool = False
    # The job was last seen to be pending or serving at this time.
    healthy_at: float = 0.0
    serving_since: float | None = None
    is_serving: bool = False
    # The job was last told to end at this time.
    ended_at: float | None = None

    def left_seconds(self, now: float) -> float:
        return self.job.left_seconds - (now - self.listed_at if self.job.is_running else 0)

    def has_less_time_than(self, seconds: float, max_share: float, now: float) -> bool:
        """Return whether the time left is below both `seconds` and `max_share` of the limit."""
        return self.left_seconds(now) < min(seconds, max_share * self.job.limit_seconds)


class Steps(NamedTuple):
    submits: bool
    drain: list[Job]
    cancel: list[Job]


class JobPolicy:
    def __init__(self) -> None:
        self.jobs: dict[str, Followed] = {}
        # After a failure, no job is submitted until `retry_at`. This describes the failure.
        self.failure: str | None = None
        self.failed_job: str | None = None
        self.retry_at = -math.inf
        self._options: Sequence[str] | None = None
        self._delays = Backoff(*RETRY_SECONDS)
        self._start_seconds: float = GUESSED_START_SECONDS

    def note_listing(self, jobs: Sequence[Job], now: float) -> list[Job]:
        """Update the jobs from squeue's listing, and return those that were not known before."""
        adopted = [job for job in jobs if job.id not in self.jobs]
        before, self.jobs = self.jobs, {}
        for job in jobs:
            found = Followed(job, now, now, is_adopted=True, healthy_at=now)
            self.jobs[job.id] = followed = before.pop(job.id, found)
            followed.job, followed.listed_at = job, now
        for gone in before.values():
            if gone.ended_at is None and not _is_proven(gone):
                self.note_failure(f"job {gone.job.id} ended as it began", now, gone.job.id)
        return adopted

    def note_submission(self, job: Job, now: float) -> None:
        self.jobs[job.id] = Followed(job, now, now, healthy_at=now)

    def note_options(self, options: Sequence[str]) -> None:
        for followed in self.jobs.values():
            followed.is_outdated |= self._options not in (None, options)
        self._options = options

    def note_failure(self, cause: str, now: float, job_id: str | None = None) -> None:
        self.failure, self.failed_job = cause, job_id
        self.retry_at = now + self._delays.next_seconds()

    def forgive(self) -> None:
        self.failure, self.retry_at = None, -math.inf
        self._delays.reset()

    def note_serving(self, job_ids: Collection[str], now: float) -> None:
        for job_id, followed in self.jobs.items():
            followed.is_serving = job_id in job_ids
            if followed.is_serving or not followed.job.is_running:
                followed.healthy_at = now
            if followed.is_serving and followed.serving_since is None:
                followed.serving_since = now
                if not followed.is_adopted:
                    self._start_seconds = now - followed.known_since
            is_since_failure = followed.known_since >= self.retry_at
            if self.failure and is_since_failure and _is_proven(followed):
                self.forgive()

    def lacks_jobs(self, wanted: int, limits: Limits, now: float) -> bool:
        return len(self._staying(limits, now)) < wanted and now >= self.retry_at

    def steps(self, wanted: int, limits: Limits, now: float) -> Steps:
        """Choose what to do now. A job that is told to end counts as ended from here on."""
        ending_seconds = limits.drain_seconds + MARGIN_SECONDS
        live = [each for each in self.jobs.values() if each.ended_at is None]
        spent = [each for each in live if each.has_less_time_than(ending_seconds, 1 / 4, now)]
        for each in live:
            is_overdue = now - each.healthy_at > limits.start_seconds
            if is_overdue or (each in spent and each.serving_since is None):
                self.note_failure(f"job {each.job.id} did not serve in time", now, each.job.id)
                spent.append(each)
            elif each.is_outdated and not (each.job.is_running or each.is_serving):
                # A pending job is replaced, since its old options may never be satisfied.
                spent.append(each)
        best_first = sorted(
            (each for each in live if each not in spent),
            key=lambda each: (each.is_serving, each.job.is_running, each.left_seconds(now)),
            reverse=True,
        )
        staying = self._staying(limits, now)
        # A job that was found in the queue is kept for `idle_seconds`, even if nothing needs it
        # yet. It does not raise `wanted`, or two fronts would keep replacing each other's jobs.
        on_trial = sum(e.is_adopted and now - e.known_since < limits.idle_seconds for e in staying)
        kept = [each for each in best_first if each in staying][: max(wanted, on_trial)]
        # A job near its time limit goes on until its successor serves.
        missing = max(0, wanted - sum(each.is_serving for each in kept))
        kept += [each for each in best_first if each not in staying][:missing]

        drain: list[Job] = []
        cancel: list[Job] = []
        for each in self.jobs.values():
            if each in live and each not in kept:
                (drain if each.is_serving else cancel).append(each.job)
                each.ended_at = now
            elif each.ended_at is not None and now - each.ended_at > 2 * ending_seconds:
                # The job should have exited by now, so its drain hangs or the signal was lost.
                cancel.append(each.job)
                each.ended_at = now
        return Steps(self.lacks_jobs(wanted, limits, now), drain, cancel)

    def _staying(self, limits: Limits, now: float) -> list[Followed]:
        """List the jobs not told to end, except serving ones that are near their time limit."""
        lead_seconds = 2 * self._start_seconds + limits.drain_seconds + 4 * MARGIN_SECONDS
        return [
            each
            for each in self.jobs.values()
            if each.ended_at is None
            if each.serving_since is None or not each.has_less_time_than(lead_seconds, 1 / 2, now)
        ]


def _is_proven(followed: Followed) -> bool:
    since = followed.serving_since
    return since is not None and followed.healthy_at - since >= PROVEN_SECONDS
