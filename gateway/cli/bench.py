"""The command `kvgate bench`."""

from contextlib import aclosing
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import typer
import uvloop
from rich.console import Console

from engines.errors import SetupError
from gateway.cli.options import argument, option, refuse_together
from gateway.config.files import require_writable, writing
from gateway.http.gateway_client import GatewayClient
from gateway.routing_logic import RoutingLogic
from gateway.tools.find_gateway import find_gateway
from gateway.tools.terminal import remark
from loadtests import report
from loadtests.engine.batching import Card
from loadtests.replay import Client, Run, replay
from loadtests.simulation import Setup, Simulation
from loadtests.traces import named
from loadtests.workloads import WORKLOADS, Conversation, Shape

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# A prompt may fill this share of the context. The rest is for the reply, and allows for a
# tokenizer that makes more tokens of the same text.
_PROMPT_SHARE = 0.85


def bench(
    workload: str = argument("chat", f"{', '.join(WORKLOADS)}, or a file of a trace or sessions."),
    url: str | None = option(None, "Any OpenAI endpoint. Default: your gateway on this machine."),
    model: list[str] = option([], "The model to call. Default: the first. Repeat it for bursts."),
    simulate: int | None = option(None, "Compare policies on N simulated GPUs.", min=1, max=256),
    slowdown: list[float] = option(
        [], "How many times slower than an H100 they are. Repeat it to mix.", min=0.01, max=1000
    ),
    seconds: float = option(Shape.seconds, "How long conversations start.", min=0.1, max=86400),
    rate: float = option(
        Shape.rate, "The load; 1 keeps four H100s busy with an 8B model.", min=0.001, max=1000
    ),
    max_prompt_tokens: int | None = option(None, "Default: the model's, up to 130,000.", min=1),
    seed: int = option(Shape.seed, "Change it between runs, or one hits the other's cache."),
    skip: int = option(0, "Skip this many requests at the start of a trace.", min=0),
    stream: bool = option(True, "Ask for streamed replies."),
    json: Path | None = option(None, "Write the figures here; - prints them."),
    plot: Path | None = option(None, "Draw TTFT into this PNG, SVG or PDF."),
) -> None:
    """Replay a workload, and report its latency, throughput, cache hits and failures."""
    refuse_together({"--simulate": simulate, "--url": url})
    if slowdown and not simulate:
        raise SetupError("--slowdown is for simulated engines.", "Add --simulate, or leave it out.")
    prints_json = str(json) == "-"
    for output in filter(None, (None if prints_json else json, plot)):
        require_writable(output)
    if plot:
        report.require_plotting()
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise SetupError(f"Can't draw {plot}.", f"End its name in {', '.join(_PLOT_SUFFIXES)}.")
    gateway = None if simulate else find_gateway(url, may_be_openai=True)
    served = _model_cards(gateway, model) if gateway else []
    contexts = [n for card in served if isinstance(n := card.get("max_model_len"), int)]
    fitting_tokens = min([Shape.max_prompt_tokens, *(int(n * _PROMPT_SHARE) for n in contexts)])
    shape = Shape(seconds, rate, seed, max_prompt_tokens or fitting_tokens, skip, tuple(model))
    conversations = named(workload, shape)
    if gateway:
        runs = {gateway.url: uvloop.run(_replay(gateway, served[0]["id"], conversations, stream))}
        caption = "streamed" if stream else "unstreamed: TTFT is the time to the whole reply"
    else:
        factors = islice(cycle(slowdown or [1]), simulate)
        cards = [Card(block_tokens=64).slowed(factor) for factor in factors]
        runs, caption = _simulate(Setup(cards, stream=stream), conversations), "simulated engines"
    summaries = report.summarize(runs)
    Console(stderr=prints_json).print(report.table(summaries, f"{workload}, {caption}"))
    document = {"format": 1, "workload": workload, "simulated": not gateway, "shape": shape}
    figures = msgspec.json.format(msgspec.json.encode(document | {"runs": summaries})).decode()
    if prints_json:
        print(figures)
    elif json:
        with writing(json):
            json.write_text(figures)
    if plot:
        with writing(plot):
            report.plot({Path(workload).name: runs}, caption, plot)
    raise typer.Exit(1 if any(summary.failures for summary in summaries.values()) else 0)


def _model_cards(gateway: GatewayClient, names: list[str]) -> list[dict[str, Any]]:
    """Return the /v1/models entries of the named models, or else of the first model served."""
    try:
        cards = {card["id"]: card for card in gateway.call("GET", "/v1/models")["data"]}
        return [cards.get(name, {"id": name}) for name in names or [next(iter(cards))]]
    except (SetupError, LookupError, TypeError, StopIteration) as error:
        if names:
            return [{"id": name} for name in names]  # Not every endpoint lists its models.
        detail = f": {error}" if isinstance(error, SetupError) else "."
        hint = "OPENAI_API_KEY is sent only to the URL in OPENAI_BASE_URL."
        raise SetupError(f"{gateway.url}/v1/models names no model{detail}", hint) from None


async def _replay(
    gateway: GatewayClient, model: str, work: list[Conversation], stream: bool
) -> Run:
    client = Client(gateway.url, gateway.key, stream=stream, tls=gateway.tls())
    client.model = model
    async with aclosing(client):
        with report.progress(model, work) as advance:
            return await replay(work, client.send, on_result=advance)


def _simulate(setup: Setup, conversations: list[Conversation]) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for logic in (RoutingLogic.KVAWARE, RoutingLogic.ROUNDROBIN):
        simulation = Simulation(replace(setup, logic=logic))
        with report.progress(logic, conversations) as advance:
            runs[logic.value] = simulation.run(conversations, advance)
        if peak := max(queued for queued, _ in simulation.decisions):
            mean = fmean(taken for queued, taken in simulation.decisions if queued >= 0.9 * peak)
            cost = f"a decision took {mean * 1e6:.0f} µs on average"
            remark(f"{logic}: at the peak of {peak} queued requests, {cost}.")
    return runs
