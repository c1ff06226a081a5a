"""The commands `kvgate cache verify`, `report` and `clear`."""

import json
from datetime import timedelta
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from engines.host.resources import GIB
from gateway.cli.common_options import JsonOption, UrlOption
from gateway.tools.client import GatewayClient
from gateway.tools.terminal import table, text

commands = typer.Typer(no_args_is_help=True, help="Check or empty a running gateway's KV tiers.")

_AFTER_WRONG_ANSWER = (
    "\nRequests to launched workers now bypass the tiers until a check passes, and the chunks that "
    "are stored by now will not be read again."
)


@commands.command()
def verify(
    url: UrlOption = None,
    model: Annotated[
        str | None, typer.Option(help="The model to check, if there are several.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(help="The test prompts' length. Default: 4096, or 512 on a CPU.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that one worker correctly loads the KV cache of another. Exit with 1 if it does not."""
    client = GatewayClient.find(url)
    with Console(stderr=True).status("Prefilling fresh prompts, and loading them again"):
        result = client.call("POST", "/cache/verify", model=model, tokens=tokens)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        console = Console(highlight=False, soft_wrap=True)
        console.print(Text(f"{result['writer']} prefilled, and {result['reader']} loaded."))
        console.print(_table(result))
        console.print(Text(_verdict(result)))
    raise typer.Exit(1 if result["failure"] else 0)


@commands.command()
def report(url: UrlOption = None, as_json: JsonOption = False) -> None:
    """Show what each tier holds, what it has supplied since the start, and whether that pays."""
    reports = GatewayClient.find(url).call("GET", "/cache/report")
    if as_json:
        print(json.dumps(reports, indent=2))
        return
    console = Console(highlight=False, soft_wrap=True)
    if not reports:
        console.print("No model has a KV tier. Add --cache-ram, --cache-dir or --s3-url.")
    for one in reports:
        figures = "estimated" if one["estimated"] else "counted"
        period = timedelta(seconds=round(one["period_seconds"]))
        console.print(text(f"{one['model']} ({one['mode']}, {figures} over {period})", "bold"))
        if one["problem"]:
            console.print(text(f"Degraded: {one['problem']}", "red"))
        headings = "tier", "fill", "hit rate", "hits", "tokens", "passed over", "saved"
        console.print(table(headings, [_tier_row(*item) for item in one["tiers"].items()]))
        for name, tier in one["tiers"].items():
            if tier["uploaded_bytes"] is not None:
                console.print(text(_traffic(name, tier)))
        rates = ", ".join(
            f"{size['hit_rate']:.0%} with {size['ram_bytes'] / GIB:.3g} GiB"
            for size in one["hit_rate_by_ram"]
        )
        console.print(text(f"Estimated share of prompt tokens on the GPU or in RAM: {rates}."))


@commands.command()
def clear(
    url: UrlOption = None,
    model: Annotated[
        str | None, typer.Option(help="The model to clear, if there are several.")
    ] = None,
) -> None:
    """Remove a model's chunks from RAM, the disk and S3, also for gateways that share them."""
    client = GatewayClient.find(url)
    with Console(stderr=True).status("Deleting chunks"):
        result = client.call("POST", "/cache/clear", model=model)
    freed = [f"{size / GIB:.2f} GiB from {name}" for name, size in result["freed_bytes"].items()]
    Console(highlight=False, soft_wrap=True).print(
        text(f"Cleared {result['model']}: {', '.join(['RAM', *freed])}.")
    )


def _tier_row(name: str, tier: dict[str, Any]) -> list[object]:
    fill = ""
    if tier["used_bytes"] is not None:
        fill = f"{tier['used_bytes'] / GIB:.1f} of {tier['capacity_bytes'] / GIB:.1f} GiB"
    hits = f"{tier['hit_rate']:.0%}", tier["hits"], f"{tier['hit_tokens']:,}"
    return [name, fill, *hits, tier["passed_over"], f"{tier['saved_seconds']:+.1f} s"]


def _traffic(name: str, tier: dict[str, Any]) -> str:
    line = f"{name}: {tier['loaded_bytes'] / GIB:.2f} GiB read"
    if tier["bytes_per_second"]:
        line += f" at {tier['bytes_per_second'] / 1e6:,.0f} MB/s"
    line += f", {tier['uploaded_bytes'] / GIB:.2f} GiB written"
    if tier["damaged_objects"]:
        line += f", {tier['damaged_objects']} damaged chunks found"
    return f"{line}."


def _table(result: dict[str, Any]) -> Table:
    checks = Table("tokens", "hit", "logprob gap", "cold TTFT", "local", "shared", box=None)
    for check in result["checks"]:
        times = (check[f"{kind}_seconds"] for kind in ("cold", "local", "tier"))
        checks.add_row(
            str(check["tokens"]),
            f"{check['cached_tokens']} from {check['tier']}" if check["hit"] else "MISS",
            f"{check['deviation']:.3f} {'WRONG' if check['wrong'] else 'ok'}",
            *(f"{seconds * 1000:.0f} ms" for seconds in times),
        )
    return checks


def _verdict(result: dict[str, Any]) -> str:
    if result["failure"]:
        verdict = f"FAILED: {result['failure']}."
        if any(check["wrong"] for check in result["checks"]):
            verdict += _AFTER_WRONG_ANSWER
        return verdict
    tier = result["checks"][0]["tier"]
    cost_ratio = result["price"]
    lines = [
        f"The {tier} tier works: both prompts hit, with logprobs within {result['tolerance']}.",
        f"It {'beats' if cost_ratio < 1 else 'LOSES TO'} recomputing here, which takes "
        f"{result['recompute_seconds'] * 1000:.0f} ms: "
        f"loading costs {cost_ratio:.2f} times as much.",
    ]
    if needed := result["break_even_bytes_per_second"]:
        lines.append(f"Breaking even takes {needed / 1e6:,.0f} MB/s.")
    if reached := result["bytes_per_second"]:
        lines[-1] += f" It delivers {reached / 1e6:,.0f} MB/s."
    if tier == "external":
        lines.append(
            "These engines are attached, so the hit may have come from RAM that they share."
        )
    return "\n".join(lines)
