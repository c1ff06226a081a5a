"""One model's stores, which are the disk tier's folder and the S3 tier's bucket."""

import asyncio
import json
import logging
import math
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.atomic import replacing
from engines.cache import manifest, manifest_v1
from engines.cache.disk import DiskStore
from engines.cache.manifest import FIRST_GENERATION, CacheIdentity, Layout, Manifest
from engines.cache.manifest_v1 import V1Chunks
from engines.cache.options import CacheOptions
from engines.cache.s3 import S3Store
from engines.cache.store import SharedStore, size_of, trim
from engines.errors import SetupError
from engines.tasks import now
from engines.trust import UntrustedPath

log = logging.getLogger(__name__)

# S3 charges for each call, so a bucket that works is asked for its manifest only this often.
S3_CHECK_SECONDS = 30
TRIM_SECONDS = 5
# Eviction must list a whole store, which is slow, so it pauses until that took only this share of
# the time. The pause ends early once new uploads have filled this share of the store's size limit.
_LISTING_SHARE = 0.02
# Even while this gateway uploads nothing, it lists a store this often, as others may be filling it.
IDLE_TRIM_SECONDS = {"disk": TRIM_SECONDS, "s3": 3600}
_RETRY_TRIM_SECONDS = 60


@dataclass
class _Claim:
    """A store's manifest for the engines' KV layout, and any usable chunks in the old format."""

    manifest: Manifest
    v1: V1Chunks | None

    def place_in(self, store: SharedStore) -> dict[str, str | None]:
        v1_chunks = self.v1.place.chunks if self.v1 else None
        return {"chunks": self.manifest.chunks_in(store), "v1_chunks": v1_chunks}


class Stores:
    """Tells the engines under which key prefix their chunks belong, on disk and in S3.

    The prefixes go into a JSON file, which kvgate's plugin watches from inside the engine. The
    plugin uses a store only while that file lists it.
    """

    def __init__(self, identity: CacheIdentity, options: CacheOptions, run_folder: Path) -> None:
        self.disk = DiskStore(options.folder, options.folder_bytes) if options.folder else None
        self.s3 = S3Store(options.s3) if options.s3 else None
        both: dict[str, SharedStore | None] = {"disk": self.disk, "s3": self.s3}
        self.by_name = {name: store for name, store in both.items() if store}
        # The size of each store over all models and layouts, as of its latest listing.
        self.used_bytes: dict[str, int] = {}
        self.outages: dict[str, str] = {}
        self.last_outage_at = -math.inf
        # Failures that, unlike outages, still let chunks be loaded, such as a failed eviction.
        self.problems: dict[str, str] = {}
        self._identity = identity
        self._force = options.force
        self._file = run_folder / f"places-{secrets.token_hex(8)}.json"
        self._published: dict[str, Any] | None = {}
        self._claims: dict[str, _Claim] = {}
        self._to_retire: set[str] = set()
        self._s3_checked_at = -math.inf
        self._has_checked = False

    def settings(self) -> dict[str, Any]:
        """Return the settings for the plugin's `open_stores`. They hold no secret."""
        settings: dict[str, Any] = {"places": str(self._file)}
        if self.disk:
            settings["disk"] = self.disk.location
        if self.s3:
            settings["s3"] = self.s3.settings()
        return settings

    async def probe(self) -> None:
        for store in self.by_name.values():
            await store.probe()

    async def check(self, layout: Layout, *, is_urgent: bool = False) -> bool:
        """Read each store's manifest, and return whether the chunks in use have become invalid.

        A store that does not answer stays in use, since its chunks are still valid. A folder that
        other users can write to is taken out of use, and raises UntrustedPath at the first call.
        """
        has_moved = False
        is_first, self._has_checked = not self._has_checked, True
        for name, store in self.by_name.items():
            if name == "s3":
                is_due = now() - self._s3_checked_at >= S3_CHECK_SECONDS
                if not (is_due or is_urgent or name in self.outages):
                    continue
                self._s3_checked_at = now()
            before = self._claims.get(name)
            try:
                self._claims[name] = await self._claim(name, store, layout)
                self.outages.pop(name, None)
            except SetupError as error:
                if isinstance(error, UntrustedPath) and is_first:
                    raise
                self.outages[name], self.last_outage_at = error.cause, time.monotonic()
                is_other_layout = before is not None and before.manifest.layout != layout
                if is_other_layout or name in self._to_retire or isinstance(error, UntrustedPath):
                    self._claims.pop(name, None)
            has_moved |= before is not None and before != self._claims.get(name)
        return has_moved

    def retire_chunks(self) -> None:
        """Have `check` invalidate every stored chunk, as soon as it can reach each store."""
        self._to_retire = set(self.by_name)

    async def open(self) -> None:
        places: dict[str, Any] = {
            name: claim.place_in(self.by_name[name]) for name, claim in self._claims.items()
        }
        if self.s3 and (session := self.s3.client.session):
            places["credentials"] = session.credentials
        await self._publish(places)

    async def close(self) -> None:
        await self._publish({})

    async def remove_marked(self, mark: str, names: Collection[str] = ("disk", "s3")) -> None:
        """Delete the chunks that a test of the tiers wrote, or else leave them to eviction."""
        for name, claim in list(self._claims.items()):
            if name in names:
                store = self.by_name[name]
                with suppress(SetupError):
                    await store.delete(await store.entries(claim.manifest.chunks_in(store) + mark))

    async def clear(self) -> dict[str, int]:
        """Invalidate and delete all of the model's chunks. Return the bytes freed in each store."""
        freed_bytes = {}
        for name, store in self.by_name.items():
            entries = await store.entries(manifest.prefix_of(self._identity.model, store))
            for key in {entry.key for entry in entries if entry.is_manifest}:
                stored = await store.read(key)
                if stored and (found := Manifest.parse(stored.content)):
                    await manifest.retire(store, found)
            chunks = [entry for entry in entries if not entry.is_manifest]
            chunks += await manifest_v1.chunks_of(store, self._identity)
            await store.delete(chunks)
            freed_bytes[name] = size_of(chunks)
            self.used_bytes[name] = await trim(store)
        return freed_bytes

    async def keep_trimming(self, name: str, uploaded_bytes: Callable[[str], int]) -> None:
        """Keep a store under its size. `uploaded_bytes` counts what the engines have sent to it."""
        store = self.by_name[name]
        while True:
            began, uploaded_before = now(), uploaded_bytes(name)
            idle_seconds = IDLE_TRIM_SECONDS[name]
            try:
                self.used_bytes[name] = await trim(store)
                self.problems.pop(name, None)
            except SetupError as error:
                self.problems[name] = f"Old chunks can't be evicted, though loads go on: {error}"
                idle_seconds = _RETRY_TRIM_SECONDS
            busy_seconds = (now() - began) / _LISTING_SHARE
            while now() - began < max(idle_seconds, busy_seconds):
                await asyncio.sleep(TRIM_SECONDS)
                # The count falls back to zero when the engine restarts, hence the abs().
                new_bytes = abs(uploaded_bytes(name) - uploaded_before)
                is_much = new_bytes > _LISTING_SHARE * store.max_bytes
                if is_much or (new_bytes and now() - began > busy_seconds):
                    break

    async def _claim(self, name: str, store: SharedStore, layout: Layout) -> _Claim:
        known = self._claims.get(name)
        if known and known.manifest.layout != layout:
            known = None
        own = known.manifest if known else Manifest(self._identity.model, layout)
        if name in self._to_retire:
            found = await manifest.retire(store, own)
            self._to_retire.discard(name)
        else:
            found = await manifest.claim(store, own)
            if known and found != own:
                log.warning(
                    "The manifest of %s in %s has changed, so older chunks are no longer read",
                    self._identity.model,
                    store.location,
                )
        if found.generation != FIRST_GENERATION:
            return _Claim(found, None)
        if not known:
            v1 = await manifest_v1.find(store, self._identity, layout, force=self._force)
            return _Claim(found, v1)
        return _Claim(found, known.v1 if known.v1 and await known.v1.is_unchanged(store) else None)

    async def _publish(self, places: dict[str, Any]) -> None:
        def write() -> None:
            with replacing(self._file) as draft:
                draft.write_text(json.dumps(places))

        if places == self._published:
            return
        self._published = None  # If this call is cancelled, its thread may still change the file.
        try:
            # If no store is in use, delete the file. Unlike a write, that works on a full disk.
            await asyncio.to_thread(write if places else lambda: self._file.unlink(missing_ok=True))
        except OSError as error:
            self.problems["file"] = f"Can't write {self._file}: {error.strerror}."
        else:
            self._published = places
            self.problems.pop("file", None)
