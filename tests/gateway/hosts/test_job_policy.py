"""The choice of Slurm jobs, against a simulated queue on a virtual clock."""

import math
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.hosts.hosted import WantedReplicas
from gateway.hosts.job_policy import JobPolicy, Limits
from gateway.hosts.slurm import Job, parse_jobs

LIMITS = Limits(start_seconds=1800, drain_seconds=30, idle_seconds=600)
STEP_SECONDS = 5


@dataclass
class Queue:
    pending_seconds: float = 20
    start_seconds: float = 60
    limit_seconds: float = 3600
    fails_after_seconds: float = math.inf
    ignores_signals: bool = False
    now: float = 0
    submitted_at: dict = field(default_factory=dict)
    gone: set = field(default_factory=set)
    timed_out: int = 0
    policy: JobPolicy = field(default_factory=JobPolicy)

    def run(self, seconds, wanted):
        """Return the number of serving jobs at each step."""
        return [self._step(wanted) for _ in range(int(seconds / STEP_SECONDS))]

    @property
    def ages(self):
        starts = {n: at + self.pending_seconds for n, at in self.submitted_at.items()}
        return {n: self.now - start for n, start in starts.items() if n not in self.gone}

    def _step(self, wanted):
        self.now += STEP_SECONDS
        self.timed_out += sum(age >= self.limit_seconds for age in self.ages.values())
        end = min(self.limit_seconds, self.fails_after_seconds)
        self.gone |= {number for number, age in self.ages.items() if age >= end}
        limit = self.limit_seconds
        jobs = [
            Job(number, "x", "RUNNING" if age >= 0 else "PENDING", limit, limit - max(0, age))
            for number, age in self.ages.items()
        ]
        serving = {number for number, age in self.ages.items() if age >= self.start_seconds}
        self.policy.note_listing(jobs, self.now)
        self.policy.note_serving(serving, self.now)
        steps = self.policy.steps(wanted, LIMITS, self.now)
        self.gone |= {job.id for job in steps.cancel + steps.drain * (not self.ignores_signals)}
        if steps.submits:
            self.submitted_at[number := str(len(self.submitted_at))] = self.now
            self.policy.note_submission(Job(number, "x"), self.now)
        return len(serving - self.gone)


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(0, 200), st.integers(5, 400), st.sampled_from([1800, 7200]))
def test_a_successor_serves_before_the_time_limit(wanted, pending, start, limit):
    queue = Queue(pending, start, limit)
    queue.run(pending + start + 30, wanted)
    assert min(queue.run(3 * limit, wanted)) == wanted
    assert (queue.timed_out, queue.policy.failure) == (0, None)
    assert len(queue.submitted_at) <= 8 * wanted


@given(
    st.lists(st.tuples(st.integers(5, 900), st.integers(0, 3)), max_size=6),
    st.sampled_from([0, 100, 5000]),
    st.sampled_from([10, 500, math.inf]),
    st.sampled_from([120, 3600, math.inf]),
    st.booleans(),
)
def test_no_job_is_left_behind(demand, pending, start, limit, ignores_signals):
    queue = Queue(pending, start, limit, ignores_signals=ignores_signals)
    for seconds, wanted in demand:
        queue.run(seconds, wanted)
    queue.run(120, 0)
    assert not queue.ages


@pytest.mark.parametrize(
    "fault",
    [
        {"fails_after_seconds": 1},
        {"fails_after_seconds": 90},
        {"start_seconds": math.inf, "limit_seconds": math.inf},
        {"start_seconds": math.inf, "limit_seconds": 120},
    ],
    ids=["at once", "after serving", "never serves", "too short a limit"],
)
def test_failing_jobs_are_not_submitted_in_a_loop(fault):
    queue = Queue(**fault)
    queue.run(86400, 1)
    assert 10 < len(queue.submitted_at) < 35
    assert queue.policy.failure


def test_a_job_that_is_preempted_after_good_work_is_replaced_at_once():
    queue = Queue(fails_after_seconds=600)
    queue.run(630, 1)
    assert (len(queue.submitted_at), queue.policy.failure) == (2, None)


def test_of_too_many_jobs_a_pending_one_goes_first():
    queue = Queue(pending_seconds=100)
    queue.run(200, 1)
    queue.run(10, 2)
    assert (queue.run(10, 1), queue.gone) == ([1, 1], {"1"})


def test_an_adopted_job_gets_one_idle_time():
    queue = Queue(submitted_at={"earlier": -100})
    assert set(queue.run(LIMITS.idle_seconds, 0)) == {1}
    assert queue.run(10, 0)[-1] == 0


def test_an_adopted_job_that_another_front_ends_is_not_replaced():
    queue = Queue(submitted_at={"other's": -100})
    queue.run(300, 0)
    queue.gone.add("other's")
    queue.run(300, 0)
    assert (list(queue.submitted_at), queue.policy.failure) == (["other's"], None)


def test_new_options_replace_a_pending_job_and_no_running_one():
    queue = Queue(pending_seconds=100)
    queue.policy.note_options(["--partition=full"])
    queue.run(200, 1)
    queue.run(10, 2)
    queue.policy.note_options(["--partition=free"])
    queue.run(10, 2)
    assert (list(queue.ages), queue.policy.failure) == (["0", "2"], None)


def test_squeues_listing_is_read():
    rows = [
        "1|kvgate-a.m|RUNNING|1-00:00:00|23:59:01|None",
        "2|kvgate-a.m|PENDING|UNLIMITED|NOT_SET|ReqNodeNotAvail, UnavailableNodes:n[1|2]",
        "3|kvgate-a.m|RUNNING|2:00|INVALID|None",
        "4|kvgate-a.m|COMPLETING|2:00|1:00|None",
        "5|another|RUNNING|2:00|1:00|None",
        "slurm_load_jobs: a warning",
    ]
    jobs = parse_jobs("\n".join(rows), ("kvgate-a",))
    assert [(job.id, job.limit_seconds, job.left_seconds) for job in jobs] == [
        ("1", 86400, 86341),
        ("2", math.inf, math.inf),
        ("3", 120, 0),
    ]
    assert jobs[1].reason.endswith("n[1|2]")


def test_the_wish_rises_at_once_and_falls_when_fewer_have_been_enough_for_a_window():
    wish = WantedReplicas()
    wish.observe(0, replicas=0, requests=1, is_short=False)
    assert wish.count(0, 100) == 1
    wish.observe(10, replicas=1, requests=20, is_short=True)
    assert wish.count(10, 100) == 2
    wish.observe(50, replicas=2, requests=18, is_short=False)
    wish.observe(100, replicas=2, requests=10, is_short=False)
    assert [wish.count(time, 100) for time in (149, 151, 201)] == [2, 1, 0]
