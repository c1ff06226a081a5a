"""Runs a joined host: a gateway of its own, whose only clients are its fronts."""

import gc
from collections.abc import Callable
from contextlib import aclosing
from typing import NoReturn
from urllib.parse import parse_qs

from fastapi import Request
from fastapi.responses import JSONResponse

from engines.tasks import StopRequests, first_of
from gateway.access.auth import require_admin
from gateway.access.cache_privacy import CONNECTOR_PATH, has_foreign_connector
from gateway.api.dependencies import read_body
from gateway.app import Gateway, serving
from gateway.config import Settings
from gateway.hosts import protocol
from gateway.http.downstream import Downstream
from gateway.http.server import Listener
from gateway.join.fronts import Fronts
from gateway.join.membership import Membership
from gateway.join.passage import pass_through
from gateway.join.reporter import Reporter
from gateway.runtime.service import Service, run_service
from gateway.runtime.sighup import handling_sighup


async def run_host(
    settings: Settings,
    read_settings: Callable[[], Settings],
    listener: Listener,
    address: protocol.Address,
    membership: Membership,
) -> None:
    """Serve the fronts until a stop signal, and then drain. Raise SetupError on a failure."""
    stop, fronts = StopRequests(), Fronts(membership.has_news.set)
    async with (
        run_service(settings, read_settings, fronts=fronts) as service,
        serving(service, listener, stop, gateway := HostGateway(service, fronts)),
        aclosing(membership),
        handling_sighup(service, stop.request),
    ):
        reload = service.reloader.reload_for_signal
        renewing = membership.keep(address, lambda: fronts.is_followed, reload)
        try:
            await first_of(first_of(renewing, _work(service, fronts, membership.url)), stop.wait())
        finally:
            gateway.reporter.leave()


async def _work(service: Service, fronts: Fronts, url: str) -> NoReturn:
    await service.until_started()
    fronts.report_soon()
    gc.freeze()
    name = await fronts.given_name
    print(f"kvgate has joined {url} as {name}, with {len(service.workers)} worker(s).", flush=True)
    await service.until_failed()


class HostGateway(Gateway):
    """A gateway with extra routes for its fronts: reports, demand, and access to each engine."""

    def __init__(self, service: Service, fronts: Fronts) -> None:
        super().__init__(service.settings)
        self._fronts = fronts
        service.workers.subscribe(fronts)
        self.reporter = Reporter(service, fronts)
        self.post(protocol.DEMAND_PATH)(self._note_demand)

    async def _serve_own_route(self, client: Downstream) -> None:
        scope = client.scope
        query = scope["query_string"].decode("latin-1")
        if client.path.startswith(protocol.WORKERS_PATH):
            require_admin(scope["key"])
            rest = scope["raw_path"].decode("latin-1").removeprefix(protocol.WORKERS_PATH)
            worker_id, slash, path = rest.partition("/")
            worker, target = self._fronts.workers.get(worker_id), slash + path
            if worker and target == CONNECTOR_PATH:
                answer = JSONResponse(await has_foreign_connector(worker))
                await answer(scope, client.receive, client.send)
            else:
                await pass_through(self.service, client, worker, target + f"?{query}" * bool(query))
        elif client.path == protocol.REPORTS_PATH:
            require_admin(scope["key"])
            await self.reporter.stream(client, parse_qs(query).get("front", [""])[0])
        else:
            await super()._serve_own_route(client)

    async def _note_demand(self, request: Request, front: str) -> None:
        demand = await read_body(protocol.Demand, request, protocol.MAX_REPORT_BYTES)
        self._fronts.note_demand(front, demand)
