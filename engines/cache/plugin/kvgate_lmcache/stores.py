"""The disk and S3 tiers inside an engine: the names of chunks, and their checksums.

A chunk's key prefix depends on the weights and the KV layout, which the gateway learns only once
the engine runs. The gateway then writes the prefix (the "place") into a JSON file. While that file
gives a store no place, every lookup there misses and every upload fails.
"""

import asyncio
import hashlib
import json
import re
import struct
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

from .bounded import MAX_KEYS, RecentKeys
from .folder import Folder
from .interfaces import Medium, StoreError, WrongSize

# A chunk is its KV and then this trailer: the format's mark, and a CRC of its name and its KV.
_TRAILER = struct.Struct("<4sI")
_FORMAT_MARK = b"kvg2"
# The salt of a request that tests the tiers. It stays readable in the names of that request's
# chunks, so that the gateway can delete them after the test.
_CHECK_SALT = re.compile(r"kvgate[0-9a-f]{16}")
# Eviction needs each chunk's time of last use, which is saved in batches. S3 gets the whole list
# each time, so the pause between saves grows with the list.
USE_SECONDS = 2
_SECONDS_PER_USE = 1e-3


def open_stores(
    settings: Mapping[str, Any], name_of: Callable[[Any], str]
) -> dict[str, "ChunkStore"]:
    """Open the disk and S3 tiers that the gateway has configured. `name_of` names a chunk's key."""
    places = Places(Path(settings["places"]))
    media: dict[str, Medium] = {}
    if "disk" in settings:
        media["disk"] = Folder(Path(settings["disk"]))
    if "s3" in settings:
        from .bucket import Bucket  # RAM alone must work in an engine that lacks awscrt.

        media["s3"] = Bucket(settings["s3"], lambda: places.get("credentials"))
    return {name: ChunkStore(name, medium, places, name_of) for name, medium in media.items()}


class Places:
    """Reads the file in which the gateway gives each store's key prefix, whenever it changes."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._latest: tuple[object, dict[str, Any]] = None, {}

    def get(self, name: str) -> Any:
        try:
            status = self._file.stat()
            version = status.st_ino, status.st_mtime_ns
            if version != self._latest[0]:
                self._latest = version, json.loads(self._file.read_bytes())
        except FileNotFoundError:
            return None
        return self._latest[1].get(name)


class ChunkStore:
    """The disk or S3 tier. A chunk with a wrong checksum is a miss until it is written again."""

    def __init__(
        self, name: str, medium: Medium, places: Places, name_of: Callable[[Any], str]
    ) -> None:
        self.damaged_objects = 0
        self._name = name
        self._medium = medium
        self._places = places
        self._name_of = name_of
        self._damaged = RecentKeys()
        self._used_at: dict[Hashable, float] = {}
        self._recorded_uses = 0
        self._recording: asyncio.Task[None] | None = None

    @property
    def place(self) -> Any:
        return self._places.get(self._name)

    async def has(self, key: Hashable) -> bool:
        place = self.place
        if not place or (name := self._name_in(place, key)) in self._damaged:
            return False
        if await self._medium.exists(name):
            return True
        old_name = self._v1_name_in(place, key)
        return old_name is not None and await self._medium.exists(old_name)

    async def get(self, key: Hashable, buffer: memoryview) -> bool:
        if not (place := self.place):
            return False
        name, trailer = self._name_in(place, key), memoryview(bytearray(_TRAILER.size))
        try:
            if await self._medium.read(name, buffer, trailer):
                is_sound = trailer == await asyncio.to_thread(_trailer_of, name, buffer)
            elif (old := self._v1_name_in(place, key)) and await self._medium.read(old, buffer):
                is_sound = True  # Format 1 has no checksum.
            else:
                return False
        except WrongSize:
            is_sound = False
        if not is_sound:
            self.damaged_objects += 1
            self._damaged.add(name)
        # If the key prefix changed during the read, this KV may belong to the previous weights.
        return is_sound and place == self.place

    async def put(self, key: Hashable, buffer: memoryview) -> None:
        if not (place := self.place):
            raise StoreError(f"the {self._name} tier is closed")
        name = self._name_in(place, key)
        await self._medium.write(name, buffer, await asyncio.to_thread(_trailer_of, name, buffer))
        self._damaged.discard(name)

    def distrust(self, key: Hashable) -> None:
        if place := self.place:
            self._damaged.add(self._name_in(place, key))

    def touch(self, key: Hashable) -> None:
        if len(self._used_at) < MAX_KEYS:
            self._used_at[key] = time.time()
        if not self._recording or self._recording.done():
            self._recording = asyncio.create_task(self._record_uses())

    def close(self) -> None:
        self._medium.close()

    async def _record_uses(self) -> None:
        while self._used_at:
            await asyncio.sleep(max(USE_SECONDS, self._recorded_uses * _SECONDS_PER_USE))
            used_at, self._used_at = self._used_at, {}
            if place := self.place:
                uses = {self._name_in(place, key): at for key, at in used_at.items()}
                self._recorded_uses = await self._medium.record_uses(uses)

    def _name_in(self, place: Any, key: Hashable) -> str:
        """Name a chunk by its key's hash, as the key may be too long or unsafe for a file name."""
        name = self._name_of(key)
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
        check = _CHECK_SALT.search(name)
        return f"{place['chunks']}{check[0] + '-' if check else ''}{digest}.data"

    def _v1_name_in(self, place: Any, key: Hashable) -> str | None:
        if place["v1_chunks"] is None:
            return None
        name = place["v1_chunks"] + self._medium.v1_name(self._name_of(key))
        # A path with a part that is ".", ".." or over 255 bytes is refused by MinIO or the disk, so
        # no old chunk can have such a name, and asking for it would raise an error.
        parts = name.encode(errors="surrogatepass").split(b"/")
        return None if any(len(part) > 255 or part in (b".", b"..") for part in parts) else name


def _trailer_of(name: str, content: memoryview) -> bytes:
    from awscrt.checksums import crc32c

    checksum = crc32c(content, crc32c(name.encode()))
    return _TRAILER.pack(_FORMAT_MARK, checksum)
