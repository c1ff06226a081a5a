"""The route that shows where a request would go, and why."""

from typing import Any

from fastapi import APIRouter, Request

from engines.tasks import now
from gateway.api.inference import parse_request
from gateway.priority import Priority
from gateway.request.parse import outline_json
from gateway.request.relayed_routes import CHAT
from gateway.scheduler.explain import explain
from gateway.scheduler.leases import Ticket

routes = APIRouter()
MAX_BYTES = 8 << 20


@routes.post("/explain")
async def explain_request(request: Request) -> dict[str, Any]:
    """Show how the request in the body would be routed, without sending it to an engine."""
    service, client = request.app.service, request["downstream"]
    with client.new_claim() as claim:
        raw = await client.read_body(claim, MAX_BYTES)
        with client.interruptible:
            parsed = await parse_request(service, CHAT, client, raw, Priority.NORMAL)
            parts = await service.parse_queue.parse(outline_json, raw, client.sender)
    fleet, router = service.fleet, service.router
    model = fleet.resolve(parsed.model)
    await router.recall(parsed.prompt, fleet.serving(model))
    ticket = Ticket(parsed.prompt, fleet.candidates(model), session=parsed.session, arrived=now())
    return {"model": model, **explain(router.scheduler, ticket, parts, now())}
