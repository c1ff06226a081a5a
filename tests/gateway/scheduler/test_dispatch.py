"""How much work one pass over the queue does. The tests count calls, and time nothing."""

from unittest.mock import patch

import pytest

from gateway.routing_logic import RoutingLogic
from gateway.scheduler.dispatch import KEEP_SECONDS, MAX_HELD, MAX_PRICED
from gateway.scheduler.offer import Offer
from tests.gateway.scheduler.harness import Harness

DOCUMENT = ("document", 100_000)


def waiting_for_the_first_worker(workers, requests):
    """Keep the first worker busy, and queue requests whose document only that worker has."""
    harness = Harness(workers)
    first = harness.workers[:1]
    harness.finish(harness.submit(DOCUMENT, workers=first))
    running = harness.submit(("other", 20_000), workers=first)
    held = [harness.submit(DOCUMENT, (number, 600)) for number in range(requests)]
    assert list(harness.scheduler.queued) == held
    return harness, running, held


def test_a_pass_prices_a_bounded_number_of_requests_and_workers():
    harness, _, _ = waiting_for_the_first_worker(64, 40)
    with patch.object(Offer, "of", wraps=Offer.of) as offers:
        harness.wait(0.1)
        assert offers.call_count == MAX_HELD * (MAX_PRICED + 1)
        assert harness.wait(KEEP_SECONDS / 2) == pytest.approx(harness.now + KEEP_SECONDS / 2)
        assert offers.call_count == MAX_HELD * (MAX_PRICED + 1)


@pytest.mark.parametrize("turns", [4, 12])
def test_requests_do_not_wait_for_long_beside_an_idle_worker(turns):
    harness = Harness(2, max_running=2)
    first, documents = harness.workers[:1], [(number, 20_000) for number in range(turns)]
    for document in documents:
        harness.finish(harness.submit(document, workers=first))
    for name in "ab":
        harness.first_token(harness.submit((name, 100), workers=first))
    held = [harness.submit(document, ("question", 100)) for document in documents]
    harness.finish(harness.submit(("fresh", 2000)))
    began = harness.now
    while harness.scheduler.queued:
        harness.now = harness.wait(0)
        for ticket in held:
            if ticket.lease:
                harness.finish(ticket)
    assert harness.now - began < harness.scheduler.limits.overdue_seconds / 2


@pytest.mark.parametrize("logic", [RoutingLogic.LEASTREQUESTS, RoutingLogic.SESSION])
def test_a_plain_policy_holds_nothing_once_a_slow_wake_is_over(logic):
    harness = Harness(1, logic, max_running=1)
    harness.workers[0].accepts_requests = False
    session = "ann" if logic is RoutingLogic.SESSION else None
    tickets = [harness.submit((number, 100), session=session) for number in range(6)]
    harness.workers[0].accepts_requests = True
    harness.wait(harness.scheduler.limits.overdue_seconds)
    assert all(ticket.lease for ticket in tickets)


def test_a_request_that_chose_to_wait_starts_as_soon_as_its_worker_is_free():
    harness, running, [held] = waiting_for_the_first_worker(2, 1)
    harness.first_token(running, after=0)
    assert held.lease.load is harness.loads[0]


def test_a_request_that_chose_to_wait_moves_as_soon_as_its_worker_takes_no_requests():
    harness, _, [held] = waiting_for_the_first_worker(2, 1)
    harness.workers[0].accepts_requests = False
    harness.wait(0)
    assert held.lease.load is harness.loads[1]


def test_an_engine_that_has_stalled_is_asked_about_ever_more_rarely():
    harness = Harness(1, max_running=1)
    harness.submit(("stalled", 100))
    harness.submit(("held", 100))
    passes, until = 0, harness.now + 20
    while harness.now < until:
        harness.now, passes = harness.wait(0), passes + 1
    assert passes < 100


def test_a_chat_keeps_away_from_the_rank_that_gets_the_long_prefills():
    harness = Harness(2)
    for_documents, for_chats = ((worker,) for worker in harness.workers)
    for number in range(6):
        chat = harness.submit(("chat", 20), (number, 20), workers=for_chats)
        harness.finish(harness.submit((number, 40_000), workers=for_documents))
        harness.finish(chat)
    harness.first_token(harness.submit(("running chat", 20), workers=for_chats))
    assert harness.submit(("new chat", 20)).lease.worker in for_chats


def test_a_newcomer_does_not_take_the_place_that_was_just_freed_for_the_queue():
    harness = Harness(1, max_running=1)
    running, queued = harness.submit((1, 20)), harness.submit((2, 20))
    harness.scheduler.withdraw(running, harness.now)
    newcomer = harness.submit((3, 20))
    assert (bool(queued.lease), newcomer.lease) == (True, None)
