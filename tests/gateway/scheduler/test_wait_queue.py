"""The order of the queue, and the bound on waiting."""

import heapq
from collections import Counter
from itertools import combinations, count

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway.priority import Priority
from gateway.scheduler import dispatch, scheduler
from gateway.scheduler.leases import QueueRefusal, Ticket, WorkerLoad
from gateway.scheduler.wait_queue import PRIORITY_RATIO
from tests.gateway.scheduler.harness import Harness, Worker, prompt_of


def serve_all(harness, running, tickets):
    """Finish one request at a time on a worker with a batch of one. Return the order of starts."""
    order = []
    while len(order) < len(tickets):
        harness.finish(running)
        [running] = [ticket for ticket in tickets if ticket.lease]
        order.append(running)
    return order


def test_a_stream_of_short_prompts_does_not_keep_a_longer_one_out():
    harness = Harness(1)
    harness.first_token(harness.submit(("decoding", 10)))
    for number in range(100):
        harness.submit((number, 400), key_name="bulk")
    assert harness.scheduler.queued
    assert harness.submit(("longer", 1000), key_name="ann").lease


def test_requests_for_different_sets_of_workers_share_one_order():
    harness = Harness(2, max_running=1)
    running = [harness.submit((number, 100)) for number in range(2)]
    older = harness.submit(("older", 100))
    harness.wait(0.1)
    pinned = harness.submit(("pinned", 100), workers=(running[0].lease.worker,))
    harness.wait(0.1)
    newer = [harness.submit((number, 100)) for number in range(2, 30)]
    assert serve_all(harness, running[0], [older, pinned, *newer])[:2] == [older, pinned]


def test_a_busy_model_does_not_hold_up_another():
    harness = Harness(2, max_running=1)
    first, second = ((worker,) for worker in harness.workers)
    running = harness.submit(("running", 100), workers=second)
    for number in range(50):
        harness.submit((number, 100), workers=first)
    waiting = harness.submit(("waiting", 9000), workers=second)
    harness.finish(running)
    assert waiting.lease


def test_a_waiting_request_gets_a_worker_that_is_added_later():
    harness = Harness(1, max_running=1)
    harness.submit(("running", 100))
    waiting = harness.submit(("waiting", 100), candidates=lambda: tuple(harness.scheduler.loads))
    harness.scheduler.add(added := WorkerLoad(Worker("added")))
    harness.scheduler.offer_new_workers(harness.now)
    harness.wait(1)
    assert (waiting.lease.load, waiting.arrived) == (added, 1)


def test_a_request_that_gains_a_worker_stays_older_than_those_that_came_after_it():
    harness = Harness(1, max_running=1, wait_seconds=10)
    added = Worker("added")
    added.accepts_requests = False
    both = (*harness.workers, added)
    harness.submit(("running", 100))
    older = harness.submit(("older", 100), candidates=lambda: both)
    harness.wait(5)
    harness.scheduler.add(WorkerLoad(added))
    newer = harness.submit(("newer", 100), workers=both, candidates=lambda: both)
    harness.scheduler.offer_new_workers(harness.now)
    order = list(harness.scheduler.queued)
    harness.wait(5)
    assert (older.refusal, newer.refusal) == (QueueRefusal.QUEUE_TIMEOUT, None)
    assert order == [older, newer]


def test_a_request_gains_a_worker_while_the_cache_of_worker_sets_is_full(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_CACHED_WORKER_SETS", 1)
    harness = Harness(2, max_running=1)
    first = harness.workers[:1]
    harness.submit(("running", 100), workers=first)
    waiting = harness.submit(("waiting", 100), workers=first, candidates=lambda: harness.workers)
    harness.scheduler.offer_new_workers(harness.now)
    harness.wait(0)
    assert waiting.lease.worker is harness.workers[1]


def test_higher_priorities_go_first_and_lower_ones_keep_a_share():
    harness = Harness(1, max_running=1)
    running = harness.submit(("running", 100))
    tickets = [
        harness.submit(((priority, number), 100), priority=priority)
        for priority in (Priority.NORMAL, Priority.HIGH)
        for number in range(100)
    ]
    order = [ticket.priority for ticket in serve_all(harness, running, tickets)]
    assert order[:10] == [Priority.HIGH] * 10
    assert 1 <= Counter(order[:100])[Priority.NORMAL] <= 100 / PRIORITY_RATIO


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(
    ("backlogged", "others", "share"),
    [
        (Priority.HIGH, Priority.NORMAL, 0.95),
        (Priority.NORMAL, Priority.BACKGROUND, 0.95),
        (Priority.NORMAL, Priority.NORMAL, None),
    ],
)
def test_a_key_with_a_backlog_keeps_its_share_beside_keys_that_send_one_at_a_time(
    backlogged, others, share, batch_size
):
    harness, names, served = Harness(1, max_running=batch_size), count(), []

    def submit(key_name, priority):
        return harness.submit((next(names), 100), key_name=key_name, priority=priority)

    live = [submit("backlog", backlogged) for _ in range(20)]
    live += [submit(str(number), others) for number in range(16)]
    while len(served) < 500:
        ticket = min((each for each in live if each.lease), key=lambda each: each.lease.began)
        harness.finish(ticket, after=0.01)
        served.append(ticket.key_name)
        live[live.index(ticket)] = submit(ticket.key_name, ticket.priority)
    # Equal keys take turns, but for those whose one request is still running.
    share = share or 1 / (18 - batch_size)
    assert served[100:].count("backlog") / 400 == pytest.approx(share, abs=0.03)


def test_a_full_queue_sheds_background_work_first():
    harness = Harness(1, max_running=1, requests=2)
    harness.submit(("running", 100))
    background = harness.submit(("row", 100), priority=Priority.BACKGROUND)
    people = [harness.submit((number, 100)) for number in range(2)]
    assert (background.refusal, list(harness.scheduler.queued)) == (QueueRefusal.QUEUE_FULL, people)


@pytest.mark.parametrize("key_name", ["flood", "other"])
@pytest.mark.parametrize(("higher", "lower"), list(combinations(Priority, 2)))
def test_a_full_queue_never_sheds_a_higher_priority_for_a_lower_one(higher, lower, key_name):
    for waiting, arriving in ((higher, lower), (lower, higher)):
        harness = Harness(1, max_running=1, requests=3)
        harness.submit(("running", 100))
        tickets = [harness.submit((n, 100), priority=waiting, key_name="flood") for n in range(3)]
        tickets.append(harness.submit(("new", 100), priority=arriving, key_name=key_name))
        assert [ticket.priority for ticket in tickets if ticket.refusal] == [lower]


def test_a_new_worker_does_not_time_out_background_work_that_is_moving():
    harness = Harness(1, max_running=1, wait_seconds=10)
    added = Worker("added", max_running=1)
    options = {"priority": Priority.BACKGROUND, "candidates": lambda: (added, *harness.workers)}
    rows = [harness.submit((number, 100), **options) for number in range(6)]
    for row in rows[:2]:
        harness.finish(row, after=8)
    harness.scheduler.add(WorkerLoad(added))
    harness.scheduler.offer_new_workers(harness.now)
    harness.wait(0)
    assert [row.refusal for row in rows] == [None] * 6


def test_a_pass_asks_full_workers_no_more_often_for_many_keys_than_for_one(monkeypatch):
    def questions(keys):
        harness, asked = Harness(4, max_running=1), []
        for number in range(4 + keys):
            ticket = Ticket(prompt_of((number, 600)), harness.workers, key_name=str(number))
            harness.scheduler.submit(ticket, harness.now)
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "seconds_until_place", lambda *a: asked.append(a) or ask(*a))
            harness.wait(harness.scheduler.limits.overdue_seconds)
        return len(asked)

    ask = dispatch.seconds_until_place
    assert questions(keys=100) == questions(keys=1) > 0


def test_background_work_times_out_only_when_none_of_it_starts():
    harness = Harness(1, max_running=1, wait_seconds=10)
    rows = [harness.submit((number, 100), priority=Priority.BACKGROUND) for number in range(6)]
    for row in rows[:4]:
        harness.finish(row, after=8)
    assert (bool(rows[4].lease), rows[5].refusal) == (True, None)
    harness.wait(10)
    assert rows[5].refusal is QueueRefusal.QUEUE_TIMEOUT


clients = st.tuples(
    st.sampled_from(Priority),
    st.sampled_from("abc"),
    st.sets(st.integers(0, 2), min_size=1).map(sorted).map(tuple),
    st.sampled_from([20, 400, 1000, 9000, 20_000]),
    st.integers(1, 8),
)


@settings(max_examples=25)
@example([(Priority.HIGH, "a", (0,), 20, 3), (Priority.BACKGROUND, "a", (0,), 9000, 1)], 4.0)
@given(st.lists(clients, min_size=2, max_size=6), st.sampled_from([0.3, 4.0]))
def test_a_request_waits_at_most_one_limit_for_itself_and_for_each_older_one_of_its_lane(
    clients, run_seconds
):
    """Each client keeps some requests in flight, and the engines are slower than predicted."""
    harness, names, ends, deadlines = Harness(3, wait_seconds=30), count(), [], {}
    limit_seconds = harness.scheduler.limits.overdue_seconds
    for load in harness.loads:
        harness.poll(harness.loads.index(load), kv_tokens=30_000)

    def lane_of(ticket):
        return ticket.priority, ticket.key_name, ticket.workers

    def submit(client):
        priority, key_name, numbers, tokens, _ = client
        workers = tuple(harness.workers[number] for number in numbers)
        older = sum(lane_of(t) == (priority, key_name, workers) for t in harness.scheduler.queued)
        prompt = next(names) % 50, tokens
        ticket = harness.submit(prompt, workers=workers, priority=priority, key_name=key_name)
        # Background lanes take turns at the places that background work may use.
        place_seconds = len(clients) * run_seconds if priority is Priority.BACKGROUND else 0
        wait_seconds = (older + 1) * (limit_seconds + place_seconds + 0.002)
        deadlines[ticket] = harness.now + wait_seconds, client

    for client in clients:
        for _ in range(client[-1]):
            submit(client)
    for _ in range(300):
        next_call = harness.wait(0)
        for ticket, (deadline, client) in list(deadlines.items()):
            assert (ticket.refusal, harness.now <= deadline) == (None, True)
            if ticket.lease:
                del deadlines[ticket]
                heapq.heappush(ends, (harness.now + run_seconds, next(names), ticket, client))
        if not ends or next_call < ends[0][0]:
            harness.now = next_call
            continue
        harness.now, _, ticket, client = heapq.heappop(ends)
        harness.finish(ticket, after=0)
        submit(client)
