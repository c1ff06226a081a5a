"""Opens the SQLite databases in the data folder, which several processes may share.

A `Database` blocks, so the gateway calls it only from a thread.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from engines.trust import UntrustedPath, make_private_folder, require_trusted
from gateway.syncer import Syncer

log = logging.getLogger(__name__)

# A transaction waits this long for another process's transaction to end.
LOCK_SECONDS = 10
# The gateway's start and stop, and a request that needs the disk, wait at most this long for it.
DISK_SECONDS = 5.0

T = TypeVar("T")


class StorageError(Exception):
    """The data folder can't be read or written. The message names the path and the cause."""


@contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        cause = error.strerror if isinstance(error, OSError) else None
        raise StorageError(f"Can't use {path}: {cause or error}.") from error
    except UntrustedPath as error:
        raise StorageError(str(error)) from error


class DiskThread:
    """Runs disk calls in their own thread, so a stalled disk can't fill asyncio's thread pool."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    async def run(self, call: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, call, *arguments)


class DiskSyncer(Syncer):
    """A Syncer for a database, whose `problem` says when the disk is stalled or failing."""

    def __init__(
        self, sync: Callable[[], Awaitable[None]], interval_seconds: float, consequence: str
    ) -> None:
        super().__init__(self._try_to_sync, interval_seconds, DISK_SECONDS)
        self._sync_or_raise = sync
        self._consequence = consequence
        self.failure: str | None = None

    @property
    def problem(self) -> str | None:
        cause = "The data folder does not answer." if self.is_late else self.failure
        return cause and f"{self._consequence} {cause}"

    async def _try_to_sync(self) -> None:
        try:
            await self._sync_or_raise()
        except StorageError as error:
            if not self.failure:
                log.warning("%s %s", self._consequence, error)
            self.failure = str(error)
        else:
            self.failure = None


class Database:
    """One SQLite file. Each transaction opens it afresh, so a past disk error leaves no trace.

    SQLite's default journal is used, since a write-ahead log is unsafe in a network home folder.
    """

    def __init__(self, path: Path, schema: Sequence[str], version: int = 1) -> None:
        """`writing` stamps an older file with `version`, so its block must migrate the tables."""
        self.path = path
        self._schema = schema
        self._version = version

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._explaining_errors():
            make_private_folder(self.path.parent)
            with closing(sqlite3.connect(self.path, LOCK_SECONDS)) as connection, connection:
                connection.execute("BEGIN IMMEDIATE")
                if not (version := self._version_of(connection)):
                    self._make_tables(connection)
                yield connection
                # Setting the version needs disk space, so let the caller delete rows first.
                if version < self._version:
                    connection.execute(f"PRAGMA user_version = {self._version}")

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A database that nobody has written yet reads as empty, and is not created."""
        with self._explaining_errors():
            if self.path.exists():
                require_trusted(self.path.parent)
                with closing(sqlite3.connect(self.path, LOCK_SECONDS)) as connection:
                    connection.execute("BEGIN")
                    if self._version_of(connection):
                        yield connection
                        return
            with closing(sqlite3.connect(":memory:")) as connection:
                self._make_tables(connection)
                yield connection

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            with storage_errors(self.path):
                yield
        except msgspec.DecodeError as error:
            raise StorageError(f"Can't use {self.path}: a row is damaged ({error}).") from error

    def _version_of(self, connection: sqlite3.Connection) -> int:
        [version] = connection.execute("PRAGMA user_version").fetchone()
        if version > self._version:
            raise StorageError(f"{self.path} has format {version}, which needs a newer kvgate.")
        return int(version)

    def _make_tables(self, connection: sqlite3.Connection) -> None:
        for statement in self._schema:
            connection.execute(statement)
