"""The `kvgate cache verify` command."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gateway.cli.common_options import JsonOption, UrlOption
from gateway.tools.client import GatewayClient

commands = typer.Typer(no_args_is_help=True, help="Check the KV tiers of a running gateway.")

_STILL_IN_USE = (
    "\nThe engines still load from this tier, so clients may be getting wrong answers. Stop the "
    "gateway, and start it with an empty tier or none."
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


def _table(result: dict[str, Any]) -> Table:
    table = Table("tokens", "hit", "logprob gap", "cold TTFT", "local", "shared", box=None)
    for check in result["checks"]:
        times = (check[f"{kind}_seconds"] for kind in ("cold", "local", "tier"))
        table.add_row(
            str(check["tokens"]),
            f"{check['cached_tokens']} from {check['tier']}" if check["hit"] else "MISS",
            f"{check['deviation']:.3f} {'WRONG' if check['wrong'] else 'ok'}",
            *(f"{seconds * 1000:.0f} ms" for seconds in times),
        )
    return table


def _verdict(result: dict[str, Any]) -> str:
    if result["failure"]:
        verdict = f"FAILED: {result['failure']}."
        if any(check["wrong"] for check in result["checks"]):
            verdict += _STILL_IN_USE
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
