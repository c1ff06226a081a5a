"""Defines what the API has done to each key, and works out which keys are in force."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec
from pydantic import ValidationError

from gateway.config.keys import NamedKey, RotatedKey

Fields = dict[str, Any]
Action = Literal["create", "edit", "rotate", "revoke"]


class Change(msgspec.Struct, frozen=True):
    """The field names are public: GET /keys shows them."""

    time: float
    action: Action
    # These are the name of the admin's key that made the change, and the address of its client.
    by: str
    client: str | None
    fields: Fields


class KeyEntry(msgspec.Struct, frozen=True):
    """A key that the API has made, or the API's amendments to a key of the config file."""

    # This is the hash of the key's first secret.
    id: str
    name: str
    # Amendments count only while the config file has their key, so deleting that still revokes it.
    amends_config: bool
    # None stands for a field's default, whatever the config file has.
    fields: Fields = {}
    revision: int = 0
    # These are the latest changes, the newest last.
    changes: tuple[Change, ...] = ()
    format: Literal[1] = 1

    @property
    def is_revoked(self) -> bool:
        return bool(self.changes) and self.changes[-1].action == "revoke"

    def replaces(self, other: "KeyEntry | None") -> bool:
        """All gateways pick the same of two copies, and no other change undoes a revocation."""
        return other is None or self._rank > other._rank

    @property
    def _rank(self) -> tuple[bool, int, list[float]]:
        return self.is_revoked, self.revision, [change.time for change in self.changes]


def keys_in_force(listed: Iterable[NamedKey], entries: Mapping[str, KeyEntry]) -> list[NamedKey]:
    """Apply the API's `entries`, which are by id, to the keys `listed` in the config file."""
    by_hash = {key.hash: key for key in listed}
    keys = [key for key in by_hash.values() if key.hash not in entries]
    for entry in entries.values():
        base = by_hash.get(entry.id)
        if not entry.is_revoked and (base or not entry.amends_config):
            kind = RotatedKey if "rotation" in entry.fields else NamedKey
            fields = (base.model_dump() if base else {}) | entry.fields
            given = {name: value for name, value in fields.items() if value is not None}
            # A newer kvgate may have set a limit that this one can't keep, so the key is refused.
            with suppress(ValidationError):
                keys.append(kind(**given))
    return keys
