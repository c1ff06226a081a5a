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

from gateway.errors import RequestError, StorageFailed, WrongBatchStatus


def unix_time() -> int:
    return int(time.time())


class _Owned(msgspec.Struct, kw_only=True):
    # The `NamedKey.identity` of the API key that made the record. Older releases stored its name.
    owner: str
    key_name: str = ""
    created_at: int = msgspec.field(default_factory=unix_time)
    expires_at: int

    def __post_init__(self) -> None:
        self.key_name = self.key_name or self.owner


class StoredFile(_Owned, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: f"file-{secrets.token_hex(12)}")
    filename: str = ""
    purpose: str = "batch"
    # During an upload, this is the room that is reserved for the file.
    bytes: int = 0
    is_complete: bool = True

    @property
    def is_available(self) -> bool:
        return self.is_complete and self.expires_at > unix_time()

    def describe(self) -> dict[str, Any]:
        shown = ("id", "filename", "purpose", "bytes", "created_at", "expires_at")
        fields = {name: getattr(self, name) for name in shown}
        return {"object": "file", **fields, "status": "processed", "status_details": None}


class BatchStatus(StrEnum):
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


class Batch(_Owned, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: f"batch_{secrets.token_hex(12)}")
    # The gateway that accepted the batch, named by the identity of its --api-key. Its admins can
    # still see the batch after the owner's key is revoked.
    gateway: str = ""
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    # How long the result files, and this record, are kept after the batch has ended.
    output_seconds: int
    record_seconds: int
    # The models that the input names. Until the input has been read, this lists every model and
    # wildcard alias that the key could use when it created the batch.
    models: list[str]
    # The hash of each model's weights, where known. If a model's weights change, the batch waits.
    weights: dict[str, str] = {}
    # A request that names no model goes to this one.
    default_model: str | None = None
    status: BatchStatus = BatchStatus.VALIDATING
    # The batch will end in this status. Once it is set, no more requests are sent.
    ending: BatchStatus | None = None
    reached_at: dict[BatchStatus, int] = {}
    errors: list[BatchError] = []
    # Records from older releases have this single error in place of `errors`.
    error: BatchError | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    usage: dict[str, Any] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status is self.ending

    @property
    def belongs_to_a_name(self) -> bool:
        """Return whether `owner` is still a key's name, as older releases stored it."""
        return self.owner == self.key_name

    @property
    def may_send(self) -> bool:
        return self.ending is None and self.expires_at > unix_time()

    def start(self) -> None:
        if self.status is BatchStatus.VALIDATING:
            self._move_to(BatchStatus.IN_PROGRESS)

    def cancel(self) -> None:
        if self.ending is None:
            self.ending = BatchStatus.CANCELLED
            self._move_to(BatchStatus.CANCELLING)
        elif self.ending is not BatchStatus.CANCELLED:
            raise WrongBatchStatus(f"The batch can't be cancelled, because it is {self.status}.")

    def stop(self, ending: BatchStatus, errors: Sequence[BatchError] = ()) -> None:
        """Stop sending, and set the status that the batch will end in. The first call wins."""
        if self.ending is None:
            self.ending, self.errors = ending, list(errors)
            self._move_to(BatchStatus.FINALIZING)

    def end(self) -> None:
        assert self.ending
        self._move_to(self.ending)

    def describe(self, obstacle: "Obstacle | None" = None) -> dict[str, Any]:
        """Return OpenAI's batch object. It has no field for why a batch waits, so `errors` says."""
        errors = [*self.errors, self.error] if self.error else list(self.errors)
        if obstacle:
            cause = obstacle.public_message or obstacle.message
            errors.append(BatchError(obstacle.code, f"The batch is waiting. {cause}"))
        shown = ("id", "endpoint", "input_file_id", "completion_window", "metadata", "status")
        shown_too = ("created_at", "expires_at", "output_file_id", "error_file_id", "usage")
        later_statuses = (status for status in BatchStatus if status is not BatchStatus.VALIDATING)
        counts = {"total": self.total, "completed": self.completed, "failed": self.failed}
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in (*shown, *shown_too)},
            **{f"{status}_at": self.reached_at.get(status) for status in later_statuses},
            "model": self.models[0] if self.total and len(self.models) == 1 else None,
            "errors": {"object": "list", "data": msgspec.to_builtins(errors)} if errors else None,
            "request_counts": counts,
        }

    def _move_to(self, status: BatchStatus) -> None:
        self.status = status
        self.reached_at[status] = unix_time()


class Obstacle(msgspec.Struct, frozen=True):
    """Why a batch has to wait. The code is one of the API's error codes."""

    code: str
    message: str
    # The batch is not tried again for this long, unless the settings change.
    retry_seconds: float = 0
    # What the batch's owner sees in place of a `message` that may name a path or a worker.
    public_message: str | None = None

    @classmethod
    def of(cls, error: RequestError) -> "Obstacle":
        return cls(error.code, str(error), public_message=error.public_message)

    @classmethod
    def of_storage(cls, cause: str) -> "Obstacle":
        public = "The gateway's disk is full or failing. An admin can see the cause."
        return cls(StorageFailed.code, cause, public_message=public)

    @classmethod
    def of_weights(cls, model: str) -> "Obstacle":
        return cls(
            "weights_changed",
            f"{model} has other weights than when the batch was made, and a batch never mixes two. "
            "It goes on if they come back. Or cancel it, and make another of the remaining lines.",
        )
