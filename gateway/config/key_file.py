"""Stores the keys that `kvgate key new` makes, in a JSON file beside the config file.

kvgate never edits the config file. So when a key from that file's own `keys` list is revoked, its
hash is noted in the JSON file, which the code calls the store.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pydantic import BaseModel, TypeAdapter

from engines.atomic import replacing
from engines.errors import SetupError
from engines.paths import expand
from engines.trust import require_trusted
from gateway.config.config_file import CONFIG_VERSION, read_config
from gateway.config.field_types import explained
from gateway.config.files import read_text, writing
from gateway.config.keys import MAX_KEYS, NamedKey

MAX_STORE_BYTES = 16 << 20


class _Store(BaseModel, extra="forbid"):
    format: Literal[1]
    keys: list[NamedKey] = []
    revoked: list[str] = []


class KeyFile:
    """A config file's named keys. The store of `kvgate.yaml` is `kvgate.keys.json`, beside it."""

    def __init__(self, config: Path) -> None:
        self.config = config
        real = expand(config).resolve()
        self.path = real.parent / f"{real.stem}.keys.json"

    def joined_with(self, listed: Any) -> Any:
        """Return the stored keys, and those of the config file's entries that are not revoked."""
        if not isinstance(listed, list):
            return listed
        store = self._read()
        return [e for e in listed if _field(e, "hash") not in store.revoked] + store.keys

    def in_force(self) -> list[NamedKey]:
        with explained(f"{self.config}: keys"):
            return TypeAdapter(list[NamedKey]).validate_python(self._entries())

    def hashes(self) -> set[str]:
        """Return the hashes of the keys in force, even if some setting in the config is wrong."""
        return {_field(entry, "hash") for entry in self._entries()}

    def has(self, name: str) -> bool:
        return expand(self.config).exists() and name in self._names()

    def listed_hashes(self, name: str) -> list[str]:
        """Return the hashes of the config file's own entries that have this name."""
        return [_field(entry, "hash") for entry in self._listed() if _field(entry, "name") == name]

    def add(self, key: NamedKey) -> None:
        """Store a key. Create the config file if it is missing, as `serve --config` needs one."""
        with self._editing("Use --print.") as store:
            if not (config := expand(self.config)).exists():
                with replacing(config) as draft:
                    draft.write_text(f"version: {CONFIG_VERSION}\n")
            if key.name in (names := self._names()):
                cause = f"{self.config} has a key named {key.name}."
                raise SetupError(cause, "Revoke it, or choose another name.")
            if len(names) >= MAX_KEYS:
                raise SetupError(f"{self.config} has {MAX_KEYS} keys.", "Revoke one first.")
            store.keys.append(key)

    def revoke(self, name: str) -> BinaryIO:
        """Revoke a key, and return the old version of the store, still open.

        Each gateway holds a lock on the old file until it has applied the revocation, so the caller
        can wait for those locks to go.
        """
        hint = f"Delete the entry of {name} by hand, and run `kvgate reload`."
        with ExitStack() as stack:
            with self._editing(hint) as store:
                if name not in self._names():
                    cause = f"{self.config} has no key named {name!a}."
                    raise SetupError(cause, "See `kvgate key list`.")
                store.keys = [key for key in store.keys if key.name != name]
                store.revoked += self.listed_hashes(name)
                # NFS gives an exclusive lock only on a file that is open for writing.
                mode = "r+b" if os.access(self.latest, os.W_OK) else "rb"
                old_version = stack.enter_context(self.latest.open(mode))
            stack.pop_all()
            return old_version  # type: ignore[return-value]

    @property
    def latest(self) -> Path:
        """The file that gateways lock: the key store, or the config file until there is a store."""
        return self.path if self.path.exists() else expand(self.config)

    def _names(self) -> list[str]:
        return [_field(entry, "name") for entry in self._entries()]

    def _entries(self) -> list[Any]:
        return list(self.joined_with(self._listed()))

    def _listed(self) -> list[Any]:
        if not isinstance(listed := read_config(self.config).get("keys", []), list):
            cause = f"{self.config}: keys is not a list."
            raise SetupError(cause, "Begin each key's entry with a dash.")
        return listed

    def _read(self) -> _Store:
        if not os.path.lexists(self.path):
            return _Store(format=1)
        text = read_text(self.path, MAX_STORE_BYTES, needs_trust=True)
        with explained(f"{self.path}: "):
            return _Store.model_validate_json(text)

    @contextmanager
    def _editing(self, hint: str) -> Iterator[_Store]:
        """Yield the store, and save it unless the block raises. Other commands wait meanwhile."""
        with writing(self.path, hint), ExitStack() as stack:
            folder = os.open(self.path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            # Some network file systems can't lock a folder.
            with suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX)
            store = self._read()
            yield store
            draft = stack.enter_context(replacing(self.path))
            draft.write_text(store.model_dump_json(indent=2, exclude_defaults=True) + "\n")
            require_trusted(draft)
            # Keep the mode and the owner, so that the gateway can read the file after a `sudo`.
            shutil.copymode(self.latest, draft)
            with suppress(PermissionError):
                os.chown(draft, (status := self.latest.stat()).st_uid, status.st_gid)


def _field(entry: object, name: str) -> str:
    """Read a field of a NamedKey, or of a config file's entry that has not been validated yet."""
    return str(entry.get(name) if isinstance(entry, dict) else getattr(entry, name, None))
