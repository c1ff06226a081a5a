"""The gateway's interface to a store (the disk tier's folder or the S3 bucket), and eviction.

The gateway only lists and deletes chunks. The engines read and write them.
"""

import asyncio
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

MANIFEST = "manifest.json"
# A folder or bucket that has outgrown its limit is trimmed to this share of the limit, so that the
# next few uploads do not push it over again.
TRIM_TO = 0.9


class Entry(NamedTuple):
    """A file in the disk tier, or an object in the S3 tier."""

    key: str
    size_bytes: int
    used_at: float
    # The object's version id. In a versioned bucket, a delete without the id frees no space.
    version: str | None = None

    @property
    def is_manifest(self) -> bool:
        return self.key.endswith(f"/{MANIFEST}")


class Document(NamedTuple):
    content: bytes
    written_at: float


class V1Place(NamedTuple):
    """The manifest's key and the chunks' key prefix in the format of kvgate 0.2.0 and earlier."""

    manifest: str
    chunks: str


class SharedStore(Protocol):
    """A folder or a bucket. Every call raises SetupError if it fails or takes too long."""

    location: str
    max_bytes: int
    # Every key in the current storage format (format 2) begins with this prefix.
    root: str

    async def probe(self) -> None: ...
    async def read(self, key: str) -> Document | None: ...
    async def write(self, key: str, content: bytes, *, replace: bool) -> None: ...
    async def delete(self, entries: Sequence[Entry]) -> None: ...
    async def v1_places(self, manifest_name: str) -> list[V1Place]: ...

    async def entries(self, prefix: str, limit: int | None = None) -> list[Entry]:
        """List the keys with this prefix. With "", list all that count towards `max_bytes`."""

    async def with_recorded_uses(self, entries: list[Entry]) -> list[Entry]:
        """Set `used_at` to each entry's last read. An S3 listing gives only the last write."""


async def trim(store: SharedStore) -> int:
    """If a store is over its limit, evict the least recently used chunks. Return its new size.

    Gateways that share a store need no lock. Each picks the same oldest chunks, deleting one twice
    does no harm, and a chunk that vanishes during a load is a miss.
    """
    entries = await store.entries("")
    used_bytes = await asyncio.to_thread(size_of, entries)
    if used_bytes <= store.max_bytes:
        return used_bytes
    entries = await store.with_recorded_uses(entries)
    oldest = await asyncio.to_thread(_oldest, entries, used_bytes - TRIM_TO * store.max_bytes)
    await store.delete(oldest)
    return used_bytes - size_of(oldest)


def size_of(entries: Sequence[Entry]) -> int:
    return sum(entry.size_bytes for entry in entries)


def _oldest(entries: Sequence[Entry], excess_bytes: float) -> list[Entry]:
    oldest = []
    for entry in sorted(entries, key=attrgetter("used_at")):
        if excess_bytes <= 0:
            break
        if not entry.is_manifest:
            oldest.append(entry)
            excess_bytes -= entry.size_bytes
    return oldest
