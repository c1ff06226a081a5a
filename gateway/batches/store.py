"""Keeps files and batches in the data folder. Every method blocks, and may raise StorageError.

batches/batches.sqlite   a record of each file and batch
batches/files/ID         a file's content
batches/jobs/ID.claim    the lock of a batch that has begun
batches/spare            room that is given up when a record must change on a full disk

A batch writes its results directly into files/, so ending it copies nothing and works on a full
disk. The result files get their records only then. Older releases kept unfinished results in
jobs/ID/.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from sqlite3 import Connection
from tempfile import TemporaryFile
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from gateway.batches.records import Batch, StoredFile, unix_time
from gateway.database import Database, StorageError, storage_errors
from gateway.errors import OverStorageLimit, UnknownBatch, UnknownFile

FORMAT = 2
SPARE_BYTES = 1 << 20
_SPARE_STEP_BYTES = 16 << 10
MAX_OPEN_BATCHES_PER_KEY = 100
# Beyond this many, the records of a key's oldest batches are deleted. Their files stay.
MAX_ENDED_BATCHES_PER_KEY = 1000

_SCHEMA = (
    "CREATE TABLE files (number INTEGER PRIMARY KEY, id UNIQUE, owner, bytes, expires_at, record)",
    "CREATE INDEX files_by_owner ON files (owner)",
    "CREATE INDEX files_by_expiry ON files (expires_at)",
    # `forget_at` is when the record will be deleted. It is null until the batch has ended.
    """CREATE TABLE batches (
        number INTEGER PRIMARY KEY, id UNIQUE, owner, input_file_id, forget_at, record
    )""",
    "CREATE INDEX batches_by_owner ON batches (owner)",
    "CREATE INDEX batches_by_end ON batches (forget_at)",
)
_TABLES = {StoredFile: "files", Batch: "batches"}
_OPEN = "WHERE forget_at IS NULL"

T = TypeVar("T")
Stored = TypeVar("Stored", StoredFile, Batch)


class BatchStore:
    def __init__(self, data_folder: Path) -> None:
        self.data_folder = data_folder
        folder = data_folder / "batches"
        self.files_folder, self.jobs_folder = folder / "files", folder / "jobs"
        self._database = Database(folder / "batches.sqlite", _SCHEMA, FORMAT)
        self._spare = folder / "spare"

    def files(self, owner: str) -> list[StoredFile]:
        """Return the key's files, newest first. Some may have expired, or not be complete."""
        return self._read(StoredFile, "WHERE owner = ? ORDER BY number DESC", owner)

    def batches(self, owner: str) -> list[Batch]:
        return self._read(Batch, "WHERE owner = ? ORDER BY number DESC", owner)

    def open_batches(self) -> list[Batch]:
        return self._read(Batch, f"{_OPEN} ORDER BY number")

    def latest_batches(self, count: int, is_shown: Callable[[Batch], bool]) -> list[Batch]:
        """Return batches of all keys, with those that have not ended first."""
        with self._database.reading() as db:
            batches = _select(db, Batch, "ORDER BY forget_at NOTNULL, number DESC")
            return list(islice(filter(is_shown, batches), count))

    def file(self, file_id: str, owner: str) -> StoredFile:
        with self._database.reading() as db:
            return _file(db, file_id, owner, "file_id")

    def batch(self, batch_id: str, is_shown: Callable[[Batch], bool] = bool) -> Batch:
        with self._database.reading() as db:
            return _batch(db, batch_id, is_shown)

    def stored_bytes(self, owner: str) -> int:
        with self._database.reading() as db:
            return _count_and_bytes(db, owner)[1]

    def require_room(self) -> None:
        """Raise StorageError if the disk is all but full."""
        with storage_errors(self.files_folder), TemporaryFile(dir=self.files_folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, SPARE_BYTES)

    def reserve(self, file: StoredFile, max_files: int, max_bytes: int) -> None:
        """Record a file before its upload, and cap `file.bytes` at the key's remaining storage."""
        with self._database.writing() as db:
            count, used_bytes = _count_and_bytes(db, file.owner)
            if count >= max_files:
                cause = f"The key {file.key_name} may keep {max_files} files (max_key_files)."
                raise OverStorageLimit(f"{cause} Delete some first.")
            file.bytes = max(0, min(file.bytes, max_bytes - used_bytes))
            _put(db, file)
            self.files_folder.mkdir(0o700, exist_ok=True)
        self._keep_spare()

    def put_file(self, file: StoredFile) -> None:
        with self._database.writing() as db:
            _put(db, file)

    def add_batch(self, batch: Batch) -> None:
        with self._database.writing() as db:
            _file(db, batch.input_file_id, batch.owner, "input_file_id")
            count = len(list(_select(db, Batch, f"{_OPEN} AND owner = ?", batch.owner)))
            if count >= MAX_OPEN_BATCHES_PER_KEY:
                cause = f"The key {batch.key_name} has {count} batches that have not ended."
                raise OverStorageLimit(f"{cause} Wait for one, or cancel one.")
            _put(db, batch)
            db.execute(
                """DELETE FROM batches WHERE number IN (SELECT number FROM batches
                WHERE owner = ? AND forget_at NOTNULL ORDER BY number DESC LIMIT -1 OFFSET ?)""",
                (batch.owner, MAX_ENDED_BATCHES_PER_KEY),
            )

    def update(
        self, batch_id: str, change: Callable[[Batch], None], new_files: Sequence[StoredFile] = ()
    ) -> Batch:
        """Change a batch and add its files of results, all in one transaction."""

        def apply(db: Connection) -> Batch:
            change(batch := _batch(db, batch_id))
            _put(db, batch, *new_files)
            return batch

        return self._even_on_a_full_disk(apply)

    def adopt(self, key_name: str, owner: str) -> None:
        """Move the records that older releases stored under a key's name to its owner id."""

        def give(db: Connection) -> None:
            _put(db, *(replace(f, owner=owner) for f in _select(db, StoredFile, *by_name)))
            _put(db, *(replace(b, owner=owner) for b in _select(db, Batch, *by_name)))

        by_name = "WHERE owner = ?", key_name
        if self.files(key_name) or self.batches(key_name):
            self._even_on_a_full_disk(give)

    def delete_file(self, file: StoredFile) -> None:
        """Hide a file now, and delete its content once no unfinished batch has it as its input."""

        def expire(db: Connection) -> None:
            _put(db, replace(file, expires_at=0))
            self._remove_expired_files(db)

        self._even_on_a_full_disk(expire)

    def remove_expired(self) -> None:
        def remove(db: Connection) -> None:
            self._remove_expired_files(db)
            db.execute("DELETE FROM batches WHERE forget_at <= ?", [unix_time()])
            still_open = {batch.id for batch in _select(db, Batch, _OPEN)}
            for path in self.jobs_folder.glob("*"):
                if path.stem not in still_open:
                    shutil.rmtree(path, ignore_errors=True)
                    path.unlink(missing_ok=True)

        if self._database.path.exists():
            self._even_on_a_full_disk(remove)

    def _remove_expired_files(self, db: Connection) -> None:
        unneeded = (
            f"WHERE expires_at <= ? AND id NOT IN (SELECT input_file_id FROM batches {_OPEN})"
        )
        for file in list(_select(db, StoredFile, unneeded, unix_time())):
            # The content is deleted before its record, so that a kill leaves no orphaned file.
            (self.files_folder / file.id).unlink(missing_ok=True)
            db.execute("DELETE FROM files WHERE id = ?", [file.id])

    def _read(self, kind: type[Stored], selection: str, *values: object) -> list[Stored]:
        with self._database.reading() as db:
            return list(_select(db, kind, selection, *values))

    def _even_on_a_full_disk(self, transaction: Callable[[Connection], T]) -> T:
        """Run a transaction. If it fails, delete the spare file to free some disk, and retry."""
        try:
            with suppress(StorageError), self._database.writing() as db:
                return transaction(db)
            with storage_errors(self._spare):
                self._spare.unlink(missing_ok=True)
            with self._database.writing() as db:
                return transaction(db)
        finally:
            self._keep_spare()

    def _keep_spare(self) -> None:
        """Recreate the spare file, which holds space that can be freed when the disk is full."""
        with suppress(OSError), self._spare.open("ab") as spare:
            for size_bytes in range(spare.tell(), SPARE_BYTES, _SPARE_STEP_BYTES):
                os.posix_fallocate(spare.fileno(), size_bytes, _SPARE_STEP_BYTES)


def _select(
    db: Connection, kind: type[Stored], selection: str, *values: object
) -> Iterator[Stored]:
    for [record] in db.execute(f"SELECT record FROM {_TABLES[kind]} {selection}", values):
        yield msgspec.json.decode(record, type=kind)


def _put(db: Connection, *records: StoredFile | Batch) -> None:
    """Insert or replace each record. A replaced one keeps its `number`, by which lists sort."""
    for each in records:
        if isinstance(each, StoredFile):
            columns: tuple[object, object] = each.bytes, each.expires_at
        else:
            ended_at = each.reached_at[each.status] if each.has_ended else None
            columns = each.input_file_id, ended_at and ended_at + each.record_seconds
        table = _TABLES[type(each)]
        number = f"(SELECT number FROM {table} WHERE id = ?)"
        row = each.id, each.id, each.owner, *columns, msgspec.json.encode(each)
        db.execute(f"REPLACE INTO {table} VALUES ({number}, ?, ?, ?, ?, ?)", row)


def _count_and_bytes(db: Connection, owner: str) -> tuple[int, int]:
    [[count, size]] = db.execute(
        "SELECT count(*), total(bytes) FROM files WHERE owner = ?", [owner]
    )
    return count, int(size)


def _file(db: Connection, file_id: str, owner: str, param: str) -> StoredFile:
    for file in _select(db, StoredFile, "WHERE id = ? AND owner = ?", file_id, owner):
        if file.is_available:
            return file
    raise UnknownFile(f"This key has no file {file_id[:64]!a}. It may have expired.", param)


def _batch(db: Connection, batch_id: str, is_shown: Callable[[Batch], bool] = bool) -> Batch:
    for batch in filter(is_shown, _select(db, Batch, "WHERE id = ?", batch_id)):
        return batch
    raise UnknownBatch(f"This key has no batch {batch_id[:64]!a}.", "batch_id")
