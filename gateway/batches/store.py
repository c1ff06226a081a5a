"""Keeps files and batches in the data folder. Every method blocks, and may raise StorageError.

batches/batches.sqlite   a record of each file and batch
batches/files/ID         a file's content
batches/jobs/ID.claim    the lock of a batch that has begun
batches/spare            room that is given up when a record must change on a full disk

A batch writes its results straight into files/, and they get their records when it ends. So neither
ending a batch nor deleting a file needs free space. Format 1 had the results so far in jobs/ID/.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import TypeVar

import msgspec

from gateway.batches.records import Batch, StoredFile, as_batch, as_file, unix_time
from gateway.database import Database, StorageError, storage_errors
from gateway.errors import OverStorageLimit, UnknownBatch, UnknownFile

FORMAT = 2
SPARE_BYTES = 1 << 20
_SPARE_STEP_BYTES = 16 << 10
MAX_OPEN_BATCHES_PER_KEY = 100
# A key's older batches are forgotten, though their files stay.
MAX_ENDED_BATCHES_PER_KEY = 1000

_SCHEMA = (
    "CREATE TABLE files (number INTEGER PRIMARY KEY, id UNIQUE, owner, bytes, expires_at, record)",
    "CREATE INDEX files_by_owner ON files (owner)",
    "CREATE INDEX files_by_expiry ON files (expires_at)",
    # `forget_at` is null until the batch has ended.
    """CREATE TABLE batches (
        number INTEGER PRIMARY KEY, id UNIQUE, owner, input_file_id, forget_at, record
    )""",
    "CREATE INDEX batches_by_owner ON batches (owner)",
    "CREATE INDEX batches_by_end ON batches (forget_at)",
)
_OPEN_INPUTS = "SELECT input_file_id FROM batches WHERE forget_at IS NULL"

T = TypeVar("T")


class BatchStore:
    def __init__(self, data_folder: Path) -> None:
        self.data_folder = data_folder
        folder = data_folder / "batches"
        self.files_folder = folder / "files"
        self.jobs_folder = folder / "jobs"
        self._database = Database(folder / "batches.sqlite", _SCHEMA, FORMAT)
        self._spare = folder / "spare"

    def adopt(self, key_name: str, owner: str) -> None:
        """Give a key the files and batches that format 1 kept under its name."""

        def give(connection: sqlite3.Connection) -> None:
            query = "SELECT record FROM {} WHERE owner = ?"
            for [record] in connection.execute(query.format("files"), [key_name]).fetchall():
                _put_file(connection, msgspec.structs.replace(as_file(record), owner=owner))
            for [record] in connection.execute(query.format("batches"), [key_name]).fetchall():
                _put_batch(connection, msgspec.structs.replace(as_batch(record), owner=owner))

        if self.files(key_name) or self.batches(key_name):
            self._change(give)

    def require_room(self) -> None:
        """Raise StorageError if the disk is all but full."""
        with storage_errors(self.files_folder), TemporaryFile(dir=self.files_folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, SPARE_BYTES)

    def reserve(self, file: StoredFile, max_files: int, max_bytes: int) -> None:
        """Record a file that is about to be uploaded, and lower its `bytes` to the room left."""
        with self._database.writing() as connection:
            count, used_bytes = _stored_by(connection, file.owner)
            if count >= max_files:
                cause = f"The key {file.key_name} may keep {max_files} files (max_key_files)."
                raise OverStorageLimit(f"{cause} Delete some first.")
            file.bytes = max(0, min(file.bytes, max_bytes - used_bytes))
            _put_file(connection, file)
            self.files_folder.mkdir(0o700, exist_ok=True)
            self.jobs_folder.mkdir(0o700, exist_ok=True)
        self._keep_spare()

    def put_file(self, file: StoredFile) -> None:
        with self._database.writing() as connection:
            _put_file(connection, file)

    def file(self, file_id: str, owner: str) -> StoredFile:
        with self._database.reading() as connection:
            return _file(connection, file_id, owner)

    def files(self, owner: str) -> list[StoredFile]:
        """Return the key's files, newest first. Some may have expired, or not be complete."""
        with self._database.reading() as connection:
            query = "SELECT record FROM files WHERE owner = ? ORDER BY number DESC"
            return [as_file(record) for [record] in connection.execute(query, [owner])]

    def stored_bytes(self, owner: str) -> int:
        with self._database.reading() as connection:
            return _stored_by(connection, owner)[1]

    def delete_file(self, file: StoredFile) -> None:
        """Delete a file. If it is a batch's input, the content stays until that has ended."""

        def delete(connection: sqlite3.Connection) -> None:
            if (file.id,) in connection.execute(_OPEN_INPUTS).fetchall():
                _put_file(connection, msgspec.structs.replace(file, expires_at=0))
            else:
                (self.files_folder / file.id).unlink(missing_ok=True)
                connection.execute("DELETE FROM files WHERE id = ?", [file.id])

        self._change(delete)

    def add_batch(self, batch: Batch) -> None:
        with self._database.writing() as connection:
            _file(connection, batch.input_file_id, batch.owner, "input_file_id")
            query = "SELECT count(*) FROM batches WHERE owner = ? AND forget_at IS NULL"
            [open_batches] = connection.execute(query, [batch.owner]).fetchone()
            if open_batches >= MAX_OPEN_BATCHES_PER_KEY:
                cause = f"The key {batch.key_name} has {open_batches} batches that have not ended."
                raise OverStorageLimit(f"{cause} Wait for one, or cancel one.")
            _put_batch(connection, batch)
            connection.execute(
                """DELETE FROM batches WHERE number IN (
                    SELECT number FROM batches WHERE owner = ? AND forget_at NOTNULL
                    ORDER BY number DESC LIMIT -1 OFFSET ?
                )""",
                (batch.owner, MAX_ENDED_BATCHES_PER_KEY),
            )

    def batch(self, batch_id: str, is_shown: Callable[[Batch], bool] = bool) -> Batch:
        with self._database.reading() as connection:
            return _batch(connection, batch_id, is_shown)

    def batches(self, owner: str) -> list[Batch]:
        return self._batches("WHERE owner = ? ORDER BY number DESC", owner)

    def open_batches(self) -> list[Batch]:
        return self._batches("WHERE forget_at IS NULL ORDER BY number")

    def latest_batches(self, count: int, is_shown: Callable[[Batch], bool]) -> list[Batch]:
        """Return batches of all keys, with those that have not ended first."""
        with self._database.reading() as connection:
            query = "SELECT record FROM batches ORDER BY forget_at NOTNULL, number DESC"
            batches = (as_batch(record) for [record] in connection.execute(query))
            return list(islice(filter(is_shown, batches), count))

    def update(
        self, batch_id: str, change: Callable[[Batch], None], new_files: Sequence[StoredFile] = ()
    ) -> Batch:
        """Change a batch and add its files of results, all in one transaction."""

        def apply(connection: sqlite3.Connection) -> Batch:
            batch = _batch(connection, batch_id)
            change(batch)
            _put_batch(connection, batch)
            for file in new_files:
                _put_file(connection, file)
            return batch

        return self._change(apply)

    def remove_expired(self) -> None:
        def remove(connection: sqlite3.Connection) -> None:
            query = f"SELECT id FROM files WHERE expires_at <= ? AND id NOT IN ({_OPEN_INPUTS})"
            expired = connection.execute(query, [unix_time()]).fetchall()
            # The content goes first, so that a kill never leaves any without a record.
            for [file_id] in expired:
                (self.files_folder / file_id).unlink(missing_ok=True)
            connection.executemany("DELETE FROM files WHERE id = ?", expired)
            connection.execute("DELETE FROM batches WHERE forget_at <= ?", [unix_time()])
            query = "SELECT id FROM batches WHERE forget_at IS NULL"
            still_open = {batch_id for [batch_id] in connection.execute(query)}
            for path in self.jobs_folder.glob("*"):
                if path.stem not in still_open:
                    shutil.rmtree(path, ignore_errors=True)
                    path.unlink(missing_ok=True)

        if self._database.path.exists():
            self._change(remove)

    def _change(self, transaction: Callable[[sqlite3.Connection], T]) -> T:
        """Run a transaction even on a full disk, where SQLite has no room for its journal."""
        try:
            with self._database.writing() as connection:
                return transaction(connection)
        except StorageError:
            with storage_errors(self._spare):
                self._spare.unlink(missing_ok=True)
            with self._database.writing() as connection:
                return transaction(connection)
        finally:
            self._keep_spare()

    def _keep_spare(self) -> None:
        """Take the spare room, or as much of it as there is, before another program does."""
        with suppress(OSError), self._spare.open("ab") as spare:
            for size_bytes in range(spare.tell(), SPARE_BYTES, _SPARE_STEP_BYTES):
                os.posix_fallocate(spare.fileno(), size_bytes, _SPARE_STEP_BYTES)

    def _batches(self, selection: str, *values: object) -> list[Batch]:
        with self._database.reading() as connection:
            rows = connection.execute(f"SELECT record FROM batches {selection}", values)
            return [as_batch(record) for [record] in rows]


def _stored_by(connection: sqlite3.Connection, owner: str) -> tuple[int, int]:
    query = "SELECT count(*), total(bytes) FROM files WHERE owner = ?"
    count, used_bytes = connection.execute(query, [owner]).fetchone()
    return count, int(used_bytes)


def _file(
    connection: sqlite3.Connection, file_id: str, owner: str, param: str = "file_id"
) -> StoredFile:
    query = "SELECT record FROM files WHERE id = ? AND owner = ?"
    row = connection.execute(query, (file_id, owner)).fetchone()
    if row and (file := as_file(row[0])).is_available:
        return file
    raise UnknownFile(f"This key has no file {file_id[:64]!a}. It may have expired.", param)


def _batch(
    connection: sqlite3.Connection, batch_id: str, is_shown: Callable[[Batch], bool] = bool
) -> Batch:
    row = connection.execute("SELECT record FROM batches WHERE id = ?", [batch_id]).fetchone()
    if row and is_shown(batch := as_batch(row[0])):
        return batch
    raise UnknownBatch(f"This key has no batch {batch_id[:64]!a}.", "batch_id")


def _put_file(connection: sqlite3.Connection, file: StoredFile) -> None:
    connection.execute(
        """INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        (owner, bytes, expires_at, record) =
        (excluded.owner, excluded.bytes, excluded.expires_at, excluded.record)""",
        (file.id, file.owner, file.bytes, file.expires_at, msgspec.json.encode(file)),
    )


def _put_batch(connection: sqlite3.Connection, batch: Batch) -> None:
    forget_at = batch.reached_at[batch.status] + batch.record_seconds if batch.has_ended else None
    connection.execute(
        """INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        (owner, forget_at, record) = (excluded.owner, excluded.forget_at, excluded.record)""",
        (batch.id, batch.owner, batch.input_file_id, forget_at, msgspec.json.encode(batch)),
    )
