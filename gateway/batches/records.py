"""The stored files and batches, and their shapes in OpenAI's API.

    validating -> in_progress -> finalizing -> completed, expired or failed
    validating -> finalizing -> failed
    validating or in_progress -> cancelling -> cancelled

A batch that ends in any way keeps the results that it has.
"""

import secrets
import time
from enum import StrEnum, auto
from typing import Any

import msgspec

from gateway.errors import WrongBatchStatus


def unix_time() -> int:
    return int(time.time())


class StoredFile(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: f"file-{secrets.token_hex(12)}")
    # The name of the key that the file belongs to.
    owner: str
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


class Batch(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: f"batch_{secrets.token_hex(12)}")
    owner: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    created_at: int = msgspec.field(default_factory=unix_time)
    expires_at: int
    # How long the files of results are kept, and how long this record is, once the batch has ended.
    output_seconds: int
    record_seconds: int
    # The models that the input names. Until it is read, these are the ones that were served.
    models: list[str]
    # A request that names no model goes to this one.
    default_model: str | None = None
    status: Status = Status.VALIDATING
    # The status that the batch will end in. Once this is set, no more requests are sent.
    ending: Status | None = None
    reached_at: dict[Status, int] = {}
    error: BatchError | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status is self.ending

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

    def stop(self, ending: Status, error: BatchError | None = None) -> None:
        """Decide how the batch ends, unless that has been decided."""
        if self.ending is None:
            self.ending, self.error = ending, error
            self._move_to(Status.FINALIZING)

    def end(self) -> None:
        assert self.ending
        self._move_to(self.ending)

    def describe(self) -> dict[str, Any]:
        shown = ("id", "endpoint", "input_file_id", "completion_window", "metadata", "status")
        shown_too = ("created_at", "expires_at", "output_file_id", "error_file_id")
        errors = self.error and {"object": "list", "data": [msgspec.to_builtins(self.error)]}
        later_statuses = (status for status in Status if status is not Status.VALIDATING)
        counts = {"total": self.total, "completed": self.completed, "failed": self.failed}
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in (*shown, *shown_too)},
            **{f"{status}_at": self.reached_at.get(status) for status in later_statuses},
            "model": self.models[0] if self.total and len(self.models) == 1 else None,
            "errors": errors,
            "request_counts": counts,
        }

    def _move_to(self, status: Status) -> None:
        self.status = status
        self.reached_at[status] = unix_time()
