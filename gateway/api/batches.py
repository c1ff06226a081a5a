"""The routes of OpenAI's Batches API, and the list of all keys' batches for an admin."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from gateway.api.bodies import read_body
from gateway.api.dependencies import (
    BudgetDep,
    DiskDep,
    FleetDep,
    JobsDep,
    KeyDep,
    ReaderDep,
    SettingsDep,
)
from gateway.api.pages import page_of
from gateway.batches.records import Batch, unix_time
from gateway.batches.transfers import kept_seconds
from gateway.config.keys import NamedKey
from gateway.errors import BadRequest
from gateway.ingress.relayed_routes import JSON_PATHS, with_version

routes = APIRouter(tags=["Files and batches"])

MAX_BODY_BYTES = 128 << 10
MAX_WINDOW_DAYS = 30
SHOWN_TO_ADMIN = 100

_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class _NewBatch(BaseModel):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: _Metadata | None = Field(None, max_length=16)
    output_expires_after: dict[str, int | str] | None = None


_BODY = {"application/json": {"schema": _NewBatch.model_json_schema()}}


@routes.post("/v1/batches", openapi_extra={"requestBody": {"required": True, "content": _BODY}})
async def create_batch(
    request: Request,
    key: KeyDep,
    *,
    settings: SettingsDep,
    budget: BudgetDep,
    reader: ReaderDep,
    fleet: FleetDep,
    disk: DiskDep,
    jobs: JobsDep,
) -> dict[str, Any]:
    """Run the requests in an uploaded file, at background priority."""
    asked = await read_body(_NewBatch, request, budget, reader, MAX_BODY_BYTES)
    if with_version(asked.endpoint) not in JSON_PATHS:
        raise BadRequest(f"`endpoint` must be one of {', '.join(JSON_PATHS)}.", "endpoint")
    batch = Batch(
        owner=key.name,
        endpoint=asked.endpoint,
        input_file_id=asked.input_file_id,
        completion_window=asked.completion_window,
        metadata=asked.metadata,
        expires_at=unix_time() + _window_seconds(asked.completion_window),
        output_seconds=kept_seconds((asked.output_expires_after or {}).get("seconds"), settings),
        record_seconds=kept_seconds(None, settings),
        models=fleet.served_models(),
    )
    await disk.call(disk.store.add_batch, batch)
    jobs.look_now()
    return batch.describe()


@routes.get("/v1/batches")
async def list_batches(
    key: KeyDep,
    disk: DiskDep,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> dict[str, Any]:
    return page_of(await disk.call(disk.store.batches, key.name), after, limit)


@routes.get("/v1/batches/{id}")
async def get_batch(id: str, key: KeyDep, disk: DiskDep) -> dict[str, Any]:
    return (await disk.call(disk.store.batch, id, _required_owner(key))).describe()


@routes.post("/v1/batches/{id}/cancel")
async def cancel_batch(id: str, key: KeyDep, disk: DiskDep, jobs: JobsDep) -> dict[str, Any]:
    """Stop a batch. It keeps the results that it has."""
    await disk.call(disk.store.batch, id, _required_owner(key))
    batch = await disk.call(disk.store.update, id, Batch.cancel)
    jobs.look_now()
    return batch.describe()


@routes.get("/batches")
async def list_batches_of_all_keys(disk: DiskDep, jobs: JobsDep) -> list[dict[str, Any]]:
    """List the latest batches, each with its key, and the reason if this gateway can't run it."""
    return [
        batch.describe() | {"key": batch.owner, "obstacle": jobs.obstacle(batch)}
        for batch in await disk.call(disk.store.latest_batches, SHOWN_TO_ADMIN)
    ]


def _required_owner(key: NamedKey) -> str | None:
    """An admin may see and cancel any key's batch, though not read its files."""
    return None if key.role == "admin" else key.name


def _window_seconds(window: str) -> int:
    if match := re.fullmatch(r"([1-9][0-9]{0,3})([hd])", window):
        seconds = int(match[1]) * {"h": 3600, "d": 86400}[match[2]]
        if seconds <= MAX_WINDOW_DAYS * 86400:
            return seconds
    cause = f"`completion_window` must be hours or days up to {MAX_WINDOW_DAYS}d, such as 24h."
    raise BadRequest(cause, "completion_window")
