"""`kvgate batch` against sending the same file in its order, round robin, on simulated engines."""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import aclosing
from pathlib import Path
from random import Random

import uvloop

from loadtests import routers
from loadtests.engine.server import Engine, Options
from loadtests.peers import CARD
from loadtests.replay import Client, replay
from loadtests.workloads import Call, Message

SPEED = 6


def _questions(documents: int, each: int, tokens: int) -> list[Call]:
    pairs = [(document, question) for document in range(documents) for question in range(each)]
    Random(0).shuffle(pairs)
    messages = (Message("user", ((pair[0], tokens), (pair, 40))) for pair in pairs)
    return [Call(0, (message,), 32, routers.MODEL) for message in messages]


def _engines(count: int) -> list[Engine]:
    options = Options(card=CARD, speed=SPEED, tokens_per_event=32, remembered_requests=0)
    return [Engine(options) for _ in range(count)]


async def _in_order(calls: list[Call], engines: list[Engine]) -> float:
    async with (
        routers.in_front_of(engines, "round robin") as router,
        aclosing(Client(router.url, routers.KEY, stream=False)) as client,
    ):
        lanes = 256 * len(engines)
        run = await replay([calls[lane::lanes] for lane in range(lanes)], client.send, SPEED)
    assert not any(result.failure for result in run.results)
    return run.seconds


async def _batched(calls: list[Call], engines: list[Engine]) -> float:
    """The whole command's time, with its own start and its reading of the file."""
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"messages": [call.messages[0].render()]}) for call in calls)
        Path(folder, "in.jsonl").write_text("\n".join(lines))
        async with routers.in_front_of(engines, "kvgate") as router:
            command = ["-m", "gateway", "batch", "--url", router.url, "--max-tokens", "32"]
            files = ["-i", f"{folder}/in.jsonl", "-o", f"{folder}/out.jsonl"]
            began = time.monotonic()
            process = await asyncio.create_subprocess_exec(sys.executable, *command, *files)
            assert await process.wait() == 0
            return (time.monotonic() - began) * SPEED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=4)
    parser.add_argument("--documents", type=int, default=200)
    parser.add_argument("--questions", type=int, default=8, help="on each document")
    parser.add_argument("--tokens", type=int, default=12_000, help="in each document")
    args = parser.parse_args()
    calls = _questions(args.documents, args.questions, args.tokens)
    for name, way in (("in order, round robin", _in_order), ("kvgate batch", _batched)):
        engines = _engines(args.engines)
        seconds = uvloop.run(way(calls, engines))
        batchers = [engine.core.batcher for engine in engines]
        cached = sum(b.cached_tokens for b in batchers) / sum(b.prompt_tokens for b in batchers)
        print(f"{name}: {seconds:.0f} simulated seconds, {cached:.0%} of prompt tokens cached")


if __name__ == "__main__":
    main()
