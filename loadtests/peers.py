"""Compares kvgate with other routers, over real sockets, on simulated engines."""

import argparse
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from statistics import fmean

import uvloop
from rich.console import Console

from engines.errors import SetupError
from loadtests import comparison, report, routers
from loadtests.engine.batching import Card
from loadtests.engine.kv_events import publishing
from loadtests.engine.server import Engine, Options
from loadtests.replay import Client, Run, replay
from loadtests.traces import named
from loadtests.workloads import Conversation, Shape

CARD = Card(block_tokens=64)
WORKLOADS = ["chat", "agents", "busy-agents", "documents", "light-chat", "chat-and-batch"]
# If the engines lose more than this share of a run's time, its figures depend on this machine.
MAX_LATE_SHARE = 0.03


class EnginesRanLate(Exception):
    pass


async def measure(
    router: str, conversations: list[Conversation], speed: float, args: argparse.Namespace
) -> Run:
    options = Options(
        card=CARD,
        speed=speed,
        max_model_len=1 << 20,
        tokens_per_event=16,
        remembered_requests=0,
    )
    engines = [Engine(options) for _ in range(args.engines)]
    async with AsyncExitStack() as stack:
        endpoints = []
        if routers.follows_kv_events(router):
            endpoints = [stack.enter_context(publishing(engine)) for engine in engines]
        urls = await stack.enter_async_context(routers.listening(engines))
        command = routers.command(router, urls, routers.KvEvents(endpoints, CARD.block_tokens))
        running = await stack.enter_async_context(routers.started(command))
        client = Client(running.url, routers.KEY, stream=not args.no_stream)
        await stack.enter_async_context(aclosing(client))
        client.model = routers.MODEL
        advance = stack.enter_context(report.progress(router, conversations))
        run = await replay(conversations, client.send, speed, advance)
    late_share = fmean(engine.core.late_seconds for engine in engines) * speed / run.seconds
    if late_share > MAX_LATE_SHARE:
        raise EnginesRanLate(f"With {router}, the engines ran {late_share:.0%} late.")
    return run


def measure_all(conversations: list[Conversation], args: argparse.Namespace) -> dict[str, Run]:
    """Measure every router at one speed, which is halved until this machine keeps up."""
    speed = args.speed
    while True:
        try:
            return {
                name: uvloop.run(measure(name, conversations, speed, args)) for name in args.routers
            }
        except EnginesRanLate as late:
            if speed <= 1:
                raise SetupError(str(late), "Stop other programs, or lower --engines.") from None
            speed = max(1, speed / 2)
            print(f"{late} Starting the workload again at --speed {speed:g}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    routers.add_option(parser)
    parser.add_argument("--engines", type=int, default=4)
    parser.add_argument("--speed", type=float, default=8, help="simulated seconds in a second")
    parser.add_argument("--seconds", type=float, default=100)
    parser.add_argument("--rate", type=float, default=Shape.rate)
    parser.add_argument("--skip", type=int, default=0, help="requests at the start of a trace")
    parser.add_argument("--no-stream", action="store_true")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.plot:
        report.require_plotting()
    shape = Shape(args.seconds, args.rate, skip=args.skip)
    workloads = {Path(name).stem: named(name, shape) for name in args.workloads}

    results = {}
    for workload, conversations in workloads.items():
        results[workload] = report.summarize(measure_all(conversations, args))
        Console().print(report.table(results[workload], f"{workload}, simulated"))
    caption = f"{args.engines} simulated engines: an 8B model on an H100"
    comparison.show(results, caption, args.plot)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        raise SystemExit(str(error)) from None
