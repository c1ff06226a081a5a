"""The routes of OpenAI's Files and Batches API, and an admin's list of all keys' batches."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field

from gateway.api.dependencies import KeyDep, ServiceDep, read_body
from gateway.batches.records import Batch, StoredFile, unix_time
from gateway.batches.transfers import kept_seconds
from gateway.config.keys import NamedKey
from gateway.errors import BadRequest, UnknownModel
from gateway.fleet.registry import Fleet
from gateway.request.relayed_routes import JSON_PATHS, with_version

routes = APIRouter(tags=["Files and batches"])

MAX_BODY_BYTES = 128 << 10
MAX_WINDOW_DAYS = 30
SHOWN_TO_ADMIN = 100

T = TypeVar("T", Batch, StoredFile)
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class _NewBatch(BaseModel):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: _Metadata | None = Field(None, max_length=16)
    output_expires_after: dict[str, int | str] | None = None


_BODY = {"application/json": {"schema": _NewBatch.model_json_schema()}}
_FIELDS = {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}}
_FORM = {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS}}}


async def _own_file(id: str, key: KeyDep, service: ServiceDep) -> StoredFile:
    return await service.disk.call(service.disk.store.file, id, await service.disk.owner(key))


async def _shown_batch(id: str, key: KeyDep, service: ServiceDep) -> Batch:
    """An admin may see and cancel the batch of any of the gateway's keys, but not its files."""
    owner = await service.disk.owner(key)

    def is_shown(batch: Batch) -> bool:
        return batch.owner == owner or (key.role == "admin" and service.jobs.is_known(batch))

    return await service.disk.call(service.disk.store.batch, id, is_shown)


_OwnFile = Annotated[StoredFile, Depends(_own_file)]
_ShownBatch = Annotated[Batch, Depends(_shown_batch)]


async def _download(request: Request, file: _OwnFile, service: ServiceDep) -> AsyncIterator[object]:
    """Yield a reply that streams a file at the client's pace. FastAPI closes the file after it."""

    async def pieces() -> AsyncIterator[bytes]:
        while piece := await read():
            yield piece
            await request["downstream"].flush()

    headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
    with service.admission:
        async with service.transfers.download(file) as read:
            yield StreamingResponse(pieces(), 200, headers, "application/octet-stream")


@routes.post("/v1/files", openapi_extra={"requestBody": {"required": True, "content": _FORM}})
async def upload_file(request: Request, key: KeyDep, service: ServiceDep) -> dict[str, Any]:
    """Store the input of a batch."""
    with service.admission:
        return (await service.transfers.upload(key, request["downstream"])).describe()


@routes.get("/v1/files")
async def list_files(
    key: KeyDep,
    service: ServiceDep,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    files = await service.disk.call(service.disk.store.files, await service.disk.owner(key))
    files = files[::-1] if order == "asc" else files

    def is_shown(file: StoredFile) -> bool:
        return file.is_available and purpose in (None, file.purpose)

    return JSONResponse(_page_of(files, after, limit, StoredFile.describe, is_shown))


@routes.get("/v1/files/{id}")
async def get_file(file: _OwnFile) -> dict[str, Any]:
    return file.describe()


@routes.get("/v1/files/{id}/content", response_class=Response)
async def get_file_content(reply: Annotated[Response, Depends(_download)]) -> Response:
    return reply


@routes.delete("/v1/files/{id}")
async def delete_file(file: _OwnFile, service: ServiceDep) -> dict[str, Any]:
    """Delete a file. A batch that has it as its input still runs to its end."""
    await service.disk.call(service.disk.store.delete_file, file)
    return {"id": file.id, "object": "file", "deleted": True}


@routes.post("/v1/batches", openapi_extra={"requestBody": {"required": True, "content": _BODY}})
async def create_batch(request: Request, key: KeyDep, service: ServiceDep) -> dict[str, Any]:
    """Run the requests in an uploaded file, at background priority."""
    asked = await read_body(_NewBatch, request, MAX_BODY_BYTES)
    if with_version(asked.endpoint) not in JSON_PATHS:
        raise BadRequest(f"`endpoint` must be one of {', '.join(JSON_PATHS)}.", "endpoint")
    models = _usable_names(service.fleet, key)
    output_seconds = (asked.output_expires_after or {}).get("seconds")
    batch = Batch(
        owner=await service.disk.owner(key),
        key_name=key.name,
        gateway=service.jobs.gateway_identity,
        endpoint=asked.endpoint,
        input_file_id=asked.input_file_id,
        completion_window=asked.completion_window,
        metadata=asked.metadata,
        expires_at=unix_time() + _window_seconds(asked.completion_window),
        output_seconds=kept_seconds(output_seconds, service.settings),
        record_seconds=kept_seconds(None, service.settings),
        models=models,
        weights={name: weights for name in models if (weights := service.fleet.weights_of(name))},
    )
    await service.disk.call(service.disk.store.add_batch, batch)
    service.jobs.look_now()
    return batch.describe()


@routes.get("/v1/batches")
async def list_batches(
    key: KeyDep,
    service: ServiceDep,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> dict[str, Any]:
    batches = await service.disk.call(service.disk.store.batches, await service.disk.owner(key))
    return _page_of(batches, after, limit, lambda each: each.describe(service.jobs.obstacle(each)))


@routes.get("/v1/batches/{id}")
async def get_batch(batch: _ShownBatch, service: ServiceDep) -> dict[str, Any]:
    return batch.describe(service.jobs.obstacle(batch))


@routes.post("/v1/batches/{id}/cancel")
async def cancel_batch(batch: _ShownBatch, service: ServiceDep) -> dict[str, Any]:
    """Stop a batch. It keeps the results that it has."""
    batch = await service.disk.call(service.disk.store.update, batch.id, Batch.cancel)
    service.jobs.look_now()
    return batch.describe()


@routes.get("/batches")
async def list_batches_of_all_keys(service: ServiceDep) -> list[dict[str, Any]]:
    """List the latest batches of all keys, each with its key's name and any reason why it waits."""
    disk, jobs, listed = service.disk, service.jobs, []
    for batch in await disk.call(disk.store.latest_batches, SHOWN_TO_ADMIN, jobs.is_known):
        obstacle = jobs.obstacle(batch)
        more = {"key": batch.key_name, "obstacle": obstacle.message if obstacle else None}
        listed.append(batch.describe() | more)
    return listed


def _page_of(
    items: Sequence[T],
    after: str | None,
    limit: int,
    describe: Callable[[T], dict[str, Any]],
    is_shown: Callable[[T], bool] = bool,
) -> dict[str, Any]:
    """Return one page of a list, starting after the item with the id `after`.

    If that item has gone, as when a client deletes files while it lists them, start from the top.
    """
    start = next((index + 1 for index, item in enumerate(items) if item.id == after), 0)
    following = list(filter(is_shown, items[start:]))
    shown = following[:limit]
    return {
        "object": "list",
        "data": list(map(describe, shown)),
        "first_id": shown[0].id if shown else None,
        "last_id": shown[-1].id if shown else None,
        "has_more": len(following) > limit,
    }


def _usable_names(fleet: Fleet, key: NamedKey) -> list[str]:
    """Return the models, aliases, patterns and presets that a key can use now."""
    usable = []
    for name in dict.fromkeys([*fleet.served_models(), *fleet.names.targets]):
        with suppress(UnknownModel):
            fleet.resolve(name, key.models)
            usable.append(name)
    return usable


def _window_seconds(window: str) -> int:
    if match := re.fullmatch(r"([1-9][0-9]{0,3})([hd])", window):
        seconds = int(match[1]) * {"h": 3600, "d": 86400}[match[2]]
        if seconds <= MAX_WINDOW_DAYS * 86400:
            return seconds
    cause = f"`completion_window` must be hours or days up to {MAX_WINDOW_DAYS}d, such as 24h."
    raise BadRequest(cause, "completion_window")
