"""`kvgate batch`."""

import logging
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import uvloop

from engines.errors import SetupError
from engines.host import allow_all_descriptors
from gateway.advert import Advert
from gateway.batch import sources
from gateway.batch.results import Results
from gateway.batch.runner import Runner
from gateway.batch.work import Defaults, Work
from gateway.cli import arguments
from gateway.cli.tables import progress_bar
from gateway.remote import Remote

if TYPE_CHECKING:
    from gateway.server import Listener
    from gateway.service import Service

LANES_PER_WORKER = 256
MAX_LANES = 4096
SOME_FAILED, INTERRUPTED = 3, 130


def batch(
    context: typer.Context,
    source: Annotated[
        Path,
        typer.Option(
            "--input", "-i", help="OpenAI's batch JSONL; or JSONL, CSV or text of prompts."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="JSONL, or CSV by its suffix.")],
    url: Annotated[str | None, typer.Option(help="Use this running gateway.")] = None,
    system: Annotated[str | None, typer.Option(help="For chats that have none.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    temperature: Annotated[float | None, typer.Option(min=0)] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1)] = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="Repeat it.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=MAX_LANES, help="Default: 256 for each worker.")
    ] = None,
) -> None:
    """Run a file of requests through MODEL, which comes first. Other flags are those of `serve`.

    The same command goes on after an interruption. It exits with 3 if a request failed.
    """
    words = context.args
    if url and (len(words) > 1 or "".join(words).startswith("-")):
        raise SetupError("With --url no engine is started.", "Give only MODEL, or nothing.")
    if url:
        model = served_as = words[0] if words else None
    else:
        deployments = arguments.read_settings(words).deployments
        model = ",".join(entry.model or "attached" for entry in deployments)
        served_as = None  # it is the sole one, or else each request must name its own
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    sampling |= {"top_k": top_k, "seed": seed}
    given = {name: value for name, value in {**sampling, "stop": stop}.items() if value is not None}
    with (
        closing(Work(source, sources.read(source), Defaults(model, system, given))) as work,
        closing(Results(output, work.identity, work.count)) as results,
    ):
        job = _Job(work, results, served_as, concurrency)
        if job.left and url:
            allow_all_descriptors()
            uvloop.run(job.run_on(*_reach(url, served_as)))
        elif job.left:
            from gateway.cli.serve import with_gateway  # slow to import, and --url needs none

            with_gateway(words, job.run_here, port=0)
        print(job.summary(output), file=sys.stderr)
        raise typer.Exit(INTERRUPTED if job.left else SOME_FAILED if results.failed else 0)


def _reach(url: str, model: str | None) -> tuple[Remote, int]:
    """The gateway and its number of workers, as far as this key may know."""
    remote = Remote.find(url)
    served = [card["id"] for card in remote.call("GET", "/v1/models")["data"]]
    if model and model not in served:
        raise SetupError(f"{remote.url} does not serve {model}.", f"It has: {served!a}.")
    try:
        return remote, len(remote.call("GET", "/engines"))
    except SetupError:
        return remote, 1


class _Job:
    def __init__(self, work: Work, results: Results, model: str | None, lanes: int | None) -> None:
        self._work, self._results, self._model, self._lanes = work, results, model, lanes
        self._earlier = work.count - self.left
        self._seconds = 0.0

    @property
    def left(self) -> int:
        return self._results.done.count(0)

    async def run_here(self, service: "Service", listener: "Listener", _advert: Advert) -> None:
        logging.getLogger("gateway.requests").disabled = True  # the output has a line for each
        certificate = service.settings.ssl_certfile
        remote = Remote(listener.local_url, service.key, str(certificate) if certificate else None)
        await self.run_on(remote, len(service.fleet.workers))

    async def run_on(self, remote: Remote, workers: int) -> None:
        lanes = self._lanes or min(MAX_LANES, LANES_PER_WORKER * max(1, workers))
        began = time.monotonic()
        with progress_bar("Requests", self._work.count, self._earlier) as advance:
            runner = Runner(remote, self._model, self._results)
            await runner.run(self._work.in_order(), min(lanes, self.left), advance)
        self._seconds = time.monotonic() - began

    def summary(self, output: Path) -> str:
        count, failed = self._work.count, self._results.failed
        text = f"{count - self.left} of {count} results are in {output}, {failed} of them failed."
        if self._earlier:
            text += f" {self._earlier} were there already."
        if self.left:
            return f"{text} The same command goes on from here."
        return f"{text} This run took {self._seconds:.1f} s." if self._earlier < count else text
