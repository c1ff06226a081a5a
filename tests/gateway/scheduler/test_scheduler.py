"""How the scheduler chooses workers, and when it holds a request."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.vllm.metrics import EngineMetrics
from gateway.priority import Priority
from gateway.routing_logic import RoutingLogic
from gateway.scheduler.estimates import Usage
from gateway.scheduler.limits import LIMITS
from gateway.scheduler.ttft_model import Speed
from gateway.scheduler.wait_queue import AGING_RATE
from tests.gateway.scheduler.harness import Harness, prompt_of


def test_a_held_request_takes_whichever_worker_comes_free_and_the_cheapest_goes_first():
    harness = Harness()
    _, second = harness.submit(("a", 20_000)), harness.submit(("b", 30_000))
    dear, cheap = harness.submit(("c", 20_000)), harness.submit(("d", 5000))
    assert list(harness.scheduler.queued) == [dear, cheap]
    harness.first_token(second, after=0.1)
    assert (dear.lease, cheap.lease.load) == (None, second.lease.load)


def decoding_on_both(replies):
    harness = Harness()
    for number in range(30):
        harness.finish(harness.submit((("sample", number), 2000)))
    for worker in harness.workers:
        for number in range(replies):
            ticket = harness.submit(((worker.name, number), 20), workers=(worker,), streamed=False)
            assert ticket.lease
    harness.wait(1)
    return harness


@pytest.mark.parametrize(("replies", "reason"), [(0, "spill"), (20, "prefix")])
def test_no_copy_of_a_prefix_pauses_many_replies(replies, reason):
    harness = decoding_on_both(replies)
    holder = harness.workers[:1]
    harness.finish(harness.submit(("document", 4000), workers=holder))
    harness.submit(("backlog", 30_000), workers=holder)
    ticket = harness.submit(("document", 4000), ("question", 50))
    assert ticket.lease.reason == reason


@pytest.mark.parametrize(("readers", "reason"), [(1, "prefix"), (4, "spill")])
def test_one_running_request_does_not_justify_a_copy_that_evicts(readers, reason):
    harness = Harness()
    holder = harness.workers[:1]
    harness.ranks[1].cache.has_evicted = True
    for number in range(readers):
        harness.first_token(harness.submit(("document", 8000), (number, 50), workers=holder))
    harness.submit(("backlog", 8000), workers=holder)
    ticket = harness.submit(("document", 8000), ("question", 50))
    assert ticket.lease.reason == reason


def test_a_waiter_moves_up_when_its_prefix_is_placed():
    harness = Harness(1)
    running, first = harness.submit(("a", 9000)), harness.submit(("doc", 9000))
    other, second = harness.submit(("b", 9500)), harness.submit(("doc", 9000), ("question", 2000))
    harness.first_token(running)
    harness.first_token(first)
    assert (other.lease, second.lease.reason) == (None, "prefix")


def test_a_dear_request_is_not_starved_by_a_stream_of_cheap_ones():
    harness = Harness(1, wait_seconds=3600)
    harness.first_token(harness.submit(("decoding", 10)))
    running, dear = harness.submit(("first", 4000)), harness.submit(("dear", 60_000))
    for number in range(2000):
        following = harness.submit((number, 4000))
        harness.finish(running)
        if dear.lease:
            break
        running = following
    assert harness.now == pytest.approx(dear.lease.prefill.expected_seconds / AGING_RATE, rel=0.1)


def test_short_requests_pass_long_ones_up_to_a_limit():
    harness = Harness(1)
    harness.submit(("long", 50_000))
    harness.submit(("held", 50_000))
    started = [harness.submit((number, 100)).lease for number in range(300)]
    assert sum(map(bool, started)) == pytest.approx(
        LIMITS[Priority.NORMAL].short_tokens / 100, rel=0.05
    )


def test_an_unstreamed_prefill_is_retired_by_estimate():
    harness = Harness(1)
    harness.submit(("a", 20_000), streamed=False)
    held = harness.submit(("b", 20_000))
    again = harness.wait(0)
    assert not held.lease
    harness.wait(again - harness.now + 1e-6)
    assert held.lease


def test_a_request_waits_for_kv_memory_in_the_gateway():
    harness = Harness(1)
    harness.loads[0].observe(EngineMetrics(engines=1, kv_tokens=30_000), harness.now)
    harness.first_token(running := harness.submit(("a", 20_000)))
    sharing, other = harness.submit(("a", 20_000), ("more", 600)), harness.submit(("b", 20_000))
    harness.finish(sharing)
    assert not other.lease
    harness.finish(running)
    assert other.lease


def test_the_wait_for_kv_memory_ends_and_what_can_never_fit_is_not_held():
    harness = Harness(1)
    harness.loads[0].observe(EngineMetrics(engines=1, kv_tokens=30_000), harness.now)
    harness.first_token(harness.submit(("endless", 20_000)))
    harness.finish(harness.submit(("too long", 40_000)))
    large = harness.submit(("large", 20_000))
    assert not large.lease
    harness.wait(harness.scheduler.limits.overdue_seconds)
    assert large.lease


def test_an_engine_that_queues_at_its_batch_size_is_fed_no_faster():
    harness = Harness(1)
    for _ in range(2):
        harness.loads[0].observe(EngineMetrics(engines=1, running=8, waiting=3), harness.now)
    tickets = [harness.submit((number, 20)) for number in range(30)]
    assert len(harness.scheduler.queued) == 20
    harness.loads[0].observe(EngineMetrics(engines=1, running=11), harness.now)
    harness.wait(0)
    assert all(ticket.lease for ticket in tickets)


def test_a_much_used_system_prompt_spreads_as_soon_as_two_requests_overlap():
    harness = Harness(2)
    for number in range(30):
        harness.finish(harness.submit(("system", 8000), (number, 200)))
    harness.first_token(first := harness.submit(("system", 8000), ("first", 200)))
    assert harness.submit(("system", 8000), ("second", 200)).lease.load is not first.lease.load


def test_noise_rotates_and_a_really_slow_worker_is_passed_over():
    for slowdown, expected in ((1.2, {0: 5, 1: 5}), (4, {0: 10})):
        harness, homes = Harness(), []
        for number in range(40):
            ticket = harness.submit((number, 4000))
            slow = ticket.lease.load is harness.loads[1]
            homes.append(harness.finish(ticket, after=0.1 * (slowdown if slow else 1)))
        assert Counter(homes[-10:]) == expected


def test_other_clients_load_is_seen_in_the_metrics_and_holds_nobody():
    harness = Harness()
    harness.loads[0].observe(EngineMetrics(engines=1, running=30, waiting=5), harness.now)
    assert {harness.finish(harness.submit((number, 2000))) for number in range(4)} == {1}
    harness.loads[1].observe(EngineMetrics(engines=1, running=30, waiting=50), harness.now)
    assert harness.submit(("any", 2000)).lease.load is harness.loads[0]


def test_a_miss_that_was_predicted_to_hit_expires_all_that_is_older():
    harness = Harness(1)
    for name in ("older", "missed", "newer"):
        harness.finish(harness.submit((name, 2000)))
    harness.finish(harness.submit(("missed", 2000)), Usage(2000, 1, cached_tokens=0))
    [load] = harness.loads
    kept = [
        name
        for name in ("older", "missed", "newer")
        if load.ranks[0].cache.match(prompt_of((name, 2000)))
    ]
    assert kept == ["missed", "newer"]
    accuracy = load.estimates.accuracy
    assert (accuracy.actual, accuracy.error) == (0, pytest.approx(2000, rel=0.02))


def test_round_robin_ignores_caches_and_has_no_queue():
    harness = Harness(logic=RoutingLogic.ROUNDROBIN)
    tickets = [harness.submit(("same", 50_000)) for _ in range(4)]
    assert [ticket.lease.load for ticket in tickets] == harness.loads * 2


def test_least_requests_ignores_caches_and_has_no_queue():
    harness = Harness(logic=RoutingLogic.LEASTREQUESTS)
    first, second = (harness.submit(("same", 50_000)) for _ in range(2))
    harness.finish(second)
    assert harness.submit(("same", 50_000)).lease.load is not first.lease.load


def test_a_session_stays_put_and_a_lost_worker_moves_only_its_own():
    harness = Harness(4, RoutingLogic.SESSION)

    def homes():
        return [
            harness.finish(harness.submit((harness.now, 50), session=str(n))) for n in range(40)
        ]

    before = homes()
    assert (homes(), set(before)) == (before, {0, 1, 2, 3})
    harness.workers[0].accepts_requests = False
    assert [old == new for old, new in zip(before, homes(), strict=True)] == list(map(bool, before))


@pytest.mark.parametrize("slowdown", [0.5, 1, 10, 300])
def test_any_cards_costs_are_learnt_quickly(slowdown):
    def truth(tokens):
        return slowdown * (0.03 + 25e-6 * tokens + 5e-10 * tokens**2)

    speed = Speed()
    ttft = speed.ttft
    for tokens in [200, 3000, 800, 20_000, 6000] * 4:
        speed.learn(ttft.prefill(tokens, 0), truth(tokens), now=0)
    speed.learn(ttft.prefill(3000, 0), 1000 * truth(3000), now=0)  # one stall
    assert ttft.first_token_seconds(ttft.prefill(8000, 0)) == pytest.approx(truth(8000), rel=0.25)


steps = st.tuples(
    st.sampled_from(["submit", "submit", "submit", "token", "leave", "wait", "close", "forget"]),
    st.integers(0, 99),
)


@given(st.lists(steps, min_size=20, max_size=80))
def test_any_history_ends_with_everyone_settled_and_no_load_left(history):
    harness, live = Harness(3, requests=6, wait_seconds=5), []
    for load in harness.loads:
        load.observe(EngineMetrics(engines=1, kv_tokens=25_000), harness.now)
    for action, number in history:
        chosen = live[number % len(live)] if live else None
        if action == "submit":
            pieces = ((number % 3, 6000), (number, 40 * number))
            live.append(harness.submit(*pieces, streamed=number % 4 > 0))
        elif action == "token" and chosen and chosen.lease:
            harness.first_token(chosen, number / 100)
        elif action == "leave" and chosen:
            live.remove(chosen)
            harness.scheduler.withdraw(chosen, harness.now)
        elif action == "close":
            harness.workers[number % 3].accepts_requests ^= True
        elif action == "forget":
            harness.loads[number % 3].forget_cache()
        harness.wait(number / 100 * (action == "wait"))
        assert len(harness.scheduler.queued) <= 6
        idle = [load for load in harness.loads if not load.leases]
        assert not (
            harness.scheduler.queued
            and len(idle) == 3
            and any(r.worker.accepts_requests for r in idle)
        )
    harness.wait(5.001)
    assert all(ticket.lease or ticket.refusal for ticket in live)
    for ticket in live:
        harness.scheduler.withdraw(ticket, harness.now)
    for rank in harness.ranks:
        counts = rank.cache.running_tokens, rank.backlog.seconds(harness.now), rank.requests
        assert (*counts, rank.load.worker.activity.in_flight) == (0, 0, 0, 0)
