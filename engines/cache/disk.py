"""The disk tier: a folder of chunks that all workers share, and that outlives them."""

import asyncio
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

from engines.atomic import replacing
from engines.cache.store import MANIFEST, Document, Entry, V1Place
from engines.errors import SetupError
from engines.paths import expand
from engines.trust import make_private_folder, require_trusted

T = TypeVar("T")

CALL_SECONDS = 10
SCAN_SECONDS = 600  # The time limit for a disk operation that visits every chunk.
MAX_THREADS = 3

# Despite its name, this subfolder of --cache-dir holds the chunks of both the old storage format
# and the current one, so that --cache-dir-size limits them together.
_OWN_FOLDER = "kvgate-v1"


class DiskStore:
    """The gateway's access to the disk tier. A key is a path of the form SUBFOLDER/FILE.

    All file I/O runs in threads. A stalled mount can block at most MAX_THREADS threads, and while
    it is stalled each call fails with a SetupError.
    """

    root = ""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.path = expand(folder).absolute() / _OWN_FOLDER
        self.location = str(self.path)
        self.max_bytes = max_bytes
        # With a separate pool, a stalled mount can't use up the event loop's default threads.
        self._threads = ThreadPoolExecutor(MAX_THREADS, "disk-tier")

    async def probe(self) -> None:
        """Create the folder, and check that this user can write to it and others can't."""

        def probe() -> None:
            make_private_folder(self.path)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
                file.write(bytes(4096))

        await self._in_thread(probe)

    async def read(self, key: str) -> Document | None:
        """Read a file. Raise UntrustedPath if another user could plant chunks in its folder."""

        def read() -> Document | None:
            path = self.path / key
            require_trusted(self.path)
            require_trusted(path.parent)
            with suppress(FileNotFoundError):
                return Document(path.read_bytes(), path.stat().st_mtime)
            return None

        return await self._in_thread(read)

    async def write(self, key: str, content: bytes, *, replace: bool) -> None:
        def write() -> None:
            path = self.path / key
            # A prompt can be recovered from its KV, so other users must not be able to read here.
            make_private_folder(self.path)
            make_private_folder(path.parent)
            with replacing(path, overwrite=replace) as draft:
                draft.write_bytes(content)

        await self._in_thread(write)

    async def entries(self, prefix: str, limit: int | None = None) -> list[Entry]:
        return await self._in_thread(lambda: list(islice(self._scan(prefix), limit)), SCAN_SECONDS)

    async def with_recorded_uses(self, entries: list[Entry]) -> list[Entry]:
        return entries

    async def delete(self, entries: Sequence[Entry]) -> None:
        def delete() -> None:
            for entry in entries:
                (self.path / entry.key).unlink(missing_ok=True)

        await self._in_thread(delete, SCAN_SECONDS)

    async def v1_places(self, manifest_name: str) -> list[V1Place]:
        manifests = await self._in_thread(lambda: sorted(self.path.glob(f"*/{manifest_name}")))
        folders = [f"{manifest.parent.name}/" for manifest in manifests]
        return [V1Place(folder + manifest_name, folder) for folder in folders]

    def _scan(self, prefix: str) -> Iterator[Entry]:
        for path in self.path.glob(f"{prefix}*" if "/" in prefix else f"{prefix}*/*"):
            if path.suffix == ".data" or path.name == MANIFEST:
                with suppress(FileNotFoundError):
                    status = path.stat()
                    used_at = max(status.st_atime, status.st_mtime)
                    yield Entry(f"{path.parent.name}/{path.name}", status.st_size, used_at)

    async def _in_thread(self, work: Callable[[], T], seconds: float | None = None) -> T:
        seconds = seconds or CALL_SECONDS
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except OSError as error:  # OSError includes TimeoutError.
            cause = error.strerror or f"it did not answer in {seconds:g} s"
            raise SetupError(
                f"Can't use {self.path}: {cause}.", "Choose another --cache-dir."
            ) from None
