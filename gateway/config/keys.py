"""Defines a named API key, and makes and hashes its secret."""

import hashlib
import secrets
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from gateway.config.field_types import Listed
from gateway.routing.priority import Priority


class NamedKey(BaseModel):
    """One entry of the config file's `keys` list: a key's hash, its role and its limits."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$")
    hash: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    role: Literal["inference", "admin"] = "inference"
    # An empty list allows every model.
    models: Listed[str] = []
    max_concurrent: int | None = Field(None, ge=1, le=100_000)
    requests_per_minute: int | None = Field(None, ge=1, le=100_000)
    priority: Priority = Priority.NORMAL


def new_secret() -> str:
    return f"kvg-{secrets.token_urlsafe(24)}"


def fingerprint_of(secret: bytes) -> str:
    """Return a key's hash. A key has 192 random bits, so it needs no salt and no slow hash."""
    return f"sha256:{hashlib.sha256(secret).hexdigest()}"
