"""A front's connection to one joined host: reads its reports, and tells it of waiting requests."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn
from urllib.parse import urlencode

import msgspec

from engines.tasks import Changes, background, first_of, now, until_set
from engines.text import printable
from engines.vllm.client import BAD_JSON, EngineClient, EngineFault
from engines.vllm.endpoint import Endpoint
from gateway.errors import BadRequest, Unavailable, UpstreamError, WorkerFailed
from gateway.hosts import protocol
from gateway.hosts.protocol import Address, Claim, Demand, Report, Waiting
from gateway.http.upstream import Upstream

# A host's silence is counted in timer ticks, not by the clock, so a stalled front drops no host.
LATE_AFTER_BEATS = 3
LOST_AFTER_BEATS = 7
# A new connection costs a TLS handshake and TCP's slow start, so idle ones are kept long.
IDLE_SECONDS = 120


class HostLost(Exception):
    """The front can no longer follow a host. The message says why."""


class Link:
    def __init__(self, address: Address, front_id: str) -> None:
        """Raise ssl.SSLError if the address has no valid certificate."""
        # Only the host's own certificate is trusted, so the name in it does not matter.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname = False
        tls.load_verify_locations(cadata=address.certificate.encode("ascii", "replace").decode())
        self._endpoint = Endpoint(
            address.url, key=address.secret, tls=tls, idle_seconds=IDLE_SECONDS
        )
        self._client = EngineClient(self._endpoint)
        self._query = f"?front={front_id}"
        self._silent_beats = 0
        self._is_open = True
        self._demand = Demand()
        self._demand_changed = asyncio.Event()
        self._reported_serial = 0
        self._reports = Changes()

    def is_late(self) -> bool:
        return self._silent_beats >= LATE_AFTER_BEATS

    def endpoint_of(self, worker_id: str) -> Endpoint:
        return replace(self._endpoint, url=self._endpoint.url + protocol.WORKERS_PATH + worker_id)

    async def follow(
        self, on_report: Callable[[Report], None], on_beat: Callable[[], None]
    ) -> None:
        """Return once the host has left in good order, or else raise HostLost."""
        try:
            async with background(self._send_demand()):
                await first_of(self._read_reports(on_report), self._count_silence(on_beat))
        finally:
            self._is_open = False
            self._reports.notify()
            await self._client.aclose()

    def set_host_name(self, name: str) -> None:
        self._demand.host_name = name
        self._demand_changed.set()

    def set_demand(self, needs: list[Waiting], claims: list[Claim]) -> None:
        if _outline(needs, claims) != _outline(self._demand.needs, self._demand.claims):
            self._demand_changed.set()
        self._demand.needs, self._demand.claims = needs, claims

    async def call(self, method: str, path: str, query: dict[str, object], seconds: float) -> Any:
        """Send an operator's request to the host, and return once a report shows its effect."""
        target = f"{path}?{urlencode({k: v for k, v in query.items() if v is not None})}"
        try:
            calling = self._client.call(method, target, seconds=seconds)
            status, body = await first_of(calling, self._until_closed())
            answer = msgspec.json.decode(body)
            message = printable(answer["error"]["message"]) if status != 200 else ""
        except (EngineFault, *BAD_JSON) as fault:
            raise Unavailable(f"The worker's host gave no answer: {fault}.") from None
        if status != 200:
            kinds = {BadRequest.status: BadRequest, Unavailable.status: Unavailable}
            raise kinds.get(status, WorkerFailed)(message)
        if method != "GET":
            self._demand.serial = serial = self._demand.serial + 1
            self._demand_changed.set()
            await self._reports.until(lambda: self._reported_serial >= serial or not self._is_open)
        return answer

    async def _until_closed(self) -> NoReturn:
        await self._reports.until(lambda: not self._is_open)
        raise EngineFault("it has left")

    async def _read_reports(self, on_report: Callable[[Report], None]) -> None:
        upstream, reader = Upstream(self._endpoint), protocol.ReportReader()
        try:
            connection = await upstream.send("GET", protocol.REPORTS_PATH + self._query, [], ())
        except UpstreamError as error:
            raise HostLost(f"{error} at {self._endpoint.url}") from None
        try:
            if connection.status != 200:
                raise HostLost(f"it answers with HTTP {connection.status}")
            while data := await connection.read():
                self._silent_beats = 0
                for report in reader.feed(data):
                    on_report(report)
                    self._reported_serial = report.serial
                self._reports.notify()
        except UpstreamError:
            raise HostLost("its connection broke") from None
        except (ValueError, RecursionError) as error:
            cause = f"its report can't be read ({error}); give it the front's version of kvgate"
            raise HostLost(cause) from None
        finally:
            connection.abort()

    async def _count_silence(self, on_beat: Callable[[], None]) -> NoReturn:
        while self._silent_beats < LOST_AFTER_BEATS:
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
            self._silent_beats += 1
            on_beat()
        raise HostLost(f"it has fallen silent at {self._endpoint.url}")

    async def _send_demand(self) -> NoReturn:
        """Post the demand at each change, and repeat it, since the host lets an old one expire."""
        demand, target = self._demand, protocol.DEMAND_PATH + self._query
        while True:
            has_demand = demand.needs or demand.claims or self._reported_serial < demand.serial
            seconds = protocol.HEARTBEAT_SECONDS if has_demand else protocol.IDLE_DEMAND_SECONDS
            await until_set(self._demand_changed, seconds)
            demand.time = now()
            with suppress(EngineFault):
                await self._client.call("POST", target, demand.model_dump(mode="json"))


def _outline(needs: list[Waiting], claims: list[Claim]) -> list[tuple[object, ...]]:
    """Return the fields of a demand whose change is urgent. The rest can wait for a heartbeat."""
    return [(n.workers, n.is_background) for n in needs] + [(c.worker, c.right) for c in claims]
