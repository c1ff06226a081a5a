"""`POST /explain`."""

from typing import Any

from fastapi import APIRouter, Request

from engines.tasks import now
from gateway.api.dependencies import RunningService
from gateway.api.inference import parse_request
from gateway.ingress.body import read_body
from gateway.ingress.parse import outline_json
from gateway.ingress.relayed_routes import ROUTES
from gateway.routing.explain import explain
from gateway.routing.ticket import Ticket

router = APIRouter()
MAX_BYTES = 8 << 20


@router.post("/explain")
async def explain_request(service: RunningService, request: Request) -> dict[str, Any]:
    """Takes the body of a chat, completion, response or message. Nothing is sent or kept."""
    limit = min(MAX_BYTES, service.settings.max_body_size)
    raw = await read_body(request.scope["headers"], request.receive, limit, service.relay.deadlines)
    digest = await parse_request(service, ROUTES[0], request.scope, raw)
    parts = await service.offload.apply(outline_json, raw)
    model = service.fleet.resolve(digest.model)
    await service.router.recall(digest.prompt, service.fleet.serving(model))
    ticket = Ticket(
        digest.prompt, service.fleet.candidates(model), session=digest.session, arrived=now()
    )
    return {"model": model, **explain(service.router.scheduler, ticket, parts, now())}
