"""Moves chunks between RAM and files, without copying them in Python."""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from .interfaces import StoreError, WrongSize

T = TypeVar("T")

THREADS = 16
_BEFORE_RANK = re.compile("@(?=[0-9a-f]{8}@)")


class Folder:
    """The disk tier's files. Lookups, reads and writes each have their own pool of threads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._asking, self._reading, self._writing = (
            ThreadPoolExecutor(THREADS, "kvgate-disk") for _ in range(3)
        )

    async def exists(self, name: str) -> bool:
        return await _run(self._asking, (self._path / name).exists)

    async def read(self, name: str, body: memoryview, trailer: memoryview | None = None) -> bool:
        parts = [body] if trailer is None else [body, trailer]
        return await _run(self._reading, _read, self._path / name, parts)

    async def write(self, name: str, body: memoryview, trailer: bytes) -> None:
        await _run(self._writing, _write, self._path / name, body, trailer)

    async def record_uses(self, used_at: Mapping[str, float]) -> int:
        def touch_all() -> None:
            for name, seconds in used_at.items():
                with suppress(OSError):
                    os.utime(self._path / name, (seconds, seconds))

        await _run(self._writing, touch_all)
        return 0

    def v1_name(self, name: str) -> str:
        """Return the file name that LMCache's own disk adapter gave a chunk in the old format."""
        return _BEFORE_RANK.sub("@0x", name, count=1).replace("/", "-SEP-") + ".data"

    def close(self) -> None:
        for threads in (self._asking, self._reading, self._writing):
            threads.shutdown(wait=False, cancel_futures=True)


async def _run(threads: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
    except OSError as error:
        raise StoreError(f"the disk tier failed: {error.strerror}") from None


def _read(path: Path, parts: list[memoryview]) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if any(file.readinto(part) != len(part) for part in parts) or file.read(1):
            raise WrongSize
        return True
    return False


def _write(path: Path, body: memoryview, trailer: bytes) -> None:
    """Write a chunk without fsync. If a power cut damages the file, its checksum reveals that."""
    # The temporary file ends in `.data`, so that eviction deletes it if a crash leaves it behind.
    descriptor, draft = tempfile.mkstemp(".data", "draft-", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines([body, trailer])
        Path(draft).replace(path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise
