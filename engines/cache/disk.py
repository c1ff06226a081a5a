"""The disk tier: a folder of chunks that all workers share, and that outlives them."""

import asyncio
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from engines.errors import SetupError
from engines.paths import expand

T = TypeVar("T")

CALL_SECONDS = 10
SCAN_SECONDS = 600  # The time limit for a disk operation that visits every chunk.
MAX_THREADS = 3

_OWN_FOLDER = "kvgate-v1"
_CHUNKS = "*.data"
# A disk tier that is over its size cap is trimmed to this share of the cap, so that it does not
# need trimming again at once.
_TRIM_TO = 0.9


def manifests_under(root: Path, subfolder: str = "*") -> list[bytes]:
    """Read the manifests in a `--cache-dir`, by default those of all layouts. This blocks."""
    contents = []
    for manifest in (expand(root) / _OWN_FOLDER).glob(f"{subfolder}/*.json"):
        with suppress(OSError):
            contents.append(manifest.read_bytes())
    return contents


class DiskStore:
    """The subfolder of `--cache-dir` that holds one KV layout of one model.

    All file I/O runs in threads. A stalled mount can block at most MAX_THREADS threads, and while
    it is stalled each call fails with a SetupError.
    """

    def __init__(self, root: Path, name: str, max_bytes: int) -> None:
        self.path = expand(root).absolute() / _OWN_FOLDER / name
        self.location = str(self.path)
        # The size of the whole disk tier, over all models and KV layouts, after the latest trim.
        self.used_bytes: int | None = None
        self._max_bytes = max_bytes
        # With a separate pool, a stalled mount can't use up the event loop's default threads.
        self._threads = ThreadPoolExecutor(MAX_THREADS, "disk-tier")

    async def probe(self) -> None:
        """Create the folder, and check that it can be written."""
        await self._in_thread(self._probe)

    async def read(self, key: str) -> bytes | None:
        return await self._in_thread(lambda: self._read(key))

    async def create(self, key: str, content: bytes) -> None:
        """Write a file atomically, unless a file of that name exists."""
        await self._in_thread(lambda: self._create(key, content))

    async def holds(self, prefix: str) -> bool:
        """Return whether the folder holds any chunk. All of its chunks are of one model."""
        return await self._in_thread(lambda: any(self.path.glob(_CHUNKS)), SCAN_SECONDS)

    async def remove_marked(self, mark: str) -> None:
        """Remove the chunks whose names end with `mark`, which a check of the KV tiers wrote."""
        await self._in_thread(lambda: self._remove_marked(mark), SCAN_SECONDS)

    async def trim(self) -> None:
        """Remove the least recently used chunks until all layouts together fit under the cap.

        LMCache itself sets no size limit on a shared folder.
        """
        self.used_bytes = await self._in_thread(self._trim, SCAN_SECONDS)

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

    def _probe(self) -> None:
        # Prompts can be recovered from chunks, so other users must not read them.
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
            file.write(bytes(4096))

    def _read(self, key: str) -> bytes | None:
        try:
            return self._file(key).read_bytes()
        except FileNotFoundError:
            return None

    def _create(self, key: str, content: bytes) -> None:
        if self._read(key) is not None:
            return
        self._probe()
        with (
            suppress(FileExistsError),
            tempfile.NamedTemporaryFile(dir=self.path, buffering=0) as draft,
        ):
            draft.write(content)
            os.link(draft.name, self._file(key))

    def _remove_marked(self, mark: str) -> None:
        for chunk in self.path.glob(f"*{mark}{_CHUNKS}"):
            chunk.unlink(missing_ok=True)

    def _trim(self) -> int:
        chunks = []
        for chunk in self.path.parent.glob(f"*/{_CHUNKS}"):
            with suppress(FileNotFoundError):
                status = chunk.stat()
                chunks.append((max(status.st_atime, status.st_mtime), status.st_size, chunk))
        total_bytes = sum(size for _, size, _ in chunks)
        if total_bytes <= self._max_bytes:
            return total_bytes
        for _, size, chunk in sorted(chunks):
            if total_bytes <= self._max_bytes * _TRIM_TO:
                break
            chunk.unlink(missing_ok=True)
            total_bytes -= size
        return total_bytes

    def _file(self, key: str) -> Path:
        return self.path / Path(key).name
