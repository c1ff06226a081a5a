"""Keeps a folder or a bucket under its size, by deleting the least recently used chunks.

Gateways that share a store need no lock. Each picks the same oldest chunks, deleting one twice
does no harm, and a chunk that vanishes during a load is a miss.
"""

import asyncio
from collections.abc import Sequence
from operator import attrgetter

from engines.cache.store import Entry, Store

# A store that is over its size is trimmed to this share, so that it does not need trimming at once.
TRIM_TO = 0.9


async def trim(store: Store) -> int:
    """Evict what is over the store's size, and return how many bytes remain."""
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
