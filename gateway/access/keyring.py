"""Makes, edits, rotates and revokes keys while the gateway serves, and records who did it."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace
from pydantic import ValidationError

from gateway.access.key_sync import KeySync
from gateway.config.field_types import key_of, problem_of
from gateway.config.key_entries import Action, Change, Fields, KeyEntry
from gateway.config.keys import (
    DEFAULT_NAME,
    MAX_KEYS,
    NamedKey,
    Rotation,
    fingerprint_of,
    from_now,
    new_secret,
)
from gateway.config.live import LiveSettings
from gateway.errors import BadRequest, KeyExists, UnknownKey

log = logging.getLogger(__name__)

# A revoked key keeps its entry, or a gateway that has missed the revocation would bring it back.
MAX_ENTRIES = 20_000
MAX_CHANGES_OF_A_KEY = 20


class Author(NamedTuple):
    key_name: str
    client: str | None = None


class Keyring:
    """Changes keys by name. If two gateways made a key of one name at once, both keys change."""

    def __init__(self, settings: LiveSettings, sync: KeySync) -> None:
        self._settings = settings
        self._sync = sync
        self._lock = asyncio.Lock()

    def entry_of(self, key: NamedKey) -> KeyEntry:
        unchanged = KeyEntry(key.first_hash, key.name, amends_config=True)
        return self._sync.entries.get(key.first_hash, unchanged)

    def named(self, name: str) -> list[NamedKey]:
        if keys := [key for key in self._settings.current.keys if key.name == name]:
            return keys
        raise UnknownKey(f"No key is named {name[:100]!a}.")

    async def create(self, fields: Fields, author: Author) -> str:
        """Return the new key's secret."""
        secret = new_secret()
        key = checked(fields, {"hash": fingerprint_of(secret.encode())})
        async with self._changing() as changed:
            keys = self._settings.current.keys
            if key.name in (DEFAULT_NAME, *(each.name for each in keys)):
                raise KeyExists(
                    f"A key is named {key.name} already. Rotate it, or choose another name."
                )
            if len(keys) >= MAX_KEYS:
                raise BadRequest(f"There are {MAX_KEYS} keys. Revoke one first.")
            if len(self._sync.entries) >= MAX_ENTRIES:
                raise BadRequest(f"{MAX_ENTRIES} keys have been made. Rotate or edit one instead.")
            entry = KeyEntry(key.hash, key.name, amends_config=False)
            fields = key.model_dump(mode="json", exclude_defaults=True)
            changed.append(after(entry, "create", author, fields))
        return secret

    async def edit(self, name: str, patch: Fields, author: Author) -> None:
        if patch.get("name", name) != name:
            raise BadRequest("name: Usage goes by a key's name, so that can't change.", "name")
        async with self._changing() as changed:
            for key in self.named(name):
                edited = checked(patch, key.model_dump(mode="json"))
                values = edited.model_dump(mode="json", exclude_defaults=True)
                fields = {field: values.get(field) for field in patch if field != "name"}
                changed.append(after(self.entry_of(key), "edit", author, fields))

    async def rotate(self, name: str, overlap_seconds: float, author: Author) -> str:
        """Return the key's new secret. Its old one works for `overlap_seconds` more."""
        secret = new_secret()
        async with self._changing() as changed:
            key, *namesakes = self.named(name)
            ends = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=overlap_seconds)
            rotation = Rotation(first_hash=key.first_hash, old_hash=key.hash, old_expires=ends)
            fields = {
                "hash": fingerprint_of(secret.encode()),
                "rotation": rotation.model_dump(mode="json"),
            }
            changed.append(after(self.entry_of(key), "rotate", author, fields))
            changed += (after(self.entry_of(each), "revoke", author, {}) for each in namesakes)
        return secret

    async def revoke(self, name: str, author: Author) -> None:
        async with self._changing() as changed:
            changed += (after(self.entry_of(key), "revoke", author, {}) for key in self.named(name))

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[list[KeyEntry]]:
        """Yield a list. The entries that the block adds to it are then stored and put in force."""
        if self._settings.current.no_auth:
            # Otherwise anybody could make a key for another gateway that shares the data folder.
            raise BadRequest("This gateway asks for no key (no_auth), so it can't change any.")
        changed: list[KeyEntry] = []
        async with self._lock:
            await self._sync.catch_up()
            yield changed
            await self._sync.commit(changed)
        for entry in changed:
            change = entry.changes[-1]
            what = change.action, entry.name, json.dumps(change.fields)
            log.info("Key change: %s %s %s by=%s client=%s", *what, change.by, change.client)
        await self._sync.until_noticed()


def after(entry: KeyEntry, action: Action, author: Author, fields: Fields) -> KeyEntry:
    """Return the entry as it is after a change that sets these fields."""
    shown = {
        name: each for name, each in fields.items() if name not in ("name", "hash", "rotation")
    }
    changes = (*entry.changes, Change(time.time(), action, *author, shown))[-MAX_CHANGES_OF_A_KEY:]
    return replace(
        entry, fields=entry.fields | fields, revision=entry.revision + 1, changes=changes
    )


def checked(patch: Fields, before: Fields) -> NamedKey:
    """Return the key that results from applying `patch` to `before`, or raise BadRequest."""
    if unknown := patch.keys() - (known := NamedKey.model_fields.keys() - {"hash"}):
        name = min(unknown)[:100]
        raise BadRequest(f"{name!a} is not a key's field. Use {', '.join(sorted(known))}.", name)
    fields = _merged(before, patch)
    try:
        key = NamedKey(**fields | {"expires": from_now(fields.get("expires"))})
    except ValidationError as error:
        first = error.errors()[0]
        raise BadRequest(f"{key_of(first)}: {problem_of(first)}", str(first["loc"][0])) from None
    if "expires" in patch and key.has_expired:
        cause = "expires: That is in the past. A date means 00:00 UTC of that day."
        raise BadRequest(cause, "expires")
    return key


def _merged(before: object, patch: Fields) -> Fields:
    """Apply a JSON merge patch (RFC 7396), in which null removes a field."""
    fields = dict(before) if isinstance(before, dict) else {}
    for name, value in patch.items():
        fields[name] = _merged(fields.get(name), value) if isinstance(value, dict) else value
    return {name: value for name, value in fields.items() if value is not None}
