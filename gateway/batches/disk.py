"""Runs the Batches API's disk calls in their own threads, so a hung disk stalls nothing else."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.batches.store import BatchStore
from gateway.config.keys import NamedKey
from gateway.database import StorageError, storage_errors
from gateway.fleet.registry import Fleet

THREADS = 4
CALL_SECONDS = 60

T = TypeVar("T")


class Disk:
    def __init__(self, data_folder: Path, fleet: Fleet) -> None:
        self._fleet = fleet
        self.store = BatchStore(data_folder)
        self._threads = ThreadPoolExecutor(THREADS, "batches")
        self._adopters: set[str] = set()

    async def owner(self, key: NamedKey) -> str:
        """Return the owner id under which an API key's files and batches are stored.

        Older releases stored them under the key's name, and this moves those to the id. An
        unrelated gateway may share the folder and have a key of the same name. So if there are old
        batches, they are moved only by a gateway that serves one of their models.
        """
        if key.identity not in self._adopters:
            batches = await self.call(self.store.batches, key.name)
            models = {self._fleet.target(name).model for each in batches for name in each.models}
            if not models or any(map(self._fleet.serving, models)):
                await self.call(self.store.adopt, key.name, key.identity)
                self._adopters.add(key.identity)
        return key.identity

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)`. Raise StorageError if the disk fails or stalls."""
        folder = self.store.data_folder
        result = asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
        try:
            async with asyncio.timeout(CALL_SECONDS):
                with storage_errors(folder):
                    return await result
        except TimeoutError:
            raise StorageError(f"{folder} gave no answer in {CALL_SECONDS} s.") from None
