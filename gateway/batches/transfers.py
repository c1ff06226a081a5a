"""Streams files to and from the data folder, so that none is ever held in memory."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

from engines.tasks import now
from gateway.batches.disk import Disk
from gateway.batches.records import StoredFile, unix_time
from gateway.batches.upload_form import MAX_OVERHEAD_BYTES, UploadForm
from gateway.config import Settings
from gateway.config.keys import NamedKey
from gateway.config.live import LiveSettings
from gateway.database import StorageError
from gateway.errors import (
    BadRequest,
    BodyTooLarge,
    ClientLeft,
    OverQuota,
    OverStorageLimit,
    SlowRequest,
)
from gateway.http.downstream import Downstream

MAX_TRANSFERS_PER_KEY = 16
MAX_UPLOAD_SECONDS = 3600
_PIECE_BYTES = 128 << 10


class Transfers:
    def __init__(self, settings: LiveSettings, disk: Disk) -> None:
        self._settings, self._disk = settings, disk
        self._running: Counter[str] = Counter()

    async def upload(self, key: NamedKey, client: Downstream) -> StoredFile:
        """Store the file in a request's form. If that fails, nothing of it is left."""
        settings, call, store = self._settings.current, self._disk.call, self._disk.store
        declared_bytes = int(client.header(b"content-length") or 0)
        file = StoredFile(
            owner=await self._disk.owner(key),
            key_name=key.name,
            bytes=int(min(declared_bytes or settings.max_file_size, settings.max_file_size)),
            # If the gateway is killed during the upload, this expiry removes the partial file.
            expires_at=unix_time() + MAX_UPLOAD_SECONDS + 600,
            is_complete=False,
        )
        form = UploadForm(client.header(b"content-type", b""), store.files_folder / file.id)
        with self._counted(file):
            await call(store.reserve, file, settings.max_key_files, settings.max_key_storage)
            try:
                _require_room(file, declared_bytes - MAX_OVERHEAD_BYTES, settings)
                await self._receive(client, form, file)
                await call(store.put_file, file)
            except BaseException:
                # Close it first, because a deleted file takes up disk for as long as it is open.
                with suppress(StorageError):
                    await call(form.close)
                with suppress(StorageError):
                    await call(store.delete_file, file)
                raise
        return file

    @asynccontextmanager
    async def download(self, file: StoredFile) -> AsyncIterator[Callable[[], Awaitable[bytes]]]:
        """Yield a function that reads the file's next piece, even if it is deleted meanwhile."""
        call, path = self._disk.call, self._disk.store.files_folder / file.id
        with self._counted(file):
            content = await call(lambda: path.open("rb"))
            try:
                yield partial(call, content.read, _PIECE_BYTES)
            finally:
                with suppress(StorageError):
                    await call(content.close)

    async def _receive(self, client: Downstream, form: UploadForm, file: StoredFile) -> None:
        settings, has_more = self._settings.current, True
        deadline = now() + MAX_UPLOAD_SECONDS
        while has_more:
            if (message := await client.receive_in_time())["type"] == "http.disconnect":
                raise ClientLeft
            if now() > deadline:
                raise SlowRequest(f"The upload has taken over {MAX_UPLOAD_SECONDS} s.")
            await self._disk.call(form.feed, message.get("body", b""))
            _require_room(file, form.file_bytes, settings)
            has_more = message.get("more_body", False)
        fields = await self._disk.call(form.finish)
        if fields.get(b"purpose") != b"batch":
            raise BadRequest("`purpose` must be batch. kvgate has no other use for it.", "purpose")
        file.expires_at = unix_time() + kept_seconds(
            fields.get(b"expires_after[seconds]"), settings
        )
        file.filename, file.bytes, file.is_complete = form.filename, form.file_bytes, True

    @contextmanager
    def _counted(self, file: StoredFile) -> Iterator[None]:
        if self._running[file.owner] >= MAX_TRANSFERS_PER_KEY:
            cause = f"The key {file.key_name} may move {MAX_TRANSFERS_PER_KEY} files at once."
            raise OverQuota(cause, 1)
        self._running[file.owner] += 1
        try:
            yield
        finally:
            self._running[file.owner] -= 1


def kept_seconds(asked: bytes | str | int | None, settings: Settings) -> int:
    """Return the seconds for which a file is kept: what the client asked, up to `file_days`."""
    longest = round(settings.file_days * 86400)
    with suppress(ValueError):
        if asked is None or int(asked) > 0:
            return min(int(asked or longest), longest)
    raise BadRequest("A file must expire after a whole number of seconds.", "expires_after")


def _require_room(file: StoredFile, size_bytes: int, settings: Settings) -> None:
    if size_bytes > settings.max_file_size:
        raise BodyTooLarge(f"The file is over {settings.max_file_size} bytes (max_file_size).")
    if size_bytes > file.bytes:
        room = f"{file.bytes} of its {settings.max_key_storage} bytes left (max_key_storage)"
        raise OverStorageLimit(f"The key {file.key_name} has {room}. Delete some files first.")
