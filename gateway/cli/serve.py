"""The command `kvgate serve`. `run` and `batch` start their gateways with its `with_gateway`."""

import asyncio
import gc
import json
import logging
import os
import shlex
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext
from typing import Any, TypeVar

import typer
import uvloop
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table

from engines.lifecycle.phases import Phase, State
from engines.tasks import StopRequests, first_of
from engines.text import printable
from gateway.app import serving
from gateway.cli import arguments
from gateway.config import Settings
from gateway.config.environment import shell_variables
from gateway.fleet.engine_choice import install_engine
from gateway.http.server import Listener
from gateway.runtime.connection_file import ConnectionFile
from gateway.runtime.service import Service, run_service
from gateway.runtime.sighup import handling_sighup
from gateway.telemetry import logs
from gateway.tools.terminal import text

log = logging.getLogger(__name__)

T = TypeVar("T")
# What a command does once its gateway is ready, such as sending a batch. A stop signal cancels it.
Use = Callable[[Service, Listener, ConnectionFile], Coroutine[Any, Any, T]]


def serve(context: typer.Context) -> None:
    """Launch vLLM workers, or attach to running ones, and serve them as one endpoint."""
    with_gateway(context.args, _serve_until_idle, needs_every_model=False)


def with_gateway(
    words: Sequence[str], use: Use[T], *, needs_every_model: bool = True, **defaults: Any
) -> T | None:
    """Start a gateway from a command line, and call `use` with it once it is ready.

    Return the call's result, or None if a stop signal came first. `defaults` replace the usual
    defaults of settings that the user has not set. With `needs_every_model`, a model that fails to
    start raises SetupError even if others could serve.
    """

    def read_settings() -> Settings:
        settings = arguments.read_settings(words)
        unset = defaults.keys() - settings.model_fields_set
        return settings.model_copy(update={name: defaults[name] for name in unset})

    async def start_and_use(service: Service) -> T:
        needed = list(service.workers) if needs_every_model else []
        with _progress(service):
            await first_of(service.fleet.until_one_is_given_up(needed), service.until_started())
        # The objects made so far are never freed, and requests make few reference cycles. So the
        # garbage collector can skip those objects, and can run less often.
        gc.freeze()
        gc.set_threshold(20_000)
        await asyncio.to_thread(logs.flush)
        return await first_of(use(service, listener, file), service.until_failed())

    async def run(settings: Settings) -> T | None:
        stop = StopRequests()
        async with (
            run_service(settings, read_settings, file) as service,
            serving(service, listener, stop),
            aclosing(file),
            handling_sighup(service, stop.request),
        ):
            await file.write(service.key)
            return await first_of(start_and_use(service), stop.wait())

    settings = read_settings()
    logs.configure(settings.log_level, settings.log_format)
    # The port is opened first, so that a taken port is reported before a long installation.
    listener = Listener(settings)
    file = ConnectionFile(listener.local_url, listener.url, settings)
    return uvloop.run(run(install_engine(settings)))


async def _serve_until_idle(service: Service, listener: Listener, file: ConnectionFile) -> None:
    print("\n".join(["", *_banner(service, listener.url, file), ""]))
    if seconds := service.settings.exit_after_idle:
        await service.admission.until_idle_for(seconds)
        log.info("No request for %g s (exit_after_idle); stopping", seconds)
    else:
        await asyncio.Future()


def _progress(service: Service) -> AbstractContextManager[object]:
    """Show a live row for each worker. Without a terminal, only the log shows the progress."""
    console, began, spinner = Console(stderr=True), time.monotonic(), Spinner("dots")

    def rows() -> Table:
        table = Table.grid(padding=(0, 1))
        for worker in service.workers:
            is_up = worker.state in (State.READY, State.ASLEEP, State.PARKED, State.STOPPED)
            elapsed = "" if is_up else f"{time.monotonic() - began:.0f} s"
            detail = text(worker.status.detail or worker.state)
            table.add_row("✓" if is_up else spinner, text(worker.name), detail, elapsed)
        return table

    if not console.is_terminal:
        return nullcontext()
    return Live(console=console, get_renderable=rows, transient=True, redirect_stdout=False)


def _banner(service: Service, url: str, file: ConnectionFile) -> Iterator[str]:
    fleet = service.fleet
    replicas = {name: fleet.serving(fleet.target(name).model) for name in fleet.cards()}
    failed = [name for name in replicas if all(worker.status.error for worker in replicas[name])]
    models = [name for name in replicas if name not in failed]
    real = [worker for worker in fleet.workers if not worker.is_vacancy]
    available = [worker for worker in real if worker.is_available]
    dormant = sum(worker.phase is Phase.DORMANT for worker in available)
    workers = f"{len(available) - dormant} of {len(real)} workers up"
    workers += f"; {dormant} will start on demand" if dormant else ""
    key, description = _key(service, file)
    yield f"kvgate is serving, with {workers}."
    yield f"  URL:     {url}/v1"
    yield f"  API key: {description}"
    yield f"  Models:  {printable(', '.join(models)) or 'none yet'}"
    if failed:
        yield f"  Failed:  {printable(', '.join(failed))} (the log above says why)"
    if service.settings.join_key or service.settings.no_local_workers:
        yield f"  Hosts:   `kvgate join {url}`, with the same KVGATE_JOIN_KEY here and there"
    yield f"  Status:  {url}/ui, or `kvgate status`"
    yield f"  The URL and the key are in {file.path}\n"
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 60}
    request = shlex.quote(json.dumps({"model": models[0], **body} if models else body))
    header = f' -H "Authorization: Bearer {key}"' if key else ""
    yield f"curl {url}/v1/chat/completions{header} -H 'Content-Type: application/json' -d {request}"


def _key(service: Service, file: ConnectionFile) -> tuple[str | None, str]:
    """Return the key for the curl line, and its description. A user's own key is never shown."""
    settings = service.settings
    if settings.no_auth:
        return None, "none (--no-auth): anyone who can reach the port can use it"
    if generated := service.authenticator.key_to_announce:
        # Print the key only to a terminal. Other output goes to a log that other people may read.
        if os.isatty(1):
            return generated, f"{generated}  (new; set KVGATE_API_KEY to keep one)"
        command = f"kvgate key show --url {shlex.quote(file.local_url)}"
        return f"$({command})", f"a new one, which `{command} --admin` prints"
    for variable in ("KVGATE_API_KEY", "VLLM_API_KEY"):
        value = shell_variables().get(variable, "").strip()
        if settings.api_key and value == settings.api_key[0].get_secret_value():
            return f"${variable}", f"the one in ${variable}"
    which = "the one that you set" if settings.api_key else "a named one"
    return "$KVGATE_API_KEY", f"{which}; for the line below, export it as KVGATE_API_KEY"
