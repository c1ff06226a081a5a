"""`kvgate serve`, and the life of a gateway that any command starts."""

import asyncio
import gc
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing
from typing import Any, NoReturn, TypeVar

import typer
import uvloop

from engines.tasks import StopRequests, first_of
from gateway.cli import arguments
from gateway.cli.banner import banner, progress
from gateway.config import Settings
from gateway.fleet.builder import install_engine
from gateway.runtime.connection_file import ConnectionFile
from gateway.runtime.reload import on_hangup
from gateway.runtime.service import Service, run_service
from gateway.server import Listener, serving
from gateway.telemetry import logs

log = logging.getLogger(__name__)

T = TypeVar("T")
# What a command does with its gateway once that is ready. A stop request cancels it.
Use = Callable[[Service, Listener, ConnectionFile], Coroutine[Any, Any, T]]


def serve(context: typer.Context) -> None:
    """Launch vLLM workers, or attach to running ones, and serve them as one endpoint."""
    if {"-h", "--help"} & set(context.args):
        arguments.print_help("kvgate serve [MODEL] [FLAGS]", serve.__doc__ or "")
        return
    with_gateway(context.args, _until_idle)


async def _until_idle(service: Service, listener: Listener, advert: ConnectionFile) -> None:
    print(banner(service, listener.url, advert.paths[0]), flush=True)
    if not (seconds := service.settings.exit_after_idle):
        await asyncio.Future()
        return
    await service.until_idle_for(seconds)
    log.info("No request for %g s (exit_after_idle); stopping", seconds)


def with_gateway(words: Sequence[str], use: Use[T], **defaults: Any) -> T | None:
    """None if a signal stopped it. `defaults` stand in for settings that nothing else sets."""

    def read() -> Settings:
        settings = arguments.read_settings(words)
        unset = defaults.keys() - settings.model_fields_set
        return settings.model_copy(update={name: defaults[name] for name in unset})

    settings = read()
    logs.configure(settings.log_level, settings.log_format)
    listener = Listener(settings)  # first, so that a taken port costs no install and no start
    return uvloop.run(_live(install_engine(settings), read, listener, use))


async def _live(
    settings: Settings, read: Callable[[], Settings], listener: Listener, use: Use[T]
) -> T | None:
    stop = StopRequests()
    advert = ConnectionFile(listener.local_url, listener.url, settings)
    async with run_service(settings) as service, serving(service, listener, stop):

        async def start_and_use() -> T:
            with progress(service.fleet):
                await service.until_started()
            # What exists by now lives for good, and a request makes few cycles, so collect less.
            gc.freeze()
            gc.set_threshold(20_000)
            service.read_settings = read
            logs.flush()
            return await first_of(use(service, listener, advert), _until_lost(service))

        with closing(advert):
            service.on_adopted = lambda: advert.post(service.key)
            service.on_adopted()
            async with on_hangup(service, stop.request):
                return await first_of(start_and_use(), stop.wait())


async def _until_lost(service: Service) -> NoReturn:
    while True:
        error = await service.fleet.until_lost()
        async with service.reloading:  # a failed reload goes back to what worked
            if service.fleet.is_lost:
                raise error
