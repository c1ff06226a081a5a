"""The inference routes, as one plain ASGI handler: read, fingerprint, relay."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from starlette.types import Receive, Scope

from engines.worker import Worker
from gateway.api.body import FormBody, JsonBody, read_body
from gateway.api.replies import Responder
from gateway.api.routes import Route
from gateway.errors import Unavailable, UnknownResponse, WrongMethod
from gateway.proxy import headers
from gateway.proxy.events import Dialect
from gateway.proxy.relay import Job
from gateway.proxy.upstream import Call
from gateway.routing.fingerprint import Fingerprint, fingerprint
from gateway.routing.prompt import BYTES_PER_TOKEN, MEDIA_TOKENS
from gateway.service import Service

_FIRST_ID = re.compile(rb'"id": ?"([^"\\]{1,200})"')
_NO_PROMPT = Fingerprint()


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
            path, prompt, streamed = route.path.format(id=response_id), _NO_PROMPT, False
            candidates = await _owner_of(service, response_id, "response_id")
        else:
            body = _open(route, scope, raw)
            model = service.fleet.resolve(body.model)
            if body.model and body.model != model:
                raw = body.with_model(model)
            path, prompt = route.path, _prompt(route, model, body)
            streamed = bool(body.fields.get("stream"))
            candidates = partial(service.fleet.candidates, model)
            if response_id := _previous_response(route, body):
                candidates = await _owner_of(service, response_id, "previous_response_id")

        if query := scope["query_string"]:
            path += "?" + query.decode("latin-1")
        forwarded = headers.to_worker(scope["headers"])
        forwarded.append((b"x-request-id", responder.request_id.encode()))
        job = Job(
            responder.request_id,
            Call(route.method, path, forwarded, raw),
            route.dialect,
            prompt,
            candidates,
            streamed=streamed,
            reason="response-id" if response_id else None,
            on_output=partial(_note_owner, service) if route.dialect is Dialect.RESPONSES else None,
        )
        await service.relay.serve(job, receive, responder)


def _open(route: Route, scope: Scope, raw: bytes) -> JsonBody | FormBody:
    if route.multipart:
        return FormBody(raw, headers.value(scope["headers"], b"content-type"))
    return JsonBody(raw)


def _prompt(route: Route, model: str, body: JsonBody | FormBody) -> Fingerprint:
    if not route.computes:
        return _NO_PROMPT
    if route.caches and (prompt := fingerprint(model, body.fields)).tokens:
        return prompt
    # Nothing to match, so it is routed by load, and weighs what its size suggests.
    return Fingerprint(tokens=MEDIA_TOKENS if route.multipart else len(body.raw) // BYTES_PER_TOKEN)


def _previous_response(route: Route, body: JsonBody | FormBody) -> str | None:
    previous = body.fields.get("previous_response_id")
    return previous if route.dialect is Dialect.RESPONSES and isinstance(previous, str) else None


async def _owner_of(
    service: Service, response_id: str, param: str
) -> Callable[[], Sequence[Worker]]:
    owner = await service.owners.find(response_id, service.fleet.available)
    incarnation = owner.incarnation if owner else None

    def candidates() -> Sequence[Worker]:
        if owner and owner.incarnation == incarnation and owner.is_expected:
            return [owner]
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
