"""What the gateway needs from a folder or a bucket. The engines move the chunks themselves."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

MANIFEST = "manifest.json"


class Entry(NamedTuple):
    """A file or an object of kvgate's own."""

    key: str
    size_bytes: int
    used_at: float
    # In a bucket that keeps versions, only deleting one by its id frees room.
    version: str | None = None

    @property
    def is_manifest(self) -> bool:
        return self.key.endswith(f"/{MANIFEST}")


class Document(NamedTuple):
    content: bytes
    written_at: float


class V1Place(NamedTuple):
    """Where format 1 would have put a model's manifest, and what its chunks' keys begin with."""

    manifest: str
    chunks: str


class Store(Protocol):
    """Every call raises SetupError if the store fails, or does not answer in time."""

    location: str
    max_bytes: int
    # The beginning of the key of everything in format 2.
    root: str

    async def probe(self) -> None: ...
    async def read(self, key: str) -> Document | None: ...
    async def write(self, key: str, content: bytes, *, replace: bool) -> None: ...
    async def delete(self, entries: Sequence[Entry]) -> None: ...
    async def v1_places(self, manifest_name: str) -> list[V1Place]: ...

    async def entries(self, prefix: str, limit: int | None = None) -> list[Entry]:
        """List what begins with `prefix`, or all that counts towards the size if that is empty."""

    async def with_recorded_uses(self, entries: list[Entry]) -> list[Entry]:
        """Bring `used_at` up to date, where a listing shows only when an entry was written."""
