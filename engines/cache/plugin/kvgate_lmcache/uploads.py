"""Uploads new chunks from RAM to disk or S3, and yields the bandwidth to loads.

LMCache's own uploader delays requests once the link is full, in two ways. It sends every chunk at
once, so a new request's HEAD calls queue behind them. And it pins each chunk until it is sent, so
RAM fills up, and lookups then wait for room. Here a chunk is pinned only while it is being sent.
"""

import asyncio
import logging
import math
from collections.abc import Hashable

from .bounded import RecentKeys
from .interfaces import Ram, StoreError
from .link import Link, now

log = logging.getLogger(__name__)

# One connection to AWS carries about 90 MB/s, so a 25 Gbit/s link needs 35. The number of uploads
# in flight grows while each takes at most MAX_SLOWDOWN times as long as the fastest so far. Slower
# uploads mean a full link, on which more of them would only delay lookups.
MIN_IN_FLIGHT = 6
MAX_IN_FLIGHT = 48
MAX_SLOWDOWN = 2
# An upload pins its chunk, so the uploads in flight may hold only this share of RAM.
MAX_RAM_SHARE = 0.25
RETRY_SECONDS = 1


class Uploader:
    """Uploads objects from RAM to one store, skipping those that the store already has.

    Objects that more than one request has looked up go first.
    """

    def __init__(self, link: Link, ram: Ram) -> None:
        self.uploaded_bytes = 0
        # The bytes that were evicted from RAM while they waited to be uploaded.
        self.dropped_bytes = 0
        self._link = link
        self._ram = ram
        self._object_bytes = 1
        self._reused = RecentKeys()
        self._fresh = RecentKeys()
        self._in_flight: set[Hashable] = set()
        self._connections = MIN_IN_FLIGHT
        self._fastest_seconds = math.inf

    @property
    def waiting_bytes(self) -> int:
        return (len(self._reused) + len(self._fresh) + len(self._in_flight)) * self._object_bytes

    def offer(self, key: Hashable, size_bytes: int, *, is_reused: bool) -> None:
        if key in self._link.stored:
            self._link.store.touch(key)
            return
        if key in self._in_flight or key in self._reused:
            return
        self._object_bytes = size_bytes
        if is_reused:
            self._fresh.discard(key)
            self._reused.add(key)
        else:
            self._fresh.add(key)
        # Start uploading only after the caller has queued its whole batch, so reused ones go first.
        asyncio.get_running_loop().call_soon(self._start_uploads)

    def _start_uploads(self) -> None:
        while (self._reused or self._fresh) and len(self._in_flight) < self._limit():
            key = (self._reused or self._fresh).pop_oldest()
            if self._ram.holds(key):
                self._in_flight.add(key)
                self._link.spawn(self._upload(key))
            else:
                self.dropped_bytes += self._object_bytes

    def _limit(self) -> int:
        if self._link.is_stalled:
            return 1
        wanted = self._connections // MIN_IN_FLIGHT if self._link.is_loading else self._connections
        _, capacity_bytes = self._ram.usage_bytes()
        return max(1, min(wanted, int(MAX_RAM_SHARE * capacity_bytes // self._object_bytes)))

    async def _upload(self, key: Hashable) -> None:
        try:
            if not await self._link.has(key):
                await self._put(key)
        except StoreError as error:
            # The gateway watches the log for this line, and marks the tier as degraded.
            log.error("Failed to upload a chunk: %s", error)
            self._link.note_failure()
            await asyncio.sleep(RETRY_SECONDS)
            self._fresh.add(key)
        finally:
            self._in_flight.remove(key)
        self._start_uploads()

    async def _put(self, key: Hashable) -> None:
        buffer = self._ram.begin_read(key)
        if buffer is None:
            self.dropped_bytes += self._object_bytes
            return
        began, is_at_limit = now(), len(self._in_flight) >= self._connections
        try:
            await self._link.store.put(key, buffer)
        finally:
            self._ram.end_read(key)
        self._link.stored.add(key)
        self.uploaded_bytes += self._object_bytes
        seconds = now() - began
        self._fastest_seconds = min(self._fastest_seconds, seconds)
        if seconds > MAX_SLOWDOWN * self._fastest_seconds:
            self._connections = max(MIN_IN_FLIGHT, self._connections - 1)
        elif is_at_limit:
            self._connections = min(MAX_IN_FLIGHT, self._connections + 1)
