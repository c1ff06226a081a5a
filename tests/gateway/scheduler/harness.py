"""Runs the scheduler by itself, with the clock in the test's hands."""

from functools import cache

from msgspec.structs import replace

from engines.lifecycle.activity import Activity
from engines.lifecycle.phases import State
from engines.vllm.metrics import EngineMetrics
from gateway.request.fingerprint import chain
from gateway.routing_logic import RoutingLogic
from gateway.scheduler.leases import Ticket, WorkerLoad
from gateway.scheduler.scheduler import QueueLimits, Scheduler
from loadtests.workloads import text


class Worker:
    def __init__(self, name, max_running=None, ranks=1):
        self.name = self.identity = name
        self.state = State.READY
        self.idle_limit_seconds = None
        self.max_running, self.max_cached_tokens = max_running, None
        self.accepts_requests = self.may_queue_for = True
        self.is_suspect = self.hides_engines = False
        self.ranks, self.engines = ranks, None
        self.activity = Activity()
        self.new_processes = 0

    def extra_wait_seconds(self, arrived):
        return 0.0


@cache
def prompt_of(*pieces):
    return chain(0, [text(name, tokens).encode() for name, tokens in pieces])


class Harness:
    def __init__(
        self, count=2, logic=RoutingLogic.KVAWARE, max_running=None, tiers=None, ranks=1, **limits
    ):
        self.now = 1.0
        self.scheduler = Scheduler(logic, QueueLimits(**limits))
        self.workers = tuple(Worker(f"w{number}", max_running, ranks) for number in range(count))
        self.loads = [WorkerLoad(worker, tiers) for worker in self.workers]
        self.ranks = [rank for load in self.loads for rank in load.ranks]
        for load in self.loads:
            self.scheduler.add(load)
        self.scheduler.compare_speeds(self.workers, self.now)

    def submit(self, *pieces, streamed=True, workers=None, media=0, **fields):
        prompt = replace(prompt_of(*pieces), media=media)
        ticket = Ticket(prompt, workers or self.workers, shows_first_token=streamed, **fields)
        self.scheduler.submit(ticket, self.now)
        self.wait(0)
        return ticket

    def poll(self, worker=0, **gauges):
        """Let a second pass, and give the scheduler a reading of an engine that is computing."""
        self.now += 1
        stats = EngineMetrics(engines=1, tokens_done=self.now, **gauges)
        self.loads[worker].observe(stats, self.now)
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        return self.scheduler.dispatch(self.now)

    def first_token(self, ticket, after=None):
        lease = ticket.lease
        self.now += (
            lease.load.speed.ttft.first_token_seconds(lease.prefill) if after is None else after
        )
        lease.rank.note_first_output(lease, self.now)
        self.wait(0)

    def finish(self, ticket, usage=None, after=None):
        """Return where it ran."""
        rank, ticket.usage = ticket.lease.rank, usage
        self.first_token(ticket, after)
        self.scheduler.withdraw(ticket, self.now)
        self.scheduler.compare_speeds(self.workers, self.now)
        self.wait(0)
        return self.ranks.index(rank)
