"""Finds the chunks that kvgate 0.2.0 and earlier stored (format 1), if this engine can use them.

Such chunks have LMCache's own names and no checksum. They are read, and never written. Their
manifest identifies the weights by a hash of a few samples, which merging a LoRA can leave
unchanged, so more proof is needed that the weights are the same.
"""

import asyncio
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from engines.cache.manifest import CacheIdentity, Layout, differences, readable_digest
from engines.cache.store import Document, Entry, SharedStore, V1Place
from engines.errors import SetupError
from engines.models.files import ModelFiles
from engines.models.identity import stamps
from engines.trust import UntrustedPath
from engines.versions import Mode

log = logging.getLogger(__name__)

_SAMPLES_PER_FILE = 16
_SAMPLE_BYTES = 64 << 10


class V1Chunks(NamedTuple):
    place: V1Place
    # The old manifest's content when it was found. If it changes, its chunks are no longer read.
    manifest: bytes | None

    async def is_unchanged(self, store: SharedStore) -> bool:
        stored = await store.read(self.place.manifest)
        return (stored and stored.content) == self.manifest


async def find(
    store: SharedStore, identity: CacheIdentity, layout: Layout, *, force: bool
) -> V1Chunks | None:
    """Return where a store has chunks of format 1 that suit this engine, or None.

    `force` (--cache-force) accepts chunks that have no manifest, or whose weights can't be proved
    to be today's.
    """
    if identity.mode is not Mode.MULTIPROCESS:
        return None
    name = await asyncio.to_thread(_name_in_chunks, identity)
    for place, stored in await _manifests(store, name):
        if stored is None:
            is_ours = force
        elif (there := _layout_in(stored)) is None or differences(
            there | {"mode": layout["mode"], "weights": layout["weights"]}, layout
        ):
            is_ours = False
        else:
            is_ours = await _has_same_weights(store, place, stored, identity, layout, force=force)
        if is_ours and await _chunks_in(store, place, name, limit=1):
            return V1Chunks(place, stored and stored.content)
    return None


async def chunks_of(store: SharedStore, identity: CacheIdentity) -> list[Entry]:
    """List the model's format 1 chunks that have a manifest. Others may not be kvgate's."""
    name = await asyncio.to_thread(_name_in_chunks, identity)
    return [
        entry
        for place, stored in await _manifests(store, name)
        if stored
        for entry in await _chunks_in(store, place, name)
    ]


async def _chunks_in(
    store: SharedStore, place: V1Place, name: str, limit: int | None = None
) -> list[Entry]:
    prefix = place.chunks or f"{name}@"
    # A local model's keys begin with its absolute path. MinIO drops the leading slash from a key
    # and AWS keeps it, so both forms are tried.
    entries = await store.entries(prefix.lstrip("/"), limit)
    if entries or not prefix.startswith("/"):
        return entries
    with suppress(SetupError):
        return await store.entries(prefix, limit)
    return []


async def _manifests(store: SharedStore, name: str) -> list[tuple[V1Place, Document | None]]:
    found = []
    for place in await store.v1_places(f"multiprocess-{readable_digest(name + '@')}.json"):
        with suppress(UntrustedPath):
            found.append((place, await store.read(place.manifest)))
    return found


def _layout_in(stored: Document) -> Layout | None:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        fields = json.loads(stored.content)
        if fields["format"] == 1:
            return dict(fields["layout"])
    return None


async def _has_same_weights(
    store: SharedStore,
    place: V1Place,
    stored: Document,
    identity: CacheIdentity,
    layout: Layout,
    *,
    force: bool,
) -> bool:
    written_by = (_layout_in(stored) or {}).get("weights")
    if written_by == layout["weights"]:
        return True
    files = await asyncio.to_thread(identity.files)
    if files is None or layout["weights"] == "dummy":
        return False
    try:
        if written_by not in ("unknown", await asyncio.to_thread(sampled_digest, files)):
            return False
        is_older = await asyncio.to_thread(_changed_at, files) < stored.written_at
    except OSError:
        return False
    # Different weights can have the same sampled digest. So the first weights that match write
    # their full digest beside the old manifest, and from then on only they may read its chunks.
    owner_key, own = f"{place.manifest}.weights", layout["weights"].encode()
    # Weight files that are older than the manifest are the ones that it describes, unless the
    # model's path now leads to another folder. For a relative path or a mount point, the files'
    # times would not reveal such a change.
    is_same_folder = Path(identity.model).is_absolute() and not await asyncio.to_thread(
        files.folder.is_mount
    )
    if force or (is_older and is_same_folder and written_by != "unknown"):
        await store.write(owner_key, own, replace=False)
    if (owner := await store.read(owner_key)) is None:
        log.warning(
            "%s has chunks of %s from an earlier kvgate, which can't be proved to be of today's "
            "weights, so they are not read. If they are, start once with --cache-force.",
            store.location,
            identity.model,
        )
    return owner is not None and owner.content == own


def sampled_digest(files: ModelFiles) -> str:
    """Identify weights as format 1 did: by the commit, or by 1 MiB spread over each file."""
    if files.commit:
        return files.commit
    config = {}
    # The digest depends on exactly how Python's own json module reads and writes the config.
    with suppress(ValueError, TypeError, RecursionError):
        outer = json.loads(files.read("config.json"))
        config = {**outer, **(outer.get("text_config") or {})}
    digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
    for path in files.weights:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(f"{path.name}:{size}".encode())
            for sample in range(_SAMPLES_PER_FILE):
                offset = size * sample // _SAMPLES_PER_FILE
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()


def _changed_at(files: ModelFiles) -> float:
    """Return when the files were last written, or the folder or a link to it was put in place."""
    path = files.folder.absolute()
    links = [step for step in (path, *path.parents) if step.is_symlink()]
    times = [step.lstat().st_ctime for step in (path.resolve(), *links)]
    return max(times + [stamp.ctime_ns / 1e9 for stamp in stamps(files).values()])


def _name_in_chunks(identity: CacheIdentity) -> str:
    """Return the model's name in LMCache's keys. Offline, vLLM uses the snapshot's path for it."""
    files = identity.files() if _is_offline(identity.environment) else None
    return str(files.folder) if files and files.commit else identity.model


def _is_offline(environment: Mapping[str, str]) -> bool:
    """Return whether Hugging Face's offline mode is on, by huggingface_hub's own rule."""
    value = environment.get("HF_HUB_OFFLINE") or environment.get("TRANSFORMERS_OFFLINE") or ""
    return value.lower() in ("1", "true", "yes", "on")
