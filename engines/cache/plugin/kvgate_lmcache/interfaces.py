"""What policy.py needs from the RAM tier, and from the disk and S3 tiers."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol


class Ram(Protocol):
    """The RAM tier. Every transfer to or from a store goes through one of its buffers."""

    def usage_bytes(self) -> tuple[int, int]:
        """Return the bytes in use, and the capacity."""

    def holds(self, key: Hashable) -> bool: ...

    def evict(self, keys: Sequence[Hashable]) -> None: ...

    def begin_read(self, key: Hashable) -> memoryview | None:
        """Pin an object and return its buffer, or return None if it has been evicted."""

    def end_read(self, key: Hashable) -> None: ...

    def begin_write(self, key: Hashable) -> memoryview | None:
        """Return an empty buffer for an object, or None if RAM has the object or has no room."""

    def end_write(self, key: Hashable, *, keep: bool) -> None: ...


class StoreError(Exception):
    """A store could not be reached, or refused a call. A missing object is not an error."""


class Store(Protocol):
    """A bucket or a folder. Any call may raise StoreError, or take many seconds."""

    @property
    def place(self) -> Any:
        """The current key prefix. When it changes, forget which chunks were known to be stored."""

    @property
    def damaged_objects(self) -> int: ...

    def distrust(self, key: Hashable) -> None:
        """Count an object as missing until it is written again."""

    def touch(self, key: Hashable) -> None:
        """Note that a request has used an object, so that eviction leaves it for later."""

    async def has(self, key: Hashable) -> bool: ...

    async def get(self, key: Hashable, buffer: memoryview) -> bool:
        """Fill the buffer. Return False if the object is missing or damaged."""

    async def put(self, key: Hashable, buffer: memoryview) -> None: ...


class WrongSize(Exception):
    """A file or an object is not as long as the chunk that it should hold."""


class Medium(Protocol):
    """The raw files or S3 objects that hold a Store's chunks. Any call may raise StoreError."""

    async def exists(self, name: str) -> bool: ...

    async def read(self, name: str, body: memoryview, trailer: memoryview | None = None) -> bool:
        """Fill the buffers. Return False if the name is missing, or raise WrongSize."""

    async def write(self, name: str, body: memoryview, trailer: bytes) -> None: ...

    async def record_uses(self, used_at: Mapping[str, float]) -> int:
        """Save when each chunk was last used, as a Unix time, for the gateway's eviction.

        Return the length of the saved list, so that the caller can save a long one less often. A
        folder keeps no list, and returns 0.
        """

    def v1_name(self, name: str) -> str:
        """Return the name that a chunk had in the storage format of kvgate 0.2.0 and earlier."""

    def close(self) -> None: ...
