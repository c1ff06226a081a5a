"""Runs a joined host: a gateway of its own, whose only clients are its fronts."""

import gc
from collections.abc import Callable
from contextlib import aclosing
from typing import NoReturn

from engines.tasks import StopRequests, first_of
from gateway.app import serving
from gateway.config import Settings
from gateway.hosts.protocol import Address
from gateway.http.server import Listener
from gateway.join.app import HostGateway
from gateway.join.fronts import Fronts
from gateway.join.membership import Membership
from gateway.runtime.service import Service, run_service
from gateway.runtime.sighup import handling_sighup


async def run_host(
    settings: Settings,
    read_settings: Callable[[], Settings],
    listener: Listener,
    address: Address,
    membership: Membership,
) -> None:
    """Serve the fronts until a stop signal, and then drain. Raise SetupError on a failure."""
    stop, fronts = StopRequests(), Fronts(membership.has_news.set)
    async with run_service(settings, read_settings, fronts=fronts) as service:
        gateway = HostGateway(service, fronts)
        async with (
            serving(service, listener, stop, gateway),
            aclosing(service.reloader),
            aclosing(membership),
            handling_sighup(service.reloader, service.supervisor, stop.request),
        ):
            reload = service.reloader.reload_for_signal
            renewing = membership.keep(address, lambda: fronts.is_followed, reload)
            try:
                await first_of(first_of(renewing, _work(service, fronts, membership)), stop.wait())
            finally:
                gateway.reporter.leave()


async def _work(service: Service, fronts: Fronts, membership: Membership) -> NoReturn:
    await service.until_started()
    fronts.report_soon()
    gc.freeze()
    name, workers = await fronts.given_name, len(service.workers)
    print(f"kvgate has joined {membership.url} as {name}, with {workers} worker(s).", flush=True)
    await service.until_failed()
