"""The `kvgate status` command."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from engines.errors import SetupError
from gateway.cli.common_options import JsonOption, UrlOption
from gateway.tools.client import GatewayClient
from gateway.tools.terminal import duration, table, text

RECENT_SHOWN = 10
_BARS = "▁▂▃▄▅▆▇█"
_SPARK_SAMPLES = 50


def status(
    url: UrlOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the workers, the cache's effect, and recent requests."""
    client = GatewayClient.find(url)
    report = client.call("GET", "/status")
    with suppress(KeyboardInterrupt):
        if as_json:
            print(json.dumps(report, indent=None if watch else 2), flush=True)
            while watch:
                time.sleep(1)
                print(json.dumps(client.call("GET", "/status")), flush=True)
        elif watch and Console().is_terminal:
            with Live(_render(report), auto_refresh=False) as live:
                while True:
                    time.sleep(1)
                    live.update(_poll(client), refresh=True)
        else:
            Console().print(_render(report))
            while watch:
                time.sleep(1)
                Console().print(_poll(client))


def _poll(client: GatewayClient) -> RenderableType:
    try:
        return _render(client.call("GET", "/status"))
    except SetupError as error:
        return text(error.cause, "red")


def _render(report: dict[str, Any]) -> Group:
    history = report["history"][-_SPARK_SAMPLES:]
    total_tokens = sum(report["tokens"].values())
    shares = ", ".join(f"{source} {n / total_tokens:.0%}" for source, n in report["tokens"].items())
    ttfts = [sample["ttft_p50"] for sample in history]
    median = duration(report["ttft"]["p50"]) if report.get("ttft") else "none"
    queue = [sample["queued"] for sample in history]
    return Group(
        *(text(problem, "red") for problem in report["problems"]),
        text(f"Prompt tokens, last 5 minutes: {shares or 'none'}"),
        text(f"Median TTFT: {median:>9} {_sparkline(ttfts)}"),
        text(f"Queue: {report['queued']:>15} {_sparkline(queue)}"),
        *_priority_lines(report.get("priorities", {})),
        Text(),
        table(
            ("worker", "state", "GPU", "requests", "KV", "tiers"),
            map(_worker_row, report["workers"]),
        ),
        *_failure_lines(report["workers"]),
        Text(),
        table(
            ("time", "code", "worker", "why", "in", "cached", "out", "queue", "TTFT", "total"),
            map(_request_row, report["recent"][:RECENT_SHOWN]),
        ),
    )


def _priority_lines(priorities: dict[str, Any]) -> Iterator[Text]:
    for priority, queue in priorities.items():
        if queue["queued"] or queue["mean_wait_seconds"]:
            mean_wait = duration(queue["mean_wait_seconds"]) or "none"
            yield text(f"  {priority}: {queue['queued']} waiting, recent mean wait {mean_wait}")


def _failure_lines(workers: list[dict[str, Any]]) -> Iterator[Text]:
    for worker in workers:
        if failure := worker.get("last_failure"):
            moment = time.strftime("%b %d at %H:%M:%S", time.localtime(failure["time"]))
            count = f"{worker['restarts']} restart(s) so far"
            yield text(
                f"{worker['engine_id']} last failed on {moment} ({count}): {failure['cause']}"
            )


def _worker_row(worker: dict[str, Any]) -> tuple[object, ...]:
    cache = worker["cache"]
    if worker["gpus"] is None:
        device = "attached"
    elif worker["gpus"]:
        device = ",".join(worker["gpus"])
    else:
        device = "CPU"
    return (
        worker["engine_id"],
        f"{worker.get('label', worker['state'])} {worker['detail']}".strip(),
        device,
        worker["load"],
        f"{worker['engine_load']['kv_usage']:.0%}",
        f"{'+'.join(cache['tiers'])} {cache['state']}" if cache else "",
    )


def _request_row(request: dict[str, Any]) -> tuple[object, ...]:
    return (
        time.strftime("%H:%M:%S", time.localtime(request["time"])),
        request["status"],
        request["worker"],
        request["error"] or request["reason"],
        *(request[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")),
        duration(request["queue"]),
        duration(request["first_token"]) if request["streamed"] else "",
        duration(request["total"]),
    )


def _sparkline(values: list[float | None]) -> str:
    """Return one bar for each value, scaled to the largest, and a blank for each None."""
    peak = max((value for value in values if value), default=1)
    return "".join(" " if value is None else _BARS[round(7 * value / peak)] for value in values)
