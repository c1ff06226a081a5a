"""Compares the TTFT of kvgate and other routers, over real sockets, on simulated engines."""

import argparse
from contextlib import aclosing
from pathlib import Path

import uvloop
from rich.console import Console

from loadtests import report, routers
from loadtests.engine.batching import Card
from loadtests.engine.server import Engine, Options
from loadtests.replay import Client, Run, replay
from loadtests.workloads import Conversation, Shape, named

CARD = Card(block_tokens=64)


async def _measure(router: str, conversations: list[Conversation], args: argparse.Namespace) -> Run:
    options = Options(
        card=CARD,
        speed=args.speed,
        max_model_len=1 << 20,
        tokens_per_event=16,
        remembered_requests=0,
    )
    async with (
        routers.in_front_of([Engine(options) for _ in range(args.engines)], router) as running,
        aclosing(Client(running.url, routers.KEY, stream=not args.no_stream)) as client,
    ):
        client.model = routers.MODEL
        with report.progress(router, conversations) as advance:
            return await replay(conversations, client.send, args.speed, advance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["chat", "agents", "documents"])
    parser.add_argument("--routers", default="kvgate,vllm-router,smg", help="also: round robin")
    parser.add_argument("--engines", type=int, default=4)
    parser.add_argument("--speed", type=float, default=8, help="simulated seconds in a second")
    parser.add_argument("--seconds", type=float, default=100)
    parser.add_argument("--rate", type=float, default=Shape.rate)
    parser.add_argument("--skip", type=int, default=0, help="requests at the start of a trace")
    parser.add_argument("--no-stream", action="store_true")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    runs: dict[str, dict[str, Run]] = {}
    for workload in args.workloads:
        conversations = named(workload, Shape(args.seconds, args.rate, skip=args.skip))
        runs[workload] = {
            router: uvloop.run(_measure(router, conversations, args))
            for router in args.routers.split(",")
        }
        Console().print(report.table(report.summarize(runs[workload]), f"{workload}, simulated"))
    if args.plot:
        report.plot(runs, f"{args.engines} simulated engines: an 8B model on an H100", args.plot)


if __name__ == "__main__":
    main()
