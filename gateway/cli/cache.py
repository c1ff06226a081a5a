"""The commands `kvgate cache verify`, `report` and `clear`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import typer
from rich.console import Console

from engines.host.resources import GIB
from gateway.cli.options import JSON, URL, option
from gateway.tools.find_gateway import find_gateway
from gateway.tools.terminal import say, show, show_json, table, text

cache = typer.Typer(no_args_is_help=True, help="Check or empty a running gateway's KV tiers.")

_MODEL = option(None, "The model, if there are several.")


@cache.command()
def verify(
    url: str | None = URL,
    model: str | None = _MODEL,
    tokens: int | None = option(None, "The test prompts' length. Default: 4096, or 512 on a CPU."),
    as_json: bool = JSON,
) -> None:
    """Check that one worker correctly loads the KV cache of another. Exit with 1 if it does not."""
    with Console(stderr=True).status("Prefilling fresh prompts, and loading them again"):
        result = find_gateway(url).call("POST", "/cache/verify", model=model, tokens=tokens)
    if as_json:
        show_json(result)
    else:
        say(f"{result['writer']} prefilled, and {result['reader']} loaded.")
        headings = "tokens", "hit", "logprob gap", "cold TTFT", "local", "shared"
        show(table(headings, map(_check_row, result["checks"])))
        for line in _verdict(result):
            say(line)
    raise typer.Exit(1 if result["failure"] else 0)


@cache.command()
def report(url: str | None = URL, as_json: bool = JSON) -> None:
    """Show what each tier holds, what it has supplied since the start, and the time it saved."""
    reports = find_gateway(url).call("GET", "/cache/report")
    if as_json:
        show_json(reports)
        return
    if not reports:
        say("No model has a KV tier. Add --cache-ram, --cache-dir or --s3-url.")
    for one in reports:
        figures = "estimated" if one["estimated"] else "counted"
        period = timedelta(seconds=round(one["period_seconds"]))
        show(text(f"{one['model']} ({one['mode']}, {figures} over {period})", "bold"))
        if one["problem"]:
            show(text(f"Degraded: {one['problem']}", "red"))
        headings = "tier", "fill", "hit rate", "hits", "tokens", "passed over", "saved"
        show(table(headings, [_tier_row(*item) for item in one["tiers"].items()]))
        for name, tier in one["tiers"].items():
            if tier["uploaded_bytes"] is not None:
                say(_traffic(name, tier))
        sizes = one["hit_rate_by_ram"]
        rates = (f"{size['hit_rate']:.0%} with {size['ram_bytes'] / GIB:.3g} GiB" for size in sizes)
        say(f"Estimated share of prompt tokens on the GPU or in RAM: {', '.join(rates)}.")
        if fp8 := one["with_fp8_kv"]:
            say(_fp8_gain(fp8))


@cache.command()
def clear(url: str | None = URL, model: str | None = _MODEL) -> None:
    """Remove a model's chunks from RAM, the disk and S3, also for gateways that share them."""
    with Console(stderr=True).status("Deleting chunks"):
        result = find_gateway(url).call("POST", "/cache/clear", model=model)
    freed = [f"{size / GIB:.2f} GiB from {name}" for name, size in result["freed_bytes"].items()]
    say(f"Cleared {result['model']}: {', '.join(['RAM', *freed])}.")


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


def _fp8_gain(fp8: dict[str, Any]) -> str:
    sizes = ", ".join(f"{name} {tokens:,}" for name, tokens in fp8["capacity_tokens"].items())
    return (
        f"With --kv-cache-dtype fp8 that share would be {fp8['hit_rate']:.0%} instead of "
        f"{fp8['present_hit_rate']:.0%}, as about twice the tokens would fit"
        f"{sizes and f' ({sizes})'}. It changes answers, so kvgate never turns it on."
    )


def _check_row(check: dict[str, Any]) -> tuple[object, ...]:
    return (
        check["tokens"],
        f"{check['cached_tokens']} from {check['tier']}" if check["hit"] else "MISS",
        f"{check['deviation']:.3f} {'WRONG' if check['wrong'] else 'ok'}",
        *(f"{check[f'{kind}_seconds'] * 1000:.0f} ms" for kind in ("cold", "local", "tier")),
    )


def _verdict(result: dict[str, Any]) -> Iterator[str]:
    if result["failure"]:
        yield f"FAILED: {result['failure']}."
        if any(check["wrong"] for check in result["checks"]):
            yield "Requests to launched workers now bypass the tiers until a check passes."
            yield "The chunks that are stored by now will not be read again."
        return
    tier, ratio = result["checks"][0]["tier"], result["price"]
    yield f"The {tier} tier works: both prompts hit, with logprobs within {result['tolerance']}."
    yield (
        f"It {'beats' if ratio < 1 else 'LOSES TO'} recomputing here, which takes "
        f"{result['recompute_seconds'] * 1000:.0f} ms: loading costs {ratio:.2f} times as much."
    )
    if needed := result["break_even_bytes_per_second"]:
        yield f"Breaking even takes {needed / 1e6:,.0f} MB/s."
    if reached := result["bytes_per_second"]:
        yield f"It delivers {reached / 1e6:,.0f} MB/s."
    if tier == "external":
        yield "These engines are attached, so the hit may have come from RAM that they share."
