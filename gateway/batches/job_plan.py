"""What a gateway tells the process that runs a batch, and how that process says why it exited."""

import msgspec

from gateway.batches.records import BatchError
from gateway.errors import RequestError, StorageFailed

# The batch can go on later. The process has printed its Obstacle.
EXIT_TEMPORARY = 75


class Obstacle(msgspec.Struct, frozen=True):
    """Why a batch waits."""

    code: str
    message: str
    # This is set if the message may name a path or a worker, which only admins may see.
    public_message: str | None = None
    # It is of no use to try again sooner, unless the settings change.
    retry_seconds: float = 0

    @classmethod
    def of(cls, error: RequestError) -> "Obstacle":
        return cls(error.code, str(error), error.public_message)

    @classmethod
    def of_storage(cls, cause: str) -> "Obstacle":
        public = "The gateway's disk is full or failing. An admin can see the cause."
        return cls(StorageFailed.code, cause, public)

    @classmethod
    def of_weights(cls, model: str) -> "Obstacle":
        return cls(
            "weights_changed",
            f"{model} has other weights than when the batch was made, and a batch never mixes two. "
            "It goes on if they come back. Or cancel it, and make another of the remaining lines.",
        )

    def for_owner(self) -> BatchError:
        return BatchError(self.code, f"The batch is waiting. {self.public_message or self.message}")


class JobPlan(msgspec.Struct):
    batch_id: str
    data_folder: str
    socket: str
    concurrency: int
    max_key_storage: int
