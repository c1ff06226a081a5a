"""The errors with which the gateway refuses or fails a request, each with its HTTP status."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

# The processes that parse large bodies import this module, and importing Worker would slow their
# start.
if TYPE_CHECKING:
    from engines.lifecycle.worker import Worker


class RequestError(Exception):
    status: ClassVar[int]
    code: ClassVar[str]
    headers: Mapping[str, str] = {}
    # Non-admin keys get this message instead, if the real one can name a worker, a path or a log.
    public_message: str | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    def describe(self) -> dict[str, str | None]:
        """Return the error in the shape of the `error` object of OpenAI's API."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def without_details(self) -> "RequestError":
        """Return the error as a non-admin key may see it."""
        if self.public_message is None:
            return self
        return type(self)(self.public_message, self.param)


class BadRequest(RequestError):
    status, code = 400, "invalid_request"


class CacheNotPrivate(RequestError):
    status, code = 400, "cache_not_private"


class OverStorageLimit(RequestError):
    status, code = 400, "storage_limit_exceeded"


class Unauthorized(RequestError):
    status, code = 401, "invalid_api_key"
    headers: Mapping[str, str] = {"www-authenticate": "Bearer"}


class MissingKey(Unauthorized):
    """The request has no key at all, as opposed to a wrong one."""


class Forbidden(RequestError):
    status, code = 403, "admin_only"


class UnknownRoute(RequestError):
    status, code = 404, "unknown_route"


class UnknownModel(RequestError):
    status, code = 404, "model_not_found"


class UnknownResponse(RequestError):
    status, code = 404, "response_not_found"


class UnknownFile(RequestError):
    status, code = 404, "file_not_found"


class UnknownBatch(RequestError):
    status, code = 404, "batch_not_found"


class UnknownKey(RequestError):
    status, code = 404, "key_not_found"


class WrongMethod(RequestError):
    status, code = 405, "method_not_allowed"


class SlowRequest(RequestError):
    status, code = 408, "request_timeout"


class WrongBatchStatus(RequestError):
    status, code = 409, "wrong_batch_status"
    headers: Mapping[str, str] = {"x-should-retry": "false"}


class KeyExists(RequestError):
    status, code = 409, "key_exists"
    headers: Mapping[str, str] = {"x-should-retry": "false"}


class BodyTooLarge(RequestError):
    status, code = 413, "request_too_large"


class UpgradeRequired(RequestError):
    status, code = 426, "websocket_not_supported"
    headers: Mapping[str, str] = {"upgrade": "HTTP/1.1", "connection": "upgrade, close"}

    def __init__(self) -> None:
        super().__init__("kvgate serves no WebSockets. Send the request over plain HTTP.")


class OverQuota(RequestError):
    status, code = 429, "rate_limit_exceeded"

    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message)
        self.headers = {"retry-after": str(retry_seconds)}


class BudgetSpent(OverQuota):
    """The SDKs are told not to retry, since Anthropic's would sleep until the next day."""

    code = "insufficient_quota"

    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message, retry_seconds)
        self.headers = {**self.headers, "x-should-retry": "false"}


class HeadTooLarge(RequestError):
    status, code = 431, "headers_too_large"


class InternalError(RequestError):
    status, code = 500, "internal_error"


class WorkerFailed(RequestError):
    status, code = 502, "worker_failed"
    public_message = "A worker failed on this request."


class PoisonousRequest(WorkerFailed):
    """Two workers died while running the request, so the SDKs are told not to retry it."""

    public_message = "Two workers failed while running this request, which may be the cause."
    headers: Mapping[str, str] = {"x-should-retry": "false"}


class Unavailable(RequestError):
    status, code = 503, "unavailable"
    public_message: str | None = "No worker can take the request now."
    headers: Mapping[str, str] = {"retry-after": "2"}


class Busy(Unavailable):
    """The gateway itself takes no more requests for now."""

    public_message = None


class StorageFailed(Unavailable):
    public_message = "The gateway can't use its data folder. Its log has the cause."


class LastWorkerLost(Unavailable):
    """The last usable worker died while running the request, which may have been the cause."""

    headers: Mapping[str, str] = {**Unavailable.headers, "x-kvgate-delivered": "1"}


class ReplyTooSlow(RequestError):
    status, code = 504, "worker_timeout"
    public_message = "The worker took longer than request_timeout."
    headers: Mapping[str, str] = {"x-should-retry": "false"}


class ClientLeft(Exception):
    """The client has closed its connection, so the request needs no answer."""


class UpstreamError(Exception):
    """A worker failed to answer. `delivered` says whether it may have seen the request."""

    def __init__(self, why: str, *, delivered: bool = True) -> None:
        super().__init__(why)
        self.delivered = delivered


class Interruption(Exception):
    """The gateway takes a request off its worker, or out of the queue."""

    cause: ClassVar[str]


class Requeued(Interruption):
    """The worker fell asleep, was removed or must give way, so the request is routed afresh."""

    cause = "it had to give the request back"


class WorkerHung(Interruption):
    cause = "it hung"


class TimedOut(Interruption):
    cause = "it passed request_timeout"


class ShuttingDown(Interruption):
    cause = "the gateway is shutting down"


class TooManyValues(Exception):
    """A body would take too long to parse on the event loop, so a helper process must do it."""


def route_not_served(model: str | None, route: str, needs: str | None) -> UnknownRoute:
    """Make the 404 for a route that kvgate relays, and that the model's engine does not have."""
    subject = f"The model {model}" if model else "The model"
    if needs:
        return UnknownRoute(f"{subject} does not serve {route}, for which vLLM needs {needs}.")
    return UnknownRoute(
        f"{subject} does not serve {route}. An embedding model can't chat or complete text, and "
        "a chat model can't embed, score or transcribe. Check the model's name.",
        "model",
    )


def unavailable(what: str, workers: Sequence["Worker"]) -> Unavailable:
    """Make a 503 that tells an admin what state the first few of these workers are in."""
    states = "; ".join(map(_describe_state, workers[:8]))
    error = Unavailable(f"{what} ({states}).")
    failure = next((worker.public_failure for worker in workers if worker.public_failure), None)
    error.public_message = f"{what}. {failure}" if failure else f"{what}."
    return error


def _describe_state(worker: "Worker") -> str:
    if worker.desired.drained_by_operator:
        return f"{worker.name} {worker.state}: drained until `kvgate resume`"
    return f"{worker.name} {worker.state}: {worker.status.detail}".rstrip(": ")
