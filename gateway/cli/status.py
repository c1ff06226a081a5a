"""The commands `kvgate status` and `kvgate explain`, which show what a running gateway sees."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType, group
from rich.live import Live

from engines.errors import SetupError
from gateway.cli.options import JSON, URL, argument, option
from gateway.config.files import read_stream, read_text
from gateway.http.gateway_client import GatewayClient
from gateway.tools.find_gateway import find_gateway
from gateway.tools.terminal import duration, local_time, say, show, show_json, table, text

RECENT_REQUESTS = 10
SPARKLINE_SAMPLES = 50
# The gateway refuses to explain a larger body.
MAX_EXPLAINED_BYTES = 8 << 20


def status(
    url: str | None = URL,
    watch: bool = option(False, "Refresh every second.", "--watch"),
    as_json: bool = JSON,
) -> None:
    """Show the workers, the cache's effect, and recent requests."""
    client = find_gateway(url)
    report = client.call("GET", "/status")
    with suppress(KeyboardInterrupt):
        if as_json:
            print(json.dumps(report, indent=None if watch else 2), flush=True)
            while watch:
                time.sleep(1)
                print(json.dumps(client.call("GET", "/status")), flush=True)
        elif watch and Console().is_terminal:
            with Live(_screen(report), auto_refresh=False) as live:
                while True:
                    live.update(_next_screen(client), refresh=True)
        else:
            show(_screen(report))
            while watch:
                show(_next_screen(client))


def explain(
    request: Path = argument(..., "A request's JSON body; - reads standard input."),
    url: str | None = URL,
    as_json: bool = JSON,
) -> None:
    """Show where a request would go, and where it stops matching the cache, without sending it."""
    if str(request) == "-":
        body = read_stream(request, sys.stdin.buffer, MAX_EXPLAINED_BYTES)
    else:
        body = read_text(request, MAX_EXPLAINED_BYTES)
    result = find_gateway(url).call("POST", "/explain", body.encode())
    if as_json:
        show_json(result)
        return
    winner, workers = result["winner"], result["workers"]
    rows = (
        (
            "→" if worker["engine_id"] == winner else "",
            *(worker[name] for name in ("engine_id", "state", "cached_tokens")),
            *(duration(worker[f"{kind}_seconds"]) for kind in ("prefill", "wait", "cost")),
        )
        for worker in workers
    )
    say(f"About {result['prompt_tokens']} tokens, for {result['model']}.")
    show(table(("", "worker", "state", "cached", "prefill", "wait", "cost"), rows))
    destination = f"{winner} ({result['reason']})" if winner else "the first to wake"
    say(f"It would go to {destination}.")
    if at := result["diverges_at"]:
        say(_divergence(at))
    elif any(worker["cached_tokens"] for worker in workers):
        say("The whole prompt matches what is cached.")
    else:
        say("It is too short to be cached.")


def _divergence(at: dict[str, Any]) -> str:
    """Describe the place at which the prompt stops matching the cached prefixes."""
    role = f" ({at['role']})" if at["role"] else ""
    place = f"{at['part']}{role}, between its bytes {at['after_bytes']} and {at['before_bytes']}"
    description = f"It stops matching anything cached in {place}."
    if at["parts_after"] and (at["role"] in ("system", "developer") or at["part"] == "tools"):
        description += " If you have sent this conversation before, something there changes from "
        description += "turn to turn, such as the time, and all that follows it is computed again."
    return description


def _next_screen(client: GatewayClient) -> RenderableType:
    time.sleep(1)
    try:
        return _screen(client.call("GET", "/status"))
    except SetupError as error:
        return text(error.cause, "red")


@group()
def _screen(report: dict[str, Any]) -> Iterator[RenderableType]:
    yield from (text(problem, "red") for problem in report["problems"])
    tokens, history = report["tokens"], report["history"][-SPARKLINE_SAMPLES:]
    shares = ", ".join(f"{source} {n / sum(tokens.values()):.0%}" for source, n in tokens.items())
    yield text(f"Prompt tokens, last 5 minutes: {shares or 'none'}")
    median = duration(report["ttft"]["p50"]) if report["ttft"] else "none"
    yield text(f"Median TTFT: {median:>9} {_sparkline([one['ttft_p50'] for one in history])}")
    yield text(f"Queue: {report['queued']:>15} {_sparkline([one['queued'] for one in history])}")
    for priority, queue in report["priorities"].items():
        if queue["queued"] or queue["mean_wait_seconds"]:
            mean_wait = duration(queue["mean_wait_seconds"]) or "none"
            yield text(f"  {priority}: {queue['queued']} waiting, recent mean wait {mean_wait}")
    yield ""
    headings: tuple[str, ...] = "worker", "state", "GPU", "requests", "KV", "tiers"
    yield table(headings, map(_worker_row, report["workers"]))
    for worker in report["workers"]:
        if failure := worker["last_failure"]:
            moment = local_time(failure["time"], "%b %d at %H:%M:%S")
            when = f"{moment} ({worker['restarts']} restart(s) so far)"
            yield text(f"{worker['engine_id']} last failed on {when}: {failure['cause']}")
    if jobs := report["jobs"]:
        yield ""
        yield table(("Slurm job", "model", "state", "time left"), map(_job_row, jobs))
    yield ""
    headings = "time", "code", "worker", "why", "in", "cached", "out", "queue", "TTFT", "total"
    yield table(headings, map(_request_row, report["recent"][:RECENT_REQUESTS]))


def _worker_row(worker: dict[str, Any]) -> tuple[object, ...]:
    gpus, cache = worker["gpus"], worker["cache"]
    return (
        worker["engine_id"],
        f"{worker['label']} {worker['detail']}".strip(),
        ("attached" if worker["url"] else "") if gpus is None else ",".join(gpus) or "CPU",
        worker["load"],
        f"{worker['engine_load']['kv_usage']:.0%}",
        f"{'+'.join(cache['tiers'])} {cache['state']}" if cache else "",
    )


def _job_row(job: dict[str, Any]) -> tuple[object, ...]:
    state = f"{job['state']} ({job['reason']})" if job["reason"] else job["state"]
    left = job["left_seconds"]
    shown = None if left is None else timedelta(seconds=max(0, int(left)))
    return job["id"], job["model"], state, shown


def _request_row(request: dict[str, Any]) -> tuple[object, ...]:
    return (
        local_time(request["time"], "%H:%M:%S"),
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
    peak = max(filter(None, values), default=1)
    return "".join(
        " " if value is None else "▁▂▃▄▅▆▇█"[round(7 * value / peak)] for value in values
    )
