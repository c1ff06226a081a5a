"""The routes at which a key learns its own limits, what it has left, and how to connect a tool."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from gateway.access.budgets import budgets_of
from gateway.api.client_settings import CLIENTS, ModelAccess
from gateway.api.dependencies import KeyDep, ServiceDep
from gateway.config.keys import NamedKey
from gateway.errors import BadRequest, Busy
from gateway.runtime.service import Service

routes = APIRouter()

# The gateway stores only a key's hash, so the caller must replace this text with the key itself.
KEY_PLACEHOLDER = "YOUR_API_KEY"
_BaseUrl = Annotated[str | None, Query(pattern=r"^https?://[\w.:\[\]/%~-]+$", max_length=500)]


@routes.get("/v1/me")
async def me(service: ServiceDep, key: KeyDep) -> dict[str, Any]:
    """Describe the caller's key, with what is left of its budgets."""
    return describe_key(service, key) | {"clients": list(CLIENTS)}


@routes.get("/v1/me/connect")
async def connect(
    request: Request,
    service: ServiceDep,
    key: KeyDep,
    client: str,
    model: str | None = None,
    url: _BaseUrl = None,
) -> dict[str, Any]:
    """Return what `kvgate connect` prints. `url` is the gateway's, as the caller reaches it."""
    if not (app := CLIENTS.get(client)):
        raise BadRequest(f"`client` must be one of {', '.join(CLIENTS)}.", "client")
    name = model or next(iter(service.fleet.cards(key.models)), "")
    service.fleet.resolve(name, key.models)
    if not (card := service.fleet.card(name)).get("max_model_len"):
        raise Busy("The model's context length is not known until a request has started it.")
    access = ModelAccess.to((url or str(request.base_url)).rstrip("/"), KEY_PLACEHOLDER, card)
    return {
        "model": access.model,
        "instruction": app.instruction,
        "settings": app.settings(access),
        "key_placeholder": KEY_PLACEHOLDER,
        "warning": app.warning_about(access),
    }


def describe_key(service: Service, key: NamedKey) -> dict[str, Any]:
    day, tokens_today = service.ledger.today(), service.ledger.tokens_today(key.account)
    budgets = budgets_of(key, day, tokens_today)
    return key.model_dump(mode="json", exclude={"hash"}) | {
        "tokens_today": tokens_today,
        "tokens_this_month": day.earlier_in_month[key.account] + tokens_today,
        "budgets": [each._asdict() | {"tokens_left": each.tokens_left} for each in budgets],
    }
