import argparse
import asyncio
import math
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path

import aiohttp
import msgspec
import pytest
import zmq.asyncio

from engines.errors import SetupError
from engines.paths import data_home
from loadtests import comparison, peers, routers
from loadtests.engine.batching import Batcher, Card
from loadtests.engine.kv_events import publishing
from loadtests.engine.server import Engine, Options
from loadtests.replay import Result, Run
from loadtests.report import Summary
from loadtests.workloads import Call, Message, text

BLOCK_TOKENS = 16


class Subscriber:
    """Mirrors an engine's prefix cache from its KV events alone, as a router does."""

    def __init__(self):
        self.prefixes, self.message_numbers = {}, []

    async def follow(self, socket):
        while await socket.poll(200):
            _topic, number, payload = await socket.recv_multipart()
            self.message_numbers.append(int.from_bytes(number, "big"))
            _time, events, _rank = msgspec.msgpack.decode(payload)
            for event in events:
                self.apply(event)

    def apply(self, event):
        if event["type"] == "BlockRemoved":
            for block_hash in event["block_hashes"]:
                del self.prefixes[block_hash]
            return
        parent, size = event["parent_block_hash"], event["block_size"]
        before = [] if parent is None else self.prefixes[parent]
        for count, block_hash in enumerate(event["block_hashes"], 1):
            self.prefixes[block_hash] = before + event["token_ids"][: count * size]

    def cached_tokens(self, ids):
        return max([0] + [len(p) for p in self.prefixes.values() if p == ids[: len(p)]])


async def test_kv_events_and_rendered_tokens_predict_every_cache_hit():
    engine = Engine(Options(card=Card(kv_tokens=640, block_tokens=BLOCK_TOKENS), speed=50))
    subscriber, predicted, reported = Subscriber(), [], []
    with (
        publishing(engine) as endpoint,
        zmq.asyncio.Context() as context,
        context.socket(zmq.SUB) as socket,
        socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as handshakes,
    ):
        socket.subscribe(b"")
        socket.connect(endpoint)
        await handshakes.recv_multipart()
        await asyncio.sleep(0.2)
        async with routers.listening([engine]) as [url], aiohttp.ClientSession(url) as session:

            async def post(path, body):
                async with session.post(f"/v1/chat/completions{path}", json=body) as reply:
                    return await reply.json()

            for turn, document in enumerate("aabacdab"):
                content = text(document, 200) + text(turn, 40)
                body = {"messages": [{"role": "user", "content": content}]}
                ids = (await post("/render", body))["token_ids"]
                predicted.append(subscriber.cached_tokens(ids))
                reported.append(Result.of(await post("", body)).cached_tokens)
                await subscriber.follow(socket)
    assert predicted == reported
    # The second `a` is a hit, and the last `b` has been evicted.
    assert (reported[1], reported[-1]) == (192, 0)
    assert subscriber.message_numbers == list(range(len(subscriber.message_numbers)))


def summary(first_token, end, failures=0):
    return Summary.of(Run([Result(first_token, end), *[Result(failure="HTTP 503")] * failures], 60))


def test_each_figure_is_compared_with_the_peer_that_is_best_at_it():
    silent = Summary.of(Run([Result(failure="HTTP 500")], 60))
    assert math.isnan(silent.ttft.mean)
    summaries = {"x": silent, "kvgate": summary(1, 9), "a": summary(2, 8), "b": summary(4, 6, 3)}
    compared = {each.figure: each for each in comparison.compare({"chat": summaries})}
    ttft, end = compared["mean TTFT"], compared["mean end to end"]
    assert (ttft.best_peer, ttft.ratio, ttft.peer_failures) == ("a", 0.5, 0)
    assert (end.best_peer, end.ratio, end.peer_failures) == ("b", 1.5, 3)
    assert "batch job" not in compared


def test_a_batch_jobs_time_is_compared_if_there_is_one():
    summaries = {
        name: replace(summary(1, 2), batch_seconds=seconds)
        for name, seconds in (("kvgate", 30), ("a", 20))
    }
    [job] = [each for each in comparison.compare({"w": summaries}) if each.figure == "batch job"]
    assert job.ratio == 1.5


@pytest.mark.parametrize(
    ("listed", "message"),
    [("kvgate,nginx", "'nginx' is not one of"), ("smg", "make .tools/bin/smg")],
)
def test_a_router_that_cannot_run_is_refused_before_anything_starts(listed, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    parser = argparse.ArgumentParser(exit_on_error=False)
    routers.add_option(parser)
    with pytest.raises(argparse.ArgumentError, match=message):
        parser.parse_args(["--routers", listed])


async def test_a_router_that_listens_and_never_answers_does_not_start(monkeypatch):
    monkeypatch.setattr(routers, "START_SECONDS", 1)
    code = "import signal, socket; s = socket.create_server(('127.0.0.1', {port})); signal.pause()"
    with pytest.raises(SetupError, match="did not start"):
        async with asyncio.timeout(30), routers.started(shlex.join([sys.executable, "-c", code])):
            pass


def test_the_benchmark_ends_with_a_comparison_and_its_plot(monkeypatch, capsys):
    flags = ["--seconds", "1", "--routers", "kvgate,round robin", "--plot", "ratios.png"]
    monkeypatch.setattr("sys.argv", ["peers", "documents", *flags])
    # The other tests may keep the machine busy.
    monkeypatch.setattr(peers, "MAX_LATE_SHARE", math.inf)
    peers.main()
    assert "round robin" in capsys.readouterr().out.partition("best peer")[2]
    assert Path("ratios.png").read_bytes().startswith(b"\x89PNG")
    assert not data_home().exists()


def test_engines_that_fall_behind_are_slowed_down_and_never_reported(monkeypatch, capsys):
    def slow_step(batcher, step=Batcher.step):
        time.sleep(0.1)
        return step(batcher)

    monkeypatch.setattr(Batcher, "step", slow_step)
    call = Call(0, (Message.of("user", 0, 10),), 5)
    args = argparse.Namespace(routers=["kvgate"], speed=2, engines=1, no_stream=False)
    with pytest.raises(SetupError, match=r"ran .* late"):
        peers.measure_all([[call]], args)
    assert "again at --speed 1." in capsys.readouterr().out
