"""`kvgate batch`."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import uvloop

from engines.errors import SetupError
from engines.host.resources import allow_all_descriptors
from engines.tasks import StopRequests, first_of
from engines.text import printable
from gateway.cli import arguments
from gateway.config import Settings
from gateway.runtime.connection_file import ConnectionFile
from gateway.telemetry import logs
from gateway.tools.batch import input_file
from gateway.tools.batch.job import LANES_PER_WORKER, MAX_LANES, Job, Models
from gateway.tools.batch.spool import Defaults, Spool
from gateway.tools.client import GatewayClient
from gateway.tools.terminal import progress_bar

if TYPE_CHECKING:
    from gateway.runtime.service import Service
    from gateway.server import Listener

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
    system: Annotated[
        str | None, typer.Option("--system", "--system-prompt", help="For chats that have none.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    temperature: Annotated[float | None, typer.Option(min=0)] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1)] = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="Repeat it.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=MAX_LANES, help="Default: 256 for each worker.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Send those again that an earlier run failed.")
    ] = False,
) -> None:
    """Run a file of requests through MODEL, which comes first. Other flags are those of `serve`.

    The same command goes on after an interruption. It exits with 3 if a request failed.
    """
    words = context.args
    if url and (len(words) > 1 or "".join(words).startswith("-")):
        cause = "With --url, the flags of `serve` have no use."
        raise SetupError(cause, "Give only MODEL, or nothing; a key goes in KVGATE_API_KEY.")
    settings = None if url else arguments.read_settings(words)
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    sampling |= {"top_k": top_k, "seed": seed}
    given = {name: value for name, value in {**sampling, "stop": stop}.items() if value is not None}
    with ExitStack() as stack:
        defaults = Defaults(system, given)
        work = stack.enter_context(closing(Spool(source, input_file.read(source), defaults)))

        def open_job(models: Models) -> Job:
            job = stack.enter_context(closing(Job(work, models, output)))
            if retry_failed and job.results.failed:
                job.retry_failed()
            return job

        run = _Run(open_job, concurrency)
        if settings:
            run.launch(settings, words)
        else:
            uvloop.run(run.call(GatewayClient.find(url), "".join(words) or None))
        raise typer.Exit(run.conclude())


class _Run:
    """The job opens as soon as it is known what will answer it: for launched engines, before they
    start, so that a wrong output or a finished one costs no start."""

    def __init__(self, open_job: Callable[[Models], Job], lanes: int | None) -> None:
        self._open_job, self._lanes = open_job, lanes
        self._job: Job | None = None

    def launch(self, settings: Settings, words: list[str]) -> None:
        from gateway.cli.serve import with_gateway  # slow to import, and --url needs none

        if all(entry.model for entry in settings.deployments):
            self._job = self._open_job(Models.to_be_launched(settings))
        if not self._job or self._job.results.left:
            with_gateway(words, self._use, port=0)

    async def call(self, remote: GatewayClient, model: str | None) -> None:
        allow_all_descriptors()
        try:
            workers = len(remote.call("GET", "/engines"))
        except SetupError:  # this key may not know
            workers = 1
        await first_of(self._send(remote, model, workers), StopRequests().wait())

    def conclude(self) -> int:
        if not (job := self._job):
            return INTERRUPTED
        logs.flush()
        print(*map(printable, job.summary()), sep="\n", file=sys.stderr)
        return INTERRUPTED if job.results.left else SOME_FAILED if job.results.failed else 0

    async def _use(self, service: "Service", listener: "Listener", _advert: ConnectionFile) -> None:
        logging.getLogger("gateway.requests").disabled = True  # the output has a line for each
        certificate = service.settings.ssl_certfile
        remote = GatewayClient(
            listener.local_url, service.key, str(certificate) if certificate else None
        )
        await self._send(remote, None, len(service.fleet.workers))

    async def _send(self, remote: GatewayClient, model: str | None, workers: int) -> None:
        if not self._job:
            self._job = self._open_job(await asyncio.to_thread(Models.served_by, remote, model))
        lanes = self._lanes or min(MAX_LANES, LANES_PER_WORKER * max(1, workers))
        await self._job.run(remote, lanes, partial(progress_bar, "Requests"))
