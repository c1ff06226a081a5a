"""`kvgate bench`."""

from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import msgspec
import typer
import uvloop
from rich.console import Console

from engines.errors import SetupError
from gateway.config.files import require_writable
from gateway.routing.modes import RoutingLogic
from gateway.tools.client import GatewayClient
from loadtests import report
from loadtests.engine.batching import Card
from loadtests.replay import Client, Run, replay
from loadtests.simulation import Setup, Simulation
from loadtests.workloads import Conversation, Shape, named

_PLOT_KINDS = (".png", ".svg", ".pdf")
_PROMPT_SHARE = 0.85  # of the context; the rest is for the reply, and for another tokenizer


def bench(
    workload: Annotated[
        str, typer.Argument(help="chat, agents, documents, bursts, or a Mooncake trace's path.")
    ] = "chat",
    url: Annotated[
        str | None, typer.Option(help="Any OpenAI endpoint. Default: your gateway on this machine.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(help="Default: its first. Repeat it for bursts.")
    ] = None,
    simulate: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Compare policies on this many simulated engines."),
    ] = None,
    slowdown: Annotated[
        list[float] | None,
        typer.Option(min=0.01, max=1000, help="Of the simulated cards, in turn; 1 is an H100."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=86400, help="Over which conversations begin.")
    ] = Shape.seconds,
    rate: Annotated[
        float, typer.Option(min=0.001, max=1000, help="1 loads four H100s with an 8B model.")
    ] = Shape.rate,
    max_prompt_tokens: Annotated[
        int | None, typer.Option(min=1, help="Default: what the model takes, up to 130,000.")
    ] = None,
    seed: Annotated[
        int, typer.Option(help="Change it for a second run, or the first one's cache serves it.")
    ] = Shape.seed,
    skip: Annotated[int, typer.Option(min=0, help="Requests at the start of a trace.")] = 0,
    stream: bool = True,
    json: Annotated[
        Path | None, typer.Option(help="Write the figures here; - prints them.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw TTFT into this PNG, SVG or PDF.")] = None,
) -> None:
    """Replay a workload, and report its latency, throughput, cache hits and failures."""
    _check_outputs(json, plot)
    if simulate and url:
        raise SetupError("--simulate and --url are both given.", "Choose one.")
    if slowdown and not simulate:
        raise SetupError("--slowdown is for simulated engines.", "Add --simulate, or leave it out.")
    remote = None if simulate else GatewayClient.find(url, "OPENAI_API_KEY")
    served = _model_cards(remote, model) if remote else []
    longest = max_prompt_tokens or _longest_prompt(served)
    shape = Shape(seconds, rate, seed, longest, skip, tuple(model or ()))
    conversations = named(workload, shape)
    if simulate:
        factors = slowdown or [1]
        cards = [Card(block_tokens=64).slowed(factors[n % len(factors)]) for n in range(simulate)]
        runs, caption = _simulate(Setup(cards, stream=stream), conversations), "simulated engines"
    else:
        assert remote
        runs = {remote.url: uvloop.run(_call(remote, served[0]["id"], conversations, stream))}
        caption = "streamed" if stream else "unstreamed: TTFT is the time to the whole reply"
    summaries = report.summarize(runs)
    Console(stderr=str(json) == "-").print(report.table(summaries, f"{workload}, {caption}"))
    if json:
        document = {"format": 1, "workload": workload, "simulated": bool(simulate), "shape": shape}
        text = msgspec.json.format(msgspec.json.encode(document | {"runs": summaries})).decode()
        if str(json) == "-":
            print(text)
        else:
            json.write_text(text)
    if plot:
        report.plot({Path(workload).name: runs}, caption, plot)
    raise typer.Exit(any(summary.failures for summary in summaries.values()))


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Before the run, which may be long."""
    for path in filter(None, (json, plot)):
        require_writable(path)
    if plot:
        report.require_plotting()
        if plot.suffix.lower() not in _PLOT_KINDS:
            raise SetupError(f"Can't draw {plot}.", f"End its name in {', '.join(_PLOT_KINDS)}.")


def _model_cards(remote: GatewayClient, names: list[str] | None) -> list[dict[str, Any]]:
    """Those named, or else the first served."""
    try:
        cards = {card["id"]: card for card in remote.call("GET", "/v1/models")["data"]}
        return [cards.get(name, {"id": name}) for name in names or [next(iter(cards))]]
    except (SetupError, LookupError, TypeError, StopIteration) as error:
        if names:  # not every endpoint lists its models
            return [{"id": name} for name in names]
        said = f": {error}" if isinstance(error, SetupError) else "."
        cause = f"{remote.url}/v1/models names no model{said}"
        raise SetupError(cause, "A key may also go in OPENAI_API_KEY.") from None


def _longest_prompt(cards: list[dict[str, Any]]) -> int:
    contexts = (card.get("max_model_len") for card in cards)
    fitting = (int(context * _PROMPT_SHARE) for context in contexts if isinstance(context, int))
    return min([Shape.max_prompt_tokens, *fitting])


async def _call(
    remote: GatewayClient, model: str, conversations: list[Conversation], stream: bool
) -> Run:
    async with aclosing(Client(remote.url, remote.key, stream=stream, tls=remote.tls())) as client:
        client.model = model
        with report.progress(model, conversations) as advance:
            return await replay(conversations, client.send, on_result=advance)


def _simulate(setup: Setup, conversations: list[Conversation]) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for logic in (RoutingLogic.KVAWARE, RoutingLogic.ROUNDROBIN):
        simulation = Simulation(replace(setup, logic=logic))
        with report.progress(logic, conversations) as advance:
            runs[logic.value] = simulation.run(conversations, advance)
        if longest := max(queued for queued, _ in simulation.decisions):
            crowded = [took for queued, took in simulation.decisions if queued >= 0.9 * longest]
            Console(stderr=True, highlight=False).print(
                f"{logic}: with {longest} requests queued, at the most, a decision took "
                f"{fmean(crowded) * 1e6:.0f} µs on average."
            )
    return runs
