"""`kvgate serve`."""

import gc

import typer
import uvloop

from engines.errors import SetupError
from engines.tasks import first_of
from gateway.assembly import install_engine
from gateway.cli import arguments
from gateway.cli.banner import banner, progress
from gateway.cli.remote import advertised
from gateway.cli.server import Listener, StopRequests, serving
from gateway.config import Settings
from gateway.service import Service, running


def serve(context: typer.Context) -> None:
    """Launch vLLM workers, or attach to running ones, and serve them as one endpoint."""
    if {"-h", "--help"} & set(context.args):
        arguments.print_help("kvgate serve [MODEL] [FLAGS]", serve.__doc__ or "")
        return
    settings = arguments.read_settings(context.args)
    listener = Listener(settings)  # first, so that a taken port costs no install and no start
    if failure := uvloop.run(_serve(install_engine(settings), listener)):
        raise failure


async def _serve(settings: Settings, listener: Listener) -> SetupError | None:
    stop = StopRequests()
    async with running(settings) as service, serving(service, listener, stop):
        with advertised(listener.local_url, service.key, settings.ssl_certfile):
            return await first_of(_until_lost(service, listener), stop.wait())


async def _until_lost(service: Service, listener: Listener) -> SetupError:
    with progress(service.fleet):
        await service.until_started()
    # What exists by now lives for good, and a request makes few cycles, so collect less.
    gc.freeze()
    gc.set_threshold(20_000)
    print(banner(service, listener.url), flush=True)
    return await service.fleet.until_lost()
