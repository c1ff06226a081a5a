"""The disk tier: a folder of chunks that all workers share, and that outlives them."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engines.errors import SetupError
from engines.paths import expand

_OWN_FOLDER = "kvgate-v1"
_CHUNKS = "*.data"
_TRIM_TO = 0.9  # of the cap, so that trimming is not needed again at once


class DiskStore:
    """One layout of one model, under `--cache-dir`. Other layouts have folders beside it."""

    def __init__(self, root: Path, name: str, max_bytes: int) -> None:
        self.path = expand(root).absolute() / _OWN_FOLDER / name
        self.location = str(self.path)
        self._max_bytes = max_bytes

    async def probe(self) -> None:
        with self._explained():
            # Chunks give prompts away, so they are not for other users to read.
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
                file.write(bytes(4096))

    async def read(self, key: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return self._file(key).read_bytes()
        return None

    async def create(self, key: str, content: bytes) -> None:
        """Write it whole, unless it exists."""
        if await self.read(key) is None:
            await self.probe()
            with (
                self._explained(),
                suppress(FileExistsError),
                tempfile.NamedTemporaryFile(dir=self.path, buffering=0) as draft,
            ):
                draft.write(content)
                os.link(draft.name, self._file(key))

    async def holds(self, prefix: str) -> bool:
        return any(self.path.glob(_CHUNKS))

    def remove_marked(self, mark: str) -> None:
        """Remove the chunks of a check of our own, whose names carry its mark."""
        for chunk in self.path.glob(f"*{mark}{_CHUNKS}"):
            chunk.unlink(missing_ok=True)

    def trim(self) -> None:
        """Keep all layouts together under the cap, which LMCache's shared folders do not have."""
        chunks = []
        for chunk in self.path.parent.glob(f"*/{_CHUNKS}"):
            with suppress(FileNotFoundError):
                status = chunk.stat()
                chunks.append((max(status.st_atime, status.st_mtime), status.st_size, chunk))
        total = sum(size for _, size, _ in chunks)
        if total <= self._max_bytes:
            return
        for _, size, chunk in sorted(chunks):
            if total <= self._max_bytes * _TRIM_TO:
                return
            with self._explained():
                chunk.unlink(missing_ok=True)
            total -= size

    def _file(self, key: str) -> Path:
        return self.path / Path(key).name

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Can't use {self.path}: {error.strerror}.", "Choose another --cache-dir."
            ) from None
