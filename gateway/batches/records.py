"""The stored files and batches, and their shapes in OpenAI's API.

    validating -> in_progress -> finalizing -> completed, expired or failed
    validating -> finalizing -> failed
    validating or in_progress -> cancelling -> cancelled

A batch that ends in any way keeps the results that it has.
"""

import secrets
import time
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any

import msgspec

from gateway.errors import WrongBatchStatus


def unix_time() -> int:
    return int(time.time())


class StoredFile(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: f"file-{secrets.token_hex(12)}")
    # The identity of the key that the file belongs to, and that key's name when it made the file.
    owner: str
    key_name: str
    filename: str = ""
    purpose: str = "batch"
    # During an upload, this is the room that is reserved for the file.
    bytes: int = 0
    created_at: int = msgspec.field(default_factory=unix_time)
    expires_at: int
    is_complete: bool = True

    @property
    def is_available(self) -> bool:
        return self.is_complete and self.expires_at > unix_time()

    def describe(self) -> dict[str, Any]:
        shown = ("id", "filename", "purpose", "bytes", "created_at", "expires_at")
        fields = {name: getattr(self, name) for name in shown}
        return {"object": "file", **fields, "status": "processed", "status_details": None}


class Status(StrEnum):
    VALIDATING = auto()
    IN_PROGRESS = auto()
    FINALIZING = auto()
    CANCELLING = auto()
    COMPLETED = auto()
    FAILED = auto()
    EXPIRED = auto()
    CANCELLED = auto()


class BatchError(msgspec.Struct):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class TokenUsage(msgspec.Struct):
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def describe(self) -> dict[str, Any]:
        return {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.input_tokens + self.output_tokens,
        }


class Batch(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: f"batch_{secrets.token_hex(12)}")
    owner: str
    key_name: str
    # The identity of the default key of the gateway that took the batch, whose admins may see it.
    gateway: str = ""
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    created_at: int = msgspec.field(default_factory=unix_time)
    expires_at: int
    # How long the files of results are kept, and how long this record is, once the batch has ended.
    output_seconds: int
    record_seconds: int
    # The models that the input names. Until it is read, these are the names and patterns that
    # its key could use when it was made.
    models: list[str]
    # The weights that those names stood for, where known. No others may answer.
    weights: dict[str, str] = {}
    # A request that names no model goes to this one.
    default_model: str | None = None
    status: Status = Status.VALIDATING
    # The status that the batch will end in. Once this is set, no more requests are sent.
    ending: Status | None = None
    reached_at: dict[Status, int] = {}
    errors: list[BatchError] = []
    total: int = 0
    completed: int = 0
    failed: int = 0
    usage: TokenUsage | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status is self.ending

    @property
    def is_unclaimed(self) -> bool:
        """Return whether the batch is of format 1, and still belongs to a name and not to a key."""
        return self.owner == self.key_name

    @property
    def may_send(self) -> bool:
        return self.ending is None and self.expires_at > unix_time()

    def start(self) -> None:
        if self.status is Status.VALIDATING:
            self._move_to(Status.IN_PROGRESS)

    def cancel(self) -> None:
        if self.ending is None:
            self.ending = Status.CANCELLED
            self._move_to(Status.CANCELLING)
        elif self.ending is not Status.CANCELLED:
            raise WrongBatchStatus(f"The batch can't be cancelled, because it is {self.status}.")

    def stop(self, ending: Status, errors: Sequence[BatchError] = ()) -> None:
        """Decide how the batch ends, unless that has been decided."""
        if self.ending is None:
            self.ending, self.errors = ending, list(errors)
            self._move_to(Status.FINALIZING)

    def end(self) -> None:
        assert self.ending
        self._move_to(self.ending)

    def describe(self, waits_for: BatchError | None = None) -> dict[str, Any]:
        """OpenAI's API has no field for why a batch waits, so that is shown among its `errors`."""
        shown = ("id", "endpoint", "input_file_id", "completion_window", "metadata", "status")
        shown_too = ("created_at", "expires_at", "output_file_id", "error_file_id")
        errors = msgspec.to_builtins([*self.errors, waits_for] if waits_for else self.errors)
        later_statuses = (status for status in Status if status is not Status.VALIDATING)
        counts = {"total": self.total, "completed": self.completed, "failed": self.failed}
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in (*shown, *shown_too)},
            **{f"{status}_at": self.reached_at.get(status) for status in later_statuses},
            "model": self.models[0] if self.total and len(self.models) == 1 else None,
            "errors": {"object": "list", "data": errors} if errors else None,
            "usage": self.usage and self.usage.describe(),
            "request_counts": counts,
        }

    def _move_to(self, status: Status) -> None:
        self.status = status
        self.reached_at[status] = unix_time()


def as_file(record: bytes) -> StoredFile:
    return msgspec.convert(_upgraded(record), StoredFile)


def as_batch(record: bytes) -> Batch:
    return msgspec.convert(_upgraded(record), Batch)


def _upgraded(record: bytes) -> dict[str, Any]:
    """In format 1, the owner was a key's name, and a batch had at most one error."""
    fields: dict[str, Any] = msgspec.json.decode(record)
    fields.setdefault("key_name", fields["owner"])
    if error := fields.get("error"):
        fields["errors"] = [error]
    return fields
