"""Background work fills an idle worker, and keeps room on it for others."""

import pytest

from engines.vllm.metrics import EngineMetrics
from gateway.priority import Priority
from gateway.scheduler.limits import FIRST_BACKGROUND_REQUESTS
from gateway.scheduler.long_steps import SPACING_FACTOR
from tests.gateway.scheduler.harness import Harness


def fill(harness, tokens, **gauges):
    """Submit a batch, and let an engine that keeps up with it run for a while."""
    options = {"priority": Priority.BACKGROUND, "streamed": False}
    rows = [harness.submit((number, tokens), **options) for number in range(100)]
    for _ in range(20):
        harness.poll(running=len(harness.loads[0].leases), **gauges)
        for _ in range(20):
            harness.wait(0.01)
    return [row for row in rows if row.lease]


def test_an_engine_of_unknown_size_is_not_flooded():
    harness = Harness(1)
    for number in range(100):
        harness.submit((number, 20), priority=Priority.BACKGROUND, streamed=False)
    for _ in range(3):
        harness.poll(running=0)
    assert len(harness.loads[0].leases) == FIRST_BACKGROUND_REQUESTS


def test_background_work_leaves_room_in_the_batch():
    harness = Harness(1, max_running=32)
    assert len(fill(harness, 20)) == 28
    assert all(harness.submit((("chat", number), 20)).lease for number in range(4))


def test_background_work_leaves_room_in_the_kv_cache():
    harness = Harness(1)
    harness.poll(kv_tokens=80_000, running=100)
    harness.poll(kv_tokens=80_000)
    rows = [harness.submit((n, 1000), priority=Priority.BACKGROUND) for n in range(100)]
    for row in rows:
        if row.lease:
            harness.first_token(row, after=0.02)
    assert len(harness.loads[0].leases) == 70
    assert harness.submit(("chat", 9000)).lease


def test_beside_a_running_chat_background_prefills_get_a_share_of_the_time():
    harness = Harness(1)
    harness.first_token(chat := harness.submit(("chat", 100)))
    rows = [harness.submit((n, 4000), priority=Priority.BACKGROUND) for n in range(3)]
    harness.first_token(rows[0])
    harness.wait(harness.wait(0) - harness.now + 1e-9)
    first, second = rows[0].lease, rows[1].lease
    assert first.prefill.expected_seconds / (second.began - first.began) == pytest.approx(0.3)
    harness.first_token(rows[1])
    assert not rows[2].lease
    harness.scheduler.withdraw(chat, harness.now)
    harness.wait(0)
    assert rows[2].lease


def test_overdue_background_work_does_not_take_the_room_that_it_must_leave():
    harness = Harness(1, max_running=8)
    fill(harness, 20)
    for _ in range(3):
        harness.wait(harness.scheduler.limits.overdue_seconds)
    assert len(harness.loads[0].leases) == 7


def test_a_batch_with_one_long_prefix_does_not_leave_a_worker_idle():
    harness = Harness(2)
    for number in range(100):
        pieces = ("system", 20_000), (number, 20)
        harness.submit(*pieces, priority=Priority.BACKGROUND, streamed=False)
    assert all(load.leases for load in harness.loads)


def test_background_work_leaves_room_in_a_batch_whose_size_is_measured():
    harness = Harness(1)
    for _ in range(2):
        harness.poll(running=4, waiting=3)
    rows = [harness.submit((n, 20), priority=Priority.BACKGROUND) for n in range(20)]
    assert sum(bool(row.lease) for row in rows) == 5
    assert harness.submit(("chat", 20)).lease


def test_where_chats_are_expected_a_long_step_spaces_background_requests():
    harness = Harness(1)
    [load] = harness.loads

    def read(tokens_done, **gauges):
        harness.now += 1
        load.observe(EngineMetrics(engines=1, tokens_done=tokens_done, **gauges), harness.now)
        harness.wait(0)

    harness.finish(harness.submit(("a long chat", 10), streamed=False), after=100)
    read(1)
    options = {"priority": Priority.BACKGROUND, "streamed": False}
    first_rows = [harness.submit((number, 20), **options) for number in range(4)]
    read(1)
    rows = [harness.submit((number, 20), **options) for number in range(4, 12)]
    for _ in range(2):
        read(1)
    assert load.leases == {row.lease for row in first_rows}
    read(2, running=4, first_tokens=4)
    for _ in range(300):
        harness.wait(0.01)
    assert rows[1].lease.began - rows[0].lease.began == pytest.approx(SPACING_FACTOR, abs=0.02)

    for tokens_done in range(3, 300):
        read(tokens_done, running=len(load.leases), first_tokens=4)
    assert load.long_steps.spacing_seconds < 0.01
