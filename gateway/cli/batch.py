"""The `kvgate batch` command."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import typer
import uvloop

from engines.errors import SetupError
from engines.host.resources import allow_all_descriptors
from engines.tasks import StopRequests, first_of
from gateway.batches import runner
from gateway.batches.file_job import FileJob
from gateway.batches.input_line import Defaults
from gateway.batches.models import JobModels
from gateway.batches.prompt_template import PromptTemplate
from gateway.batches.reply_schema import ReplySchema
from gateway.cli import arguments
from gateway.cli.options import option
from gateway.http.gateway_client import GatewayClient
from gateway.telemetry import logs
from gateway.tools.find_gateway import find_gateway
from gateway.tools.terminal import progress_bar, remark

if TYPE_CHECKING:
    from gateway.http.server import Listener
    from gateway.runtime.service import Service

EXIT_SOME_FAILED = 3
EXIT_INTERRUPTED = 130
MAX_CONCURRENCY = 4096
# With --url, the job retries refusals for this long. That gateway may be busy with other users, or
# the key's daily budget may be spent until tomorrow.
SHARED_PATIENCE_SECONDS = 48 * 3600

_FILLS_IN = "Used for requests that do not set it."


def batch(
    context: typer.Context,
    source: Path = option(..., "Requests as JSONL, or prompts as CSV or text.", "--input", "-i"),
    output: Path = option(..., "The results: CSV for a .csv, or else JSONL.", "--output", "-o"),
    prompt: str | None = option(
        None, "Each row's prompt, with columns as in 'Classify: {Title}'.", "--prompt"
    ),
    json_schema: Path | None = option(None, "A file with the JSON Schema that replies must fit."),
    url: str | None = option(None, "Use this running gateway."),
    system: str | None = option(None, _FILLS_IN, "--system", "--system-prompt"),
    max_tokens: int | None = option(None, _FILLS_IN, min=1),
    temperature: float | None = option(None, _FILLS_IN, min=0),
    top_p: float | None = option(None, _FILLS_IN, min=0, max=1),
    top_k: int | None = option(None, _FILLS_IN),
    seed: int | None = option(None, _FILLS_IN),
    stop: list[str] | None = option(None, "A stop string. May be repeated."),
    ignore_fields: list[str] | None = option(None, "Fields to leave out, separated by commas."),
    concurrency: int | None = option(
        None, "Requests in flight. Default: 256 for each worker.", min=1, max=MAX_CONCURRENCY
    ),
    retry_failed: bool = option(False, "Resend the requests that have failed.", "--retry-failed"),
) -> None:
    """Run a file of requests through MODEL. Give MODEL first, then any `serve` flags.

    Run the same command to resume an interrupted job. The exit status is 3 if a request failed.
    """
    words = context.args
    if url and (len(words) > 1 or any(word.startswith("-") for word in words)):
        cause = "With --url, the flags of `serve` have no effect."
        raise SetupError(cause, "Give only MODEL, or nothing; a key goes in KVGATE_API_KEY.")
    settings = None if url else arguments.read_settings(words)
    # Keep this order: the request bodies are hashed into the job's id, by which a job is resumed.
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    given = {**sampling, "top_k": top_k, "seed": seed, "stop": stop}
    defaults = Defaults(system, {name: value for name, value in given.items() if value is not None})
    template = None if prompt is None else PromptTemplate(prompt)
    schema = ReplySchema(json_schema) if json_schema else None
    with FileJob(
        source, output, retry_failed=retry_failed, template=template, schema=schema
    ) as job:
        job.read(defaults, [name for names in ignore_fields or () for name in names.split(",")])
        run = _Run(job, concurrency)
        # Read the output first, so that no vLLM is launched if it is complete, or another job's.
        if settings and all(map(settings.launches_here, settings.deployments)):
            job.open(JobModels.to_be_launched(settings))
        if url:
            uvloop.run(run.on_running(find_gateway(url), words[0] if words else None))
        elif not job.is_open or job.results.left:
            # The server is slow to import, and a job with --url does not need it.
            from gateway.cli.serve import with_gateway

            with_gateway(words, run.on_launched, port=0)
        if job.is_open:
            job.finish()
            logs.flush()
            for line in job.summary(run.seconds):
                remark(line)
        if not job.is_open or job.results.left:
            raise typer.Exit(EXIT_INTERRUPTED)
        raise typer.Exit(EXIT_SOME_FAILED if job.results.failed else 0)


@dataclass
class _Run:
    """Sends a job to a gateway that is launched for it, or to one that is already running."""

    job: FileJob
    concurrency: int | None
    seconds: float = 0.0

    async def on_launched(self, service: "Service", listener: "Listener", _file: object) -> None:
        # The output file has a line for each request, so the request log would only repeat it.
        logging.getLogger("gateway.requests").disabled = True
        certificate = str(path) if (path := service.settings.ssl_certfile) else None
        client = GatewayClient(listener.local_url, service.key, certificate)
        await self._send(client, None, len(service.fleet.workers), runner.STALL_SECONDS)

    async def on_running(self, client: GatewayClient, model: str | None) -> None:
        allow_all_descriptors()
        workers = 1
        # Only an admin's key may list the workers. With any other key, assume that there is one.
        with suppress(SetupError):
            workers = len(client.call("GET", "/engines")) or 1
        sending = self._send(client, model, workers, SHARED_PATIENCE_SECONDS)
        await first_of(sending, StopRequests().wait())

    async def _send(
        self, client: GatewayClient, model: str | None, workers: int, patience_seconds: float
    ) -> None:
        job, default = self.job, min(MAX_CONCURRENCY, runner.CONCURRENCY_PER_WORKER * workers)
        await asyncio.to_thread(self._check_models, client, model)
        started_at = time.monotonic()
        with progress_bar("Requests", job.spool.count, job.done_before) as advance:
            await runner.Runner(
                job.spool,
                job.results,
                client,
                default_model=job.default_model,
                patience_seconds={runner.UNREACHABLE: runner.STALL_SECONDS},
                usual_patience_seconds=patience_seconds,
                on_result=advance,
            ).run(self.concurrency or default)
        self.seconds = time.monotonic() - started_at

    def _check_models(self, client: GatewayClient, chosen: str | None) -> None:
        """Check the job against the running gateway, which alone knows its adapters and weights."""
        models = JobModels.served(client, chosen)
        if not self.job.is_open:
            self.job.open(models)
        self.job.check(models)
