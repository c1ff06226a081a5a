"""The inference routes, as one plain ASGI handler: read, fingerprint, relay."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from starlette.types import Receive, Scope, Send

from engines.workers.worker import Worker
from gateway.config.keys import NamedKey
from gateway.errors import Unavailable, UnknownResponse, WrongMethod
from gateway.ingress.body import read_body
from gateway.ingress.parse import ParsedRequest, Rules, parse_form_request, parse_json_request
from gateway.ingress.relayed_routes import Route
from gateway.proxy import headers
from gateway.proxy.record import RequestRecord
from gateway.proxy.relay import RelayRequest
from gateway.proxy.sse import Dialect
from gateway.proxy.upstream import Call
from gateway.routing.fingerprint import Fingerprint
from gateway.runtime.service import Service

_UNLIMITED = nullcontext()
_FIRST_ID = re.compile(rb'"id": ?"([^"\\]{1,200})"')


class Inference:
    """One request on a relayed route."""

    def __init__(
        self, service: Service, key: NamedKey, record: RequestRecord, scope: Scope
    ) -> None:
        self._service = service
        self._key = key
        self._record = record
        self._scope = scope

    async def handle(
        self, route: Route, response_id: str | None, receive: Receive, send: Send
    ) -> None:
        service, key = self._service, self._key
        if self._scope["method"] != route.method:
            raise WrongMethod(f"{route.path} takes {route.method}.")
        limited = key.max_concurrent or key.requests_per_minute
        with service.admission():
            async with service.quotas.seat(key) if limited else _UNLIMITED:
                raw = await read_body(
                    self._scope["headers"],
                    receive,
                    service.settings.max_body_size,
                    service.relay.deadlines,
                )
                job, record = await self._job(route, response_id, raw), self._record
                try:
                    await service.relay.serve(job, receive, send)
                except Unavailable:
                    if not record.model or service.fleet.serving(record.model):
                        raise
                    # A reload took its model away while it waited; its alias may lead elsewhere.
                    await service.relay.serve(
                        await self._job(route, response_id, raw), receive, send
                    )

    async def _job(self, route: Route, response_id: str | None, raw: bytes) -> RelayRequest:
        service, scope, record = self._service, self._scope, self._record
        if response_id:
            path, digest = route.path.format(id=response_id), ParsedRequest(None, Fingerprint())
            candidates = await self._owner_of(response_id, "response_id")
        else:
            path, digest = route.path, await parse_request(service, route, scope, raw)
            record.model = service.fleet.resolve(digest.model, self._key.models)
            candidates = partial(service.fleet.candidates, record.model)
            if route.dialect is Dialect.RESPONSES and (response_id := digest.previous_response):
                candidates = await self._owner_of(response_id, "previous_response_id")
        if query := scope["query_string"]:
            path += "?" + query.decode("latin-1")
        forwarded = headers.to_worker(scope["headers"])
        forwarded.append((b"x-request-id", record.id.encode()))
        record.streamed = digest.streamed
        return RelayRequest(
            record,
            Call(route.method, path, forwarded, digest.rewritten or raw),
            route.dialect,
            digest.prompt,
            candidates,
            streamed=digest.streamed,
            session=digest.session,
            is_background=headers.value(forwarded, b"x-kvgate-batch") == b"1",
            reason="response-id" if response_id else None,
            on_output=self._note_owner if route.dialect is Dialect.RESPONSES else None,
        )

    async def _owner_of(self, response_id: str, param: str) -> Callable[[], tuple[Worker, ...]]:
        fleet, allowed = self._service.fleet, self._key.models
        owner = await self._service.owners.find(response_id, fleet.available)
        if owner and not any(fleet.permits(allowed, model) for model in owner.models):
            owner = None
        incarnation = owner.incarnation if owner else None

        def candidates() -> tuple[Worker, ...]:
            if owner and owner.incarnation == incarnation and owner in fleet.available:
                return (owner,)
            if not fleet.available or (owner in fleet.workers and owner and not owner.launch):
                raise Unavailable("The worker that may have that response is not ready.")
            raise UnknownResponse(
                "No worker has that response. Each keeps its own until it restarts, and only with "
                "`store` on and VLLM_ENABLE_RESPONSES_API_STORE=1. Send the whole conversation.",
                param,
            )

        return candidates

    def _note_owner(self, worker: Worker, opening: bytes) -> None:
        # A miss costs nothing but time: an id that is not on record is asked for.
        if match := _FIRST_ID.search(opening, 0, 1024):
            self._service.owners.record(match[1].decode(errors="replace"), worker)


async def parse_request(service: Service, route: Route, scope: Scope, raw: bytes) -> ParsedRequest:
    fleet, key = service.fleet, service.session_key
    rules = Rules(fleet.aliases, fleet.sole_model, key, route.computes, route.caches)
    if route.multipart:
        digest = parse_form_request(raw, headers.value(scope["headers"], b"content-type"), rules)
    else:
        digest = await service.offload.apply(partial(parse_json_request, rules=rules), raw)
    if key and (session := headers.value(scope["headers"], key.lower().encode())):
        digest.session = session.decode("latin-1")
    return digest
