"""`kvgate status` and `kvgate reload`."""

import json
import time
from contextlib import suppress
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from engines.errors import SetupError
from gateway.cli.options import JsonOption, UrlOption
from gateway.tools.client import GatewayClient
from gateway.tools.terminal import duration, table, text

RECENT_SHOWN = 10
_SPARKS = " ▁▂▃▄▅▆▇█"
_SPARK_SAMPLES = 50


def status(
    url: UrlOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Go on, each second.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the workers, the cache's effect, and recent requests."""
    remote = GatewayClient.find(url)
    found = remote.call("GET", "/status")
    with suppress(KeyboardInterrupt):
        if as_json:
            print(json.dumps(found, indent=None if watch else 2), flush=True)
            while watch:
                time.sleep(1)
                print(json.dumps(remote.call("GET", "/status")), flush=True)
        elif watch and Console().is_terminal:
            with Live(_render(found), auto_refresh=False) as live:
                while True:
                    time.sleep(1)
                    live.update(_poll(remote), refresh=True)
        else:
            Console().print(_render(found))
            while watch:
                time.sleep(1)
                Console().print(_poll(remote))


def reload(url: UrlOption = None) -> None:
    """Have the gateway read its settings again. A bad file leaves the old ones in force."""
    result = GatewayClient.find(url).call("POST", "/reload")
    print("Reloaded.")
    if result["needs_restart"]:
        print(f"These change only with a restart: {', '.join(result['needs_restart'])}")


def _poll(remote: GatewayClient) -> RenderableType:
    try:
        return _render(remote.call("GET", "/status"))
    except SetupError as error:
        return text(error.cause, "red")


def _render(found: dict[str, Any]) -> Group:
    history, total = found["history"][-_SPARK_SAMPLES:], sum(found["tokens"].values())
    shares = ", ".join(f"{source} {n / total:.0%}" for source, n in found["tokens"].items())
    waits = [sample["ttft_p50"] for sample in history]
    latest = next((wait for wait in reversed(waits) if wait is not None), None)
    queue = [sample["queued"] for sample in history]
    return Group(
        *(text(problem, "red") for problem in found["problems"]),
        text(f"Prompt tokens, last 5 minutes: {shares or 'none'}"),
        text(f"Median TTFT: {duration(latest) or 'none':>9} {_sparkline(waits)}"),
        text(f"Queue: {found['queued']:>15} {_sparkline(queue)}"),
        Text(),
        table(
            ("worker", "state", "GPU", "requests", "KV", "tiers"), map(_worker, found["workers"])
        ),
        Text(),
        table(
            ("time", "status", "worker", "why", "cached", "queue", "TTFT", "total"),
            map(_request, found["recent"][:RECENT_SHOWN]),
        ),
    )


def _worker(worker: dict[str, Any]) -> tuple[object, ...]:
    cache, gpus = worker["cache"], worker["gpus"]
    return (
        worker["engine_id"],
        f"{worker['state']} {worker['detail']}".strip(),
        "attached" if gpus is None else ",".join(gpus) or "CPU",
        worker["load"],
        f"{worker['engine_load']['kv_usage']:.0%}",
        f"{'+'.join(cache['tiers'])} {cache['state']}" if cache else "",
    )


def _request(request: dict[str, Any]) -> tuple[object, ...]:
    reported = request["cached_tokens"] is not None
    return (
        time.strftime("%H:%M:%S", time.localtime(request["time"])),
        request["status"],
        request["worker"],
        request["error"] or request["reason"],
        f"{request['cached_tokens']}/{request['prompt_tokens']}" if reported else None,
        duration(request["queue"]),
        duration(request["streamed"] and request["first_token"]),
        duration(request["total"]),
    )


def _sparkline(values: list[float | None]) -> str:
    peak = max(filter(None, values), default=1)
    return "".join(_SPARKS[0 if v is None else 1 + round(7 * v / peak)] for v in values)
