"""The facts about one request that are logged and counted. They hold no prompt and no secret."""

import re
import shlex
import time

from msgspec import Struct, field

from gateway.priority import Priority
from gateway.scheduler.estimates import Usage

# As in nginx's log, this status marks a request whose client left before it was answered.
CLIENT_LEFT = 499

_MAX_USAGE_BYTES = 1024
_COUNT = re.compile(
    rb'"(prompt|input|completion|output|total|cached|cache_read_input|cache_creation_input)_tokens"'
    rb": ?(\d{1,12})"
)
HAS_USAGE = re.compile(rb'"usage": ?\{')


class RequestRecord(Struct):
    """The field names are public: /status and the JSON log show them. Times are in seconds."""

    id: str
    route: str
    time: float = field(default_factory=time.time)
    # `key` is the name of the API key, and never its secret.
    key: str | None = None
    # This is the person for whom a key with `per_user` made the request.
    user: str | None = None
    # Only for a refused key, these are the client's address and its X-Forwarded-For.
    client: str | None = None
    forwarded_for: str | None = None
    priority: Priority = Priority.NORMAL
    model: str | None = None
    status: int = CLIENT_LEFT
    error: str | None = None
    hint: str | None = None
    worker: str | None = None
    reason: str | None = None
    attempts: int = 0
    streamed: bool = False
    # `queue` is the time that the request waited for a worker. `wake` is the part of that time
    # during which none of the model's workers took requests.
    queue: float = 0.0
    wake: float = 0.0
    # These run from the request's arrival until it was sent to a worker, until its first token, and
    # until its end.
    sent: float | None = None
    first_token: float | None = None
    total: float = 0.0
    predicted_cached_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    # The token counts are estimates, since the reply had no final ones, as when its client left.
    tokens_estimated: bool = False

    def elapsed(self) -> float:
        return max(0.0, time.time() - self.time)

    def note_attempt(self, worker: str, reason: str, predicted_cached_tokens: int) -> None:
        self.worker = worker
        self.reason = reason
        self.predicted_cached_tokens = predicted_cached_tokens
        self.sent = self.elapsed()
        self.attempts += 1

    def note_usage(self, usage: Usage) -> None:
        self.prompt_tokens = usage.prompt_tokens
        self.cached_tokens = usage.cached_tokens
        self.output_tokens = usage.output_tokens

    def line(self) -> str:
        text = f"{self.id} {self.route} {self.status} {self.total:.3f}s key={self.key}"
        if self.client:
            text += f" client={self.client}"
            if self.forwarded_for:
                text += f" forwarded_for={self.forwarded_for}"
        if self.user:
            text += f" user={shlex.quote(self.user)}"
        if self.worker:
            text += f" model={self.model} worker={self.worker} why={self.reason}"
        if self.priority is not Priority.NORMAL:
            text += f" priority={self.priority}"
        if self.queue:
            text += f" queue={self.queue:.3f}s"
            if self.wake:
                text += f" wake={self.wake:.3f}s"
        if self.first_token is not None and self.streamed:
            text += f" ttft={self.first_token:.3f}s"
        if self.cached_tokens is not None:
            text += f" cached={self.cached_tokens}/{self.prompt_tokens}"
        return f"{text} error={self.error}" if self.error else text


def first_token_times(records: list[RequestRecord]) -> list[float]:
    """Return the TTFTs of the streamed requests. Other replies do not show their first token."""
    return [each.first_token for each in records if each.streamed and each.first_token is not None]


def find_usage(reply: bytes) -> Usage | None:
    """Find a reply's token counts, in any of the APIs, without parsing the rest of it.

    Quotes inside a JSON string are escaped, so generated text can't imitate the `usage` key.
    """
    at = reply.rfind(b'"usage":')
    # After `"usage": null`, only earlier events are searched. The rest of this one may repeat the
    # client's tool schemas, which can have a key named `usage` too.
    while at >= 0 and not HAS_USAGE.match(reply, at):
        at = reply.rfind(b'"usage":', 0, max(0, reply.rfind(b"\n", 0, at)))
    if at < 0:
        # Cohere's embeddings have their counts under this name.
        at = reply.rfind(b'"billed_units":')
    if at < 0:
        return None
    counts = dict(reversed(_COUNT.findall(reply, at, at + _MAX_USAGE_BYTES)))
    # A reranking may have only a total.
    prompt = int(counts.get(b"prompt") or counts.get(b"input") or counts.get(b"total") or 0)
    cached = counts.get(b"cached")
    # In Anthropic's API, input_tokens leaves out the tokens that were read from or put in a cache.
    if cache_read := counts.get(b"cache_read_input"):
        prompt += int(cache_read) + int(counts.get(b"cache_creation_input", 0))
        cached = cache_read
    if not prompt:
        return None
    output = int(counts.get(b"completion") or counts.get(b"output") or 0)
    return Usage(prompt, output, int(cached) if cached else None)
