"""The routes that list, make, edit, rotate and revoke keys."""

import asyncio
import heapq
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, RootModel

from gateway.access.keyring import Author
from gateway.api.dependencies import ServiceDep, read_body
from gateway.api.me import describe_key
from gateway.config.key_entries import Fields
from gateway.config.keys import NamedKey, RotatedKey
from gateway.database import StorageError
from gateway.runtime.service import Service
from gateway.usage.store import Query

routes = APIRouter()

MAX_BYTES = 16 << 10
MAX_CHANGES_SHOWN = 200
LAST_USE_SECONDS = 10
_NOT_CACHED = {"cache-control": "no-store"}


class _Overlap(BaseModel, extra="forbid"):
    overlap_seconds: float = Field(3600, ge=0, le=30 * 86400)


@routes.get("/keys")
async def list_keys(service: ServiceDep) -> dict[str, Any]:
    """List the named keys, without their secrets, and the latest changes to them."""
    used_at = {}
    # Keys can still be managed while the usage can't be read.
    with suppress(StorageError, TimeoutError):
        async with asyncio.timeout(LAST_USE_SECONDS):
            used_at = {row["key"]: row["last_used"] for row in await service.ledger.report(Query())}
    keys = sorted(service.settings.keys, key=lambda key: key.name)
    changes = ((each, e.name) for e in service.key_sync.entries.values() for each in e.changes)
    latest = heapq.nlargest(MAX_CHANGES_SHOWN, changes, key=lambda pair: pair[0].time)
    return {
        "keys": [_describe(service, key) | {"last_used": used_at.get(key.name)} for key in keys],
        "changes": [{"name": name, **msgspec.structs.asdict(each)} for each, name in latest],
        "problem": service.key_sync.problem,
    }


@routes.post("/keys")
async def create_key(request: Request, service: ServiceDep) -> JSONResponse:
    """Make a key from the body's fields. The reply's `key` is its secret, shown only this once."""
    fields = (await read_body(RootModel[Fields], request, MAX_BYTES)).root
    secret = await service.keyring.create(fields, _author(request))
    return _reply(service, str(fields["name"]), key=secret)


@routes.patch("/keys/{name}")
async def edit_key(name: str, request: Request, service: ServiceDep) -> JSONResponse:
    """Set the fields that are given, also inside `per_user`. Null gives a field its default."""
    patch = (await read_body(RootModel[Fields], request, MAX_BYTES)).root
    await service.keyring.edit(name, patch, _author(request))
    return _reply(service, name)


@routes.post("/keys/{name}/rotate")
async def rotate_key(name: str, request: Request, service: ServiceDep) -> JSONResponse:
    """Give the key a new secret. The old one works for `overlap_seconds` more."""
    asked = await read_body(_Overlap, request, MAX_BYTES, if_empty=b"{}")
    secret = await service.keyring.rotate(name, asked.overlap_seconds, _author(request))
    return _reply(service, name, key=secret)


@routes.delete("/keys/{name}")
async def revoke_key(name: str, request: Request, service: ServiceDep) -> dict[str, Any]:
    await service.keyring.revoke(name, _author(request))
    return {"name": name, "deleted": True, "problem": _problem(service)}


def _author(request: Request) -> Author:
    return Author(request["key"].name, request["downstream"].address)


def _reply(service: Service, name: str, **more: str) -> JSONResponse:
    described = _describe(service, service.keyring.named(name)[0])
    return JSONResponse(described | more | {"problem": _problem(service)}, headers=_NOT_CACHED)


def _problem(service: Service) -> str | None:
    if service.redis and not service.settings.api_key:
        return (
            "Without --api-key, this change reaches only the gateways that share the data folder."
        )
    if service.redis and service.redis.problem:
        return (
            "Redis is unusable. Gateways with another data folder get this change once it is back."
        )
    return None


def _describe(service: Service, key: NamedKey) -> dict[str, Any]:
    entry = service.keyring.entry_of(key)
    old_expires = key.rotation.old_expires.isoformat() if isinstance(key, RotatedKey) else None
    return describe_key(service, key) | {
        "id": key.identity,
        "source": "config" if entry.amends_config else "api",
        "overridden": sorted(entry.fields.keys() - {"rotation"}) if entry.amends_config else [],
        "old_key_expires": old_expires,
    }
