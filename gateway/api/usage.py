"""The routes that say who has used what, in sums and request by request."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, Any

import fastapi
import msgspec
from fastapi.responses import Response

from gateway.api.dependencies import KeyDep, ServiceDep
from gateway.config.keys import Limits
from gateway.errors import Unavailable
from gateway.usage.history import Search
from gateway.usage.store import Query

routes = fastapi.APIRouter()

REPORT_SECONDS = 30
_LIMITS = {*Limits.model_fields, "expires", "models", "per_user"}


@routes.get("/usage")
async def usage(
    key: KeyDep, service: ServiceDep, by: str = "key", since: str | None = None
) -> Response:
    """Sum requests and tokens. An inference key gets only its own, and its limits."""
    ledger, is_admin = service.ledger, key.role == "admin"
    query = Query.parse(by, since, None if is_admin else key.name)
    report = query.report(await _in_time(ledger.report(query)))
    limits = key.model_dump(mode="json", include=_LIMITS)
    limits["tokens_today"] = ledger.tokens_today(key.name)
    report["limits"] = None if is_admin else limits
    report["problem"] = ledger.problem
    if ledger.problem and not is_admin:
        report["problem"] = "The latest usage is missing, because the gateway can't save it."
    return Response(msgspec.json.encode(report), media_type="application/json")


@routes.get("/requests")
async def requests(service: ServiceDep, search: Annotated[Search, fastapi.Query()]) -> Response:
    """Search the history of requests. The durations in the reply are in seconds."""
    service.observer.flush()
    found = await _in_time(service.history.find(search))
    report = {"requests": found, "problem": service.history.problem}
    return Response(msgspec.json.encode(report), media_type="application/json")


async def _in_time(rows: Awaitable[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    try:
        return await asyncio.wait_for(rows, REPORT_SECONDS)
    except TimeoutError:
        raise Unavailable(f"The data folder gave no answer in {REPORT_SECONDS} s.") from None
