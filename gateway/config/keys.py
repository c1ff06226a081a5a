"""Defines a named API key, and makes and hashes its secret."""

import hashlib
import hmac
import re
import secrets
import time
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator

from gateway.config.field_types import Listed
from gateway.priority import Priority

# The name of the key that --api-key sets, and of the cache group that it belongs to.
DEFAULT_NAME = "default"
MAX_KEYS = 1000
MAX_USERS = 10_000

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$")]


class Limits(BaseModel, extra="forbid"):
    max_concurrent: int | None = Field(None, ge=1, le=100_000)
    requests_per_minute: int | None = Field(None, ge=1, le=100_000)
    tokens_per_day: int | None = Field(None, ge=1, le=10**15)
    tokens_per_month: int | None = Field(None, ge=1, le=10**15)
    # With this, a request past `max_concurrent` waits for its turn, and is not refused.
    queue: bool = False


class PerUser(Limits):
    """The limits of each of the people that a key acts for."""

    # This many people may use the key in one day.
    max_users: int = Field(1000, ge=1, le=MAX_USERS)


class NamedKey(Limits, coerce_numbers_to_str=True):
    """Describes an API key by its hash, its role and its limits."""

    name: _Name
    hash: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    role: Literal["inference", "admin", "metrics", "host"] = "inference"
    # An empty list allows every model.
    models: Listed[str] = []
    priority: Priority = Priority.NORMAL
    # Keys share cached KV only within their group. The --api-key is in the group `default`.
    cache_group: _Name | None = None
    expires: datetime | None = None
    per_user: PerUser | None = None

    @field_validator("expires")
    @classmethod
    def _in_utc(cls, moment: datetime | None) -> datetime | None:
        # pydantic would read `expires: 30` as the thirtieth second of 1970.
        if moment and moment.year < 2000:
            raise ValueError("write a date such as 2027-01-31, or a time such as 2027-01-31T18:00Z")
        if moment and not moment.tzinfo:
            return moment.replace(tzinfo=UTC)
        return moment

    @cached_property
    def identity(self) -> str:
        """Return the id that owns this key's files, batches, stored responses and cached KV.

        The key's name would not do, since another gateway or a later key may have the same name.
        """
        return hashlib.sha256(f"identity:{self.first_hash}".encode()).hexdigest()[:32]

    @property
    def first_hash(self) -> str:
        return self.hash

    def by_hash(self) -> "dict[str, NamedKey]":
        """Map the hash of each of the key's secrets to the key. A rotated key has two."""
        return {self.hash: self}

    @cached_property
    def private_cache(self) -> str | None:
        """Name the KV cache partition of this key or its group. The default one is None."""
        if DEFAULT_NAME in (self.name, self.cache_group):
            return None
        # A group's name can't hold a colon, so it never collides with a `key:` name.
        return self.cache_group or f"key:{self.identity}"

    @cached_property
    def account(self) -> str:
        """Return the name under which limits, budgets and fair queueing count a request."""
        return self.name

    @property
    def title(self) -> str:
        """Return how an error message about a limit begins, as in "The key ann"."""
        return f"The key {self.name}"

    @cached_property
    def has_budget(self) -> bool:
        """Return whether the key has a token budget, for itself or for each of its people."""
        limits = filter(None, (self, self.per_user))
        return any(each.tokens_per_day or each.tokens_per_month for each in limits)

    def for_user(self, user: str) -> "Person":
        fields = {name: getattr(self, name) for name in NamedKey.model_fields}
        own = {name: getattr(self.per_user or Limits(), name) for name in Limits.model_fields}
        return Person.model_construct(**fields | own, user=user, key=self)

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires.timestamp() <= time.time()


class FrontKey(NamedKey):
    """The key with which another kvgate calls this one as a backend. It may also read /metrics."""


class Rotation(BaseModel):
    first_hash: str
    # The hash of the previous secret, which still works until `old_expires`.
    old_hash: str
    old_expires: datetime


class RotatedKey(NamedKey):
    """A key whose secret was replaced. It keeps its identity, and so its files and cached KV."""

    rotation: Rotation = Field(exclude=True)

    @property
    def first_hash(self) -> str:
        return self.rotation.first_hash

    def by_hash(self) -> dict[str, NamedKey]:
        expires = min(filter(None, (self.expires, self.rotation.old_expires)))
        old = self.model_copy(update={"hash": self.rotation.old_hash, "expires": expires})
        return {old.hash: old, self.hash: self}


class Person(NamedKey):
    """One user of an application's key, with the `per_user` limits and an identity of their own."""

    user: str
    key: NamedKey

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(f"person:{self.key.identity}:{self.user}".encode()).hexdigest()[:32]

    @cached_property
    def account(self) -> str:
        return account_of(self.name, self.user)

    @property
    def title(self) -> str:
        return f"The account of {self.user}"

    @cached_property
    def has_budget(self) -> bool:
        return self.key.has_budget


def from_now(expires: object) -> object:
    """Turn "30d" into a date. Config files can't use this form: each reload would extend it."""
    if isinstance(expires, str) and (days := re.fullmatch(r"([1-9][0-9]{0,4})d", expires)):
        return (datetime.now(UTC) + timedelta(int(days[1]))).isoformat(timespec="seconds")
    return expires


def account_of(key_name: str, user: str) -> str:
    """Name a person's account. The user id is hashed, since the name goes into paths and Redis."""
    return f"{key_name}+{hashlib.sha256(user.encode()).hexdigest()[:32]}"


def new_secret() -> str:
    return f"kvg-{secrets.token_urlsafe(24)}"


def inference_key_of(admin_secret: str) -> str:
    """Derive from the admin's key a second key, which allows inference but no admin routes."""
    return _derived_key(admin_secret, b"inference")


def front_key_of(admin_secret: str) -> str:
    """Derive the key with which a gateway calls a backend kvgate that has the same `api_key`."""
    return _derived_key(admin_secret, b"front")


def _derived_key(secret: str, purpose: bytes) -> str:
    return "kvg-" + hmac.new(secret.encode(), purpose, "sha256").hexdigest()[:48]


def fingerprint_of(secret: bytes) -> str:
    """Return a key's hash. A key has 192 random bits, so it needs no salt and no slow hash."""
    return f"sha256:{hashlib.sha256(secret).hexdigest()}"
