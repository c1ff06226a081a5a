"""Keeps files and batches in the data folder. Every method blocks, and may raise StorageError.

batches/batches.sqlite   a record of each file and batch
batches/files/ID         a file's content
batches/jobs/ID/         the locks of a batch that has begun, and its results so far
"""

import shutil
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from gateway.batches.records import Batch, StoredFile, unix_time
from gateway.database import Database, storage_errors
from gateway.errors import OverStorageLimit, UnknownBatch, UnknownFile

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
_as_file = msgspec.json.Decoder(StoredFile).decode
_as_batch = msgspec.json.Decoder(Batch).decode


class BatchStore:
    def __init__(self, data_folder: Path) -> None:
        self.data_folder = data_folder
        folder = data_folder / "batches"
        self.files_folder = folder / "files"
        self.jobs_folder = folder / "jobs"
        self._database = Database(folder / "batches.sqlite", _SCHEMA)

    def reserve(self, file: StoredFile, max_files: int, max_bytes: int) -> None:
        """Record a file that is about to be uploaded, and lower its `bytes` to the room left."""
        with self._database.writing() as connection:
            count, used_bytes = _stored_by(connection, file.owner)
            if count >= max_files:
                cause = f"The key {file.owner} may keep {max_files} files (max_key_files)."
                raise OverStorageLimit(f"{cause} Delete some first.")
            file.bytes = max(0, min(file.bytes, max_bytes - used_bytes))
            _put_file(connection, file)
            self.files_folder.mkdir(exist_ok=True)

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
            return [_as_file(record) for [record] in connection.execute(query, [owner])]

    def stored_bytes(self, owner: str) -> int:
        with self._database.reading() as connection:
            return _stored_by(connection, owner)[1]

    def delete_file(self, file: StoredFile) -> None:
        """Delete a file. If it is a batch's input, the content stays until that has ended."""
        self.put_file(msgspec.structs.replace(file, expires_at=0))
        self.remove_expired()

    def add_batch(self, batch: Batch) -> None:
        with self._database.writing() as connection:
            _file(connection, batch.input_file_id, batch.owner, "input_file_id")
            query = "SELECT count(*) FROM batches WHERE owner = ? AND forget_at IS NULL"
            [open_batches] = connection.execute(query, [batch.owner]).fetchone()
            if open_batches >= MAX_OPEN_BATCHES_PER_KEY:
                cause = f"The key {batch.owner} has {open_batches} batches that have not ended."
                raise OverStorageLimit(f"{cause} Wait for one, or cancel one.")
            _put_batch(connection, batch)
            connection.execute(
                """DELETE FROM batches WHERE number IN (
                    SELECT number FROM batches WHERE owner = ? AND forget_at NOTNULL
                    ORDER BY number DESC LIMIT -1 OFFSET ?
                )""",
                (batch.owner, MAX_ENDED_BATCHES_PER_KEY),
            )

    def batch(self, batch_id: str, owner: str | None = None) -> Batch:
        with self._database.reading() as connection:
            return _batch(connection, batch_id, owner)

    def batches(self, owner: str) -> list[Batch]:
        return self._batches("WHERE owner = ? ORDER BY number DESC", owner)

    def open_batches(self) -> list[Batch]:
        return self._batches("WHERE forget_at IS NULL ORDER BY number")

    def latest_batches(self, count: int) -> list[Batch]:
        """Return batches of all keys, with those that have not ended first."""
        return self._batches("ORDER BY forget_at NOTNULL, number DESC LIMIT ?", count)

    def update(
        self, batch_id: str, change: Callable[[Batch], None], new_files: Sequence[StoredFile] = ()
    ) -> Batch:
        """Change a batch and add its files of results, all in one transaction."""
        with self._database.writing() as connection:
            batch = _batch(connection, batch_id, None)
            change(batch)
            _put_batch(connection, batch)
            for file in new_files:
                _put_file(connection, file)
            return batch

    def remove_expired(self) -> None:
        if not self._database.path.exists():
            return
        with self._database.reading() as connection:
            expired = connection.execute(
                """SELECT id FROM files WHERE expires_at <= ?
                AND id NOT IN (SELECT input_file_id FROM batches WHERE forget_at IS NULL)""",
                [unix_time()],
            ).fetchall()
        # The content goes first. So a kill never leaves any without a record, and a disk that is
        # too full for a transaction gets room.
        with storage_errors(self.files_folder):
            for [file_id] in expired:
                (self.files_folder / file_id).unlink(missing_ok=True)
            job_folders = list(self.jobs_folder.glob("*"))
        still_open = {batch.id for batch in self.open_batches()}
        for folder in job_folders:
            if folder.name not in still_open:
                shutil.rmtree(folder, ignore_errors=True)
        with self._database.writing() as connection:
            connection.executemany("DELETE FROM files WHERE id = ?", expired)
            connection.execute("DELETE FROM batches WHERE forget_at <= ?", [unix_time()])

    def _batches(self, selection: str, *values: object) -> list[Batch]:
        with self._database.reading() as connection:
            rows = connection.execute(f"SELECT record FROM batches {selection}", values)
            return [_as_batch(record) for [record] in rows]


def _stored_by(connection: sqlite3.Connection, owner: str) -> tuple[int, int]:
    query = "SELECT count(*), total(bytes) FROM files WHERE owner = ?"
    count, used_bytes = connection.execute(query, [owner]).fetchone()
    return count, int(used_bytes)


def _file(
    connection: sqlite3.Connection, file_id: str, owner: str, param: str = "file_id"
) -> StoredFile:
    query = "SELECT record FROM files WHERE id = ? AND owner = ?"
    row = connection.execute(query, (file_id, owner)).fetchone()
    if row and (file := _as_file(row[0])).is_available:
        return file
    raise UnknownFile(f"This key has no file {file_id[:64]!a}. It may have expired.", param)


def _batch(connection: sqlite3.Connection, batch_id: str, owner: str | None) -> Batch:
    row = connection.execute("SELECT record FROM batches WHERE id = ?", [batch_id]).fetchone()
    if row and owner in (None, (batch := _as_batch(row[0])).owner):
        return batch
    raise UnknownBatch(f"This key has no batch {batch_id[:64]!a}.", "batch_id")


def _put_file(connection: sqlite3.Connection, file: StoredFile) -> None:
    connection.execute(
        """INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        (bytes, expires_at, record) = (excluded.bytes, excluded.expires_at, excluded.record)""",
        (file.id, file.owner, file.bytes, file.expires_at, msgspec.json.encode(file)),
    )


def _put_batch(connection: sqlite3.Connection, batch: Batch) -> None:
    forget_at = batch.reached_at[batch.status] + batch.record_seconds if batch.has_ended else None
    connection.execute(
        """INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        (forget_at, record) = (excluded.forget_at, excluded.record)""",
        (batch.id, batch.owner, batch.input_file_id, forget_at, msgspec.json.encode(batch)),
    )
