"""The scheduler by itself, with the clock in the test's hands."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.vllm.metrics import EngineMetrics
from engines.workers.watchdog import Activity
from engines.workers.worker import State
from gateway.routing.fingerprint import chain
from gateway.routing.kv_usage import KvUsage
from gateway.routing.modes import RoutingLogic
from gateway.routing.scheduler import Limits, Scheduler
from gateway.routing.ticket import Ticket, Usage
from gateway.routing.ttft_model import Prefill, TtftModel
from gateway.routing.wait_queue import CREDIT
from gateway.routing.worker_load import WorkerLoad
from loadtests.workloads import text


class Worker:
    def __init__(self, name):
        self.identity, self.generation, self.launch, self.state = name, 0, None, State.READY
        self.accepts_requests = self.may_queue_for = True
        self.activity, self.monitor = Activity(), SimpleNamespace(suspect=False)


def prompt_of(*pieces):
    return chain(0, [text(name, tokens).encode() for name, tokens in pieces])


class Desk:
    def __init__(self, count=2, logic=RoutingLogic.KVAWARE, **limits):
        self.now = 1.0
        self.scheduler = Scheduler(logic, Limits(**limits))
        self.workers = tuple(Worker(f"w{number}") for number in range(count))
        self.replicas = [WorkerLoad(worker) for worker in self.workers]
        self.scheduler.replicas.update(zip(self.workers, self.replicas, strict=True))
        self.scheduler.compare_paces(self.workers, self.now)

    def submit(self, *pieces, streamed=True, session=None):
        ticket = Ticket(prompt_of(*pieces), self.workers, 0, streamed, session)
        self.scheduler.submit(ticket, self.now)
        self.wait(0)
        return ticket

    def wait(self, seconds):
        self.now += seconds
        return self.scheduler.dispatch(self.now)

    def first_token(self, ticket, after=None):
        lease = ticket.lease
        self.now += lease.replica.costs.first_token(lease.work) if after is None else after
        lease.first_output = self.now
        lease.replica.first_token(lease, self.now)
        self.wait(0)

    def finish(self, ticket, usage=None, after=None):
        """Return where it ran."""
        replica, ticket.usage = ticket.lease.replica, usage
        self.first_token(ticket, after)
        self.scheduler.withdraw(ticket, self.now)
        self.scheduler.compare_paces(self.workers, self.now)
        self.wait(0)
        return self.replicas.index(replica)


def test_a_held_request_takes_whichever_worker_comes_free_and_the_cheapest_goes_first():
    desk = Desk()
    _, second = desk.submit(("a", 20_000)), desk.submit(("b", 30_000))
    dear, cheap = desk.submit(("c", 20_000)), desk.submit(("d", 5000))
    assert list(desk.scheduler.queued) == [dear, cheap]
    desk.first_token(second, after=0.1)
    assert (dear.lease, cheap.lease.replica) == (None, second.lease.replica)


def test_a_waiter_moves_up_when_its_prefix_is_placed():
    desk = Desk(1)
    running, first = desk.submit(("a", 9000)), desk.submit(("doc", 9000))
    other, second = desk.submit(("b", 9500)), desk.submit(("doc", 9000), ("question", 2000))
    desk.first_token(running)
    desk.first_token(first)
    assert (other.lease, second.lease.reason) == (None, "prefix")


def test_a_dear_request_is_not_starved_by_a_stream_of_cheap_ones():
    desk = Desk(1)
    running, dear = desk.submit(("first", 4000)), desk.submit(("dear", 60_000))
    for number in range(1000):
        following = desk.submit((number, 4000))
        desk.finish(running)
        if dear.lease:
            break
        running = following
    assert desk.now == pytest.approx(dear.lease.seconds / CREDIT, rel=0.1)


def test_short_requests_are_never_held():
    desk = Desk(1)
    desk.submit(("long", 50_000))
    desk.submit(("held", 50_000))
    assert all(desk.submit((number, 100)).lease for number in range(2000))


def test_an_unstreamed_prefill_is_retired_by_estimate():
    desk = Desk(1)
    desk.submit(("a", 20_000), streamed=False)
    held = desk.submit(("b", 20_000))
    again = desk.wait(0)
    assert not held.lease
    desk.wait(again - desk.now + 1e-6)
    assert held.lease


def test_a_request_waits_for_kv_memory_in_the_gateway():
    desk = Desk(1)
    desk.replicas[0].observe(EngineMetrics(kv_tokens=30_000), desk.now)
    desk.first_token(running := desk.submit(("a", 20_000)))
    sharing, other = desk.submit(("a", 20_000), ("more", 600)), desk.submit(("b", 20_000))
    desk.finish(sharing)
    assert not other.lease
    desk.finish(running)
    assert other.lease


def test_the_wait_for_kv_memory_ends_and_what_can_never_fit_is_not_held():
    desk = Desk(1)
    desk.replicas[0].observe(EngineMetrics(kv_tokens=30_000), desk.now)
    desk.first_token(desk.submit(("endless", 20_000)))
    desk.finish(desk.submit(("too long", 40_000)))
    large = desk.submit(("large", 20_000))
    assert not large.lease
    desk.wait(30)
    assert large.lease


def test_an_engine_that_queues_at_its_batch_size_is_fed_no_faster():
    desk = Desk(1)
    for _ in range(2):
        desk.replicas[0].observe(EngineMetrics(running=8, waiting=3), desk.now)
    tickets = [desk.submit((number, 20)) for number in range(30)]
    assert len(desk.scheduler.queued) == 19
    desk.replicas[0].observe(EngineMetrics(running=11), desk.now)
    desk.wait(0)
    assert all(ticket.lease for ticket in tickets)


def test_noise_rotates_and_a_really_slow_worker_is_passed_over():
    for slowdown, expected in ((1.2, {0: 5, 1: 5}), (4, {0: 10})):
        desk, homes = Desk(), []
        for number in range(40):
            ticket = desk.submit((number, 4000))
            slow = ticket.lease.replica is desk.replicas[1]
            homes.append(desk.finish(ticket, after=0.1 * (slowdown if slow else 1)))
        assert Counter(homes[-10:]) == expected


def test_other_clients_load_is_seen_in_the_metrics_and_holds_nobody():
    desk = Desk()
    desk.replicas[0].observe(EngineMetrics(running=30, waiting=5), desk.now)
    assert {desk.finish(desk.submit((number, 2000))) for number in range(4)} == {1}
    desk.replicas[1].observe(EngineMetrics(running=30, waiting=50), desk.now)
    assert desk.submit(("any", 2000)).lease.replica is desk.replicas[0]


def test_a_miss_that_was_predicted_to_hit_expires_all_that_is_older():
    desk = Desk(1)
    for name in ("older", "missed", "newer"):
        desk.finish(desk.submit((name, 2000)))
    desk.finish(desk.submit(("missed", 2000)), Usage(2000, 1, cached_tokens=0))
    [replica] = desk.replicas
    kept = [
        name
        for name in ("older", "missed", "newer")
        if replica.prefix_index.match(prompt_of((name, 2000)))
    ]
    assert kept == ["missed", "newer"]
    assert (replica.accuracy.actual, replica.accuracy.error) == (0, pytest.approx(2000, rel=0.02))


def test_round_robin_ignores_caches_and_has_no_queue():
    desk = Desk(logic=RoutingLogic.ROUNDROBIN)
    tickets = [desk.submit(("same", 50_000)) for _ in range(4)]
    assert [ticket.lease.replica for ticket in tickets] == desk.replicas * 2


def test_a_session_stays_put_and_a_lost_worker_moves_only_its_own():
    desk = Desk(4, RoutingLogic.SESSION)

    def homes():
        return [desk.finish(desk.submit((desk.now, 50), session=str(n))) for n in range(40)]

    before = homes()
    assert (homes(), set(before)) == (before, {0, 1, 2, 3})
    desk.workers[0].accepts_requests = False
    assert [old == new for old, new in zip(before, homes(), strict=True)] == list(map(bool, before))


@pytest.mark.parametrize("slowdown", [0.5, 1, 10, 300])
def test_any_cards_costs_are_learnt_quickly(slowdown):
    def truth(tokens):
        return slowdown * (0.03 + 25e-6 * tokens + 5e-10 * tokens**2)

    costs = TtftModel()
    for tokens in [200, 3000, 800, 20_000, 6000] * 4:
        costs.learn(Prefill.of(tokens, 0), truth(tokens), 0)
    costs.learn(Prefill.of(3000, 0), 1000 * truth(3000), 0)  # one stall
    assert costs.first_token(Prefill.of(8000, 0)) == pytest.approx(truth(8000), rel=0.25)


paths = st.lists(st.tuples(st.integers(0, 1), st.just(32)), max_size=5)


@given(st.lists(paths, max_size=12), st.integers(0, 12))
def test_pinned_counts_each_block_once(all_paths, removed):
    kv_usage, prompts = KvUsage(), [prompt_of(*path) for path in all_paths]
    for prompt in prompts:
        kv_usage.add(prompt)
    for prompt in prompts[:removed]:
        kv_usage.remove(prompt)
    assert kv_usage.tokens == 32 * len({h for prompt in prompts[removed:] for h in prompt.hashes})


steps = st.tuples(
    st.sampled_from(["submit", "submit", "submit", "token", "leave", "wait", "close", "forget"]),
    st.integers(0, 99),
)


@given(st.lists(steps, min_size=20, max_size=80))
def test_any_history_ends_with_everyone_settled_and_the_books_at_zero(history):
    desk, live = Desk(3, requests=6, seconds=5), []
    for replica in desk.replicas:
        replica.observe(EngineMetrics(kv_tokens=25_000), desk.now)
    for action, number in history:
        chosen = live[number % len(live)] if live else None
        if action == "submit":
            pieces = ((number % 3, 6000), (number, 40 * number))
            live.append(desk.submit(*pieces, streamed=number % 4 > 0))
        elif action == "token" and chosen and chosen.lease:
            desk.first_token(chosen, number / 100)
        elif action == "leave" and chosen:
            live.remove(chosen)
            desk.scheduler.withdraw(chosen, desk.now)
        elif action == "close":
            desk.workers[number % 3].accepts_requests ^= True
        elif action == "forget":
            desk.replicas[number % 3].forget()
        desk.wait(number / 100 * (action == "wait"))
        assert len(desk.scheduler.queued) <= 6
        idle = [replica for replica in desk.replicas if not replica.leases]
        assert not (
            desk.scheduler.queued
            and len(idle) == 3
            and any(r.worker.accepts_requests for r in idle)
        )
    desk.wait(5)
    assert all(ticket.lease or ticket.refusal for ticket in live)
    for ticket in live:
        desk.scheduler.withdraw(ticket, desk.now)
    for replica in desk.replicas:
        books = (
            replica.kv_usage.tokens,
            replica.backlog(desk.now),
            replica.worker.activity.in_flight,
        )
        assert books == (0, 0, 0)
