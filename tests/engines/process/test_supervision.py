import os
import sys
from pathlib import Path

import psutil
from hypothesis import given
from hypothesis import strategies as st

from engines.process import backoff, log_capture, tree
from engines.process.backoff import RestartBackoff
from engines.process.log_capture import LogCapture
from engines.process.tree import is_alive
from engines.vllm.metrics import EngineMetrics
from engines.workers.watchdog import Verdict, Watchdog
from tests.support.cluster import until

ESCAPING_CHILD = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
print(os.getpid(), flush=True)
time.sleep(60)
"""


async def test_a_stubborn_process_and_its_daemon_are_both_ended(monkeypatch):
    monkeypatch.setattr(tree, "STOP_GRACE_SECONDS", 0.1)
    lines = []
    command = [sys.executable, "-c", ESCAPING_CHILD]
    async with tree.run_process(command, os.environ, LogCapture(Path("log"), {}), lines.append):
        await until(lambda: len(lines) == 2)
        processes = [psutil.Process(int(line)) for line in lines]
    assert not any(map(is_alive, processes))


@given(st.lists(st.integers(0, 60), max_size=5))
def test_a_secret_is_redacted_however_the_output_is_cut(cuts):
    written = b"\x1b[1mconfig: key=AKIA-SECRET-1\x1b[0m\r50%\r100%\nend"
    kept = LogCapture(Path("log"), {"AWS_SECRET_ACCESS_KEY": "AKIA-SECRET-1", "MAX_TOKEN": "1"})
    edges = [0, *sorted(cuts), len(written)]
    for piece in filter(None, map(lambda a, b: written[a:b], edges, edges[1:])):
        kept.feed(piece)
    kept.feed(b"")
    assert list(kept.tail) == ["config: key=[redacted]", "50%", "100%", "end"]
    assert "AKIA" not in Path("log").read_text()


def test_a_log_is_private_and_bounded_and_a_full_disk_loses_no_tail(monkeypatch):
    monkeypatch.setattr(log_capture, "MAX_FILE_BYTES", 100)
    for kept in (LogCapture(Path("a.log"), {}), LogCapture(Path("missing/a.log"), {})):
        for number in range(205):
            kept.feed(b"line %d\n" % number)
        assert kept.tail[-1] == "line 204"
    files = list(Path().glob("a.log*"))
    assert [(f.stat().st_size < 120, f.stat().st_mode & 0o777) for f in files] == [
        (True, 0o600)
    ] * 2


def test_restarts_back_off_until_a_worker_has_been_stable():
    policy = RestartBackoff()
    assert [policy.after_serving(1) for _ in range(9)] == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert policy.after_serving(backoff.STABLE_SECONDS) == 0.5


@given(st.booleans(), st.integers(1, 3))
def test_failed_starts_always_come_to_an_end(has_served, attempts):
    policy = RestartBackoff()
    if has_served:
        policy.after_serving(1)
    delays = [policy.after_failed_start(attempts) for _ in range(20)]
    assert delays.index(None) + 1 == (backoff.ATTEMPTS_AFTER_SERVING if has_served else attempts)


@given(st.lists(st.tuples(st.integers(0, 50), st.booleans(), st.booleans(), st.booleans())))
def test_hung_means_exactly_that_work_was_owed_for_the_whole_timeout(steps):
    watchdog, now, progress = Watchdog(80), 0, 0
    watchdog.observe(now, progress, busy=False, left_owing=False)
    owed = []  # when work was seen to be owed, since the last progress
    for elapsed, advanced, busy, left in steps:
        now, progress = now + elapsed, progress + advanced
        owed = [] if advanced else owed
        owed += [now] if busy or (left and not advanced) else []
        verdict = watchdog.observe(now, progress, busy=busy, left_owing=left)
        assert (verdict is Verdict.HUNG) == bool(owed and now - owed[0] >= 80)
        assert (verdict is Verdict.FINE) == (not owed or now - owed[0] < 10)


def test_stats_are_read_from_vllms_page():
    page = """# HELP vllm:num_requests_running Number of requests.
process_start_time_seconds 1.79818209298e+09
vllm:num_requests_running{engine="0",model_name="a} b"} 2.0
vllm:num_requests_running{engine="1",model_name="a} b"} 3.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="0"} NaN
vllm:generation_tokens_total{engine="0"} 8.0
vllm:cache_config_info{block_size="128",kv_cache_size_tokens="None",num_gpu_blocks="91"} 1.0
"""
    assert EngineMetrics.parse(page) == EngineMetrics(
        1798182092.98, engines=2, running=5, tokens_done=8, kv_tokens=11648, block_tokens=128
    )


@given(st.text(), st.sampled_from(["1e999", "-1", "x", "1e300"]))
def test_a_strange_page_reports_nothing(noise, value):
    assert EngineMetrics.parse(f"{noise}\nvllm:num_requests_running {value}\n") == EngineMetrics()
