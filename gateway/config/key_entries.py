"""Records the changes made to API keys through /keys, and applies them to the config's keys."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec
from pydantic import ValidationError

from gateway.config.keys import NamedKey, RotatedKey

Fields = dict[str, Any]
Action = Literal["create", "edit", "rotate", "revoke"]


class Change(msgspec.Struct, frozen=True):
    """One event in a key's history. GET /keys shows these fields, so don't rename them."""

    time: float
    action: Action
    # These are the name of the admin's key that made the change, and the address of its client.
    by: str
    client: str | None
    fields: Fields


class KeyEntry(msgspec.Struct, frozen=True):
    """A key that was created through /keys, or the edits made there to a key of the config file."""

    # This is the hash of the key's first secret.
    id: str
    name: str
    # True if the key comes from the config file. Deleting it there revokes it, despite any edits.
    amends_config: bool
    # The fields set through /keys. None resets a field to its default, even if the config sets it.
    fields: Fields = {}
    revision: int = 0
    # These are the latest changes, the newest last.
    changes: tuple[Change, ...] = ()
    format: Literal[1] = 1

    @property
    def is_revoked(self) -> bool:
        return bool(self.changes) and self.changes[-1].action == "revoke"

    def replaces(self, other: "KeyEntry | None") -> bool:
        """Return whether this copy of an entry wins: a revoked one does, or else the newer."""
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
            # If a newer kvgate has set a limit that this one can't enforce, the key is dropped.
            with suppress(ValidationError):
                keys.append(kind(**given))
    return keys
