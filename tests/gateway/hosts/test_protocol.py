"""Reports arrive whole, however the network cuts them, and mean the same on any clock."""

import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.cache.remote_tier import TierReport
from engines.lifecycle.worker import Timeouts, Worker
from engines.tasks import now
from engines.vllm.endpoint import Endpoint
from gateway.hosts.host import Host
from gateway.hosts.protocol import (
    MAX_REPORT_BYTES,
    Demand,
    Hello,
    Report,
    ReportReader,
    Waiting,
    framed,
)
from gateway.join.fronts import Fronts

REPORTS = st.builds(
    Report,
    workers=st.dictionaries(st.sampled_from("012"), st.none()),
    tiers=st.just({}),
    problems=st.lists(st.text(max_size=20), max_size=3),
    is_leaving=st.booleans(),
    serial=st.integers(0, 2**40),
)


@given(st.lists(REPORTS, max_size=5), st.integers(1, 40))
def test_any_cutting_gives_the_same_reports(reports, size):
    stream, reader = b"".join(map(framed, reports)), ReportReader()
    pieces = (stream[start : start + size] for start in range(0, len(stream), size))
    assert [report for piece in pieces for report in reader.feed(piece)] == reports


@pytest.mark.parametrize(
    ("stream", "said"),
    [
        ((MAX_REPORT_BYTES + 1).to_bytes(4), "it is over"),
        (b"\0\0\0\1\xc1", "malformed"),
        (framed(Report({"a/b": None})), "regex"),
    ],
)
def test_what_is_no_report_is_refused(stream, said):
    with pytest.raises(ValueError, match=said):
        list(ReportReader().feed(stream))


@pytest.mark.parametrize("age_seconds", [40, math.inf])
async def test_a_tiers_last_hit_has_the_same_age_at_the_front(age_seconds):
    connector = msgspec.defstruct("Connector", ["last_shared_hit_at"])(1e9 - age_seconds)
    tier = TierReport(**dict.fromkeys(TierReport.__struct_fields__) | {"connector": connector})
    host, began = Host(Hello(format=1, name="a"), None, None, None), now()
    host.note_report(Report(tiers={"0": tier}, time=1e9))
    assert began - age_seconds <= tier.connector.last_shared_hit_at <= now() - age_seconds


async def test_a_waiting_request_has_the_same_age_at_the_host():
    fronts = Fronts(on_loss=lambda: None)
    fronts.worker_added(worker := Worker("sim-0", "sim-0", Endpoint(), Timeouts(1, 1)))
    demand = Demand(needs=[Waiting(["0"], 1e9 - 40, 5, is_background=False)], time=1e9)
    with fronts.following("front") as front:
        fronts.note_demand("front", Demand.model_validate_json(demand.model_dump_json()))
        [need] = fronts.needs()
    assert (need.workers, need.since) == ([worker], front.heard_at - 40)
