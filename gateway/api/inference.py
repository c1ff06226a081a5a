"""The inference routes, as one plain ASGI handler: read, fingerprint, relay."""

import re
from collections.abc import Callable
from functools import partial

from starlette.types import Receive, Scope

from engines.worker import Worker
from gateway.api.body import read_body
from gateway.api.digest import Digest, Rules, digest_form, digest_json
from gateway.api.offload import LARGE_BYTES
from gateway.api.replies import Responder
from gateway.api.routes import Route
from gateway.errors import Unavailable, UnknownResponse, WrongMethod
from gateway.proxy import headers
from gateway.proxy.events import Dialect
from gateway.proxy.relay import Job
from gateway.proxy.upstream import Call
from gateway.routing.fingerprint import Fingerprint
from gateway.service import Service

_FIRST_ID = re.compile(rb'"id": ?"([^"\\]{1,200})"')


async def handle(
    service: Service,
    route: Route,
    response_id: str | None,
    scope: Scope,
    receive: Receive,
    responder: Responder,
) -> None:
    if scope["method"] != route.method:
        raise WrongMethod(f"{route.path} takes {route.method}.")
    with service.admission():
        raw = await read_body(scope["headers"], receive, service.settings.max_body_size)
        if response_id:
            path, digest = route.path.format(id=response_id), Digest(None, Fingerprint())
            candidates = await _owner_of(service, response_id, "response_id")
        else:
            path, digest = route.path, await read_digest(service, route, scope, raw)
            candidates = partial(service.fleet.candidates, service.fleet.resolve(digest.model))
            if route.dialect is Dialect.RESPONSES and (response_id := digest.previous_response):
                candidates = await _owner_of(service, response_id, "previous_response_id")

        if query := scope["query_string"]:
            path += "?" + query.decode("latin-1")
        forwarded = headers.to_worker(scope["headers"])
        forwarded.append((b"x-request-id", responder.request_id.encode()))
        job = Job(
            responder.request_id,
            Call(route.method, path, forwarded, digest.rewritten or raw),
            route.dialect,
            digest.prompt,
            candidates,
            streamed=digest.streamed,
            session=digest.session,
            reason="response-id" if response_id else None,
            on_output=partial(_note_owner, service) if route.dialect is Dialect.RESPONSES else None,
        )
        await service.relay.serve(job, receive, responder)


async def read_digest(service: Service, route: Route, scope: Scope, raw: bytes) -> Digest:
    fleet, key = service.fleet, service.session_key
    rules = Rules(fleet.aliases, fleet.sole_model, key, route.computes, route.caches)
    if route.multipart:
        digest = digest_form(raw, headers.value(scope["headers"], b"content-type"), rules)
    elif len(raw) < LARGE_BYTES:
        digest = digest_json(raw, rules)
    else:
        digest = await service.offload.digest(raw, rules)
    if key and (session := headers.value(scope["headers"], key.lower().encode())):
        digest.session = session.decode("latin-1")
    return digest


async def _owner_of(
    service: Service, response_id: str, param: str
) -> Callable[[], tuple[Worker, ...]]:
    owner = await service.owners.find(response_id, service.fleet.available)
    incarnation = owner.incarnation if owner else None

    def candidates() -> tuple[Worker, ...]:
        if owner and owner.incarnation == incarnation and owner.is_expected:
            return (owner,)
        if not service.fleet.available or (owner and not owner.launch):
            raise Unavailable("The worker that may have that response is not ready.")
        raise UnknownResponse(
            "No worker has that response. Each keeps its own until it restarts, and only with "
            "`store` on and VLLM_ENABLE_RESPONSES_API_STORE=1. Send the whole conversation.",
            param,
        )

    return candidates


def _note_owner(service: Service, worker: Worker, opening: bytes) -> None:
    # A miss costs nothing but time: an id that is not on record is asked for.
    if match := _FIRST_ID.search(opening, 0, 1024):
        service.owners.record(match[1].decode(errors="replace"), worker)
