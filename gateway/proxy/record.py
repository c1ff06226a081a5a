"""What is known of one request. It holds no prompt, no reply and no secret."""

import time
from dataclasses import dataclass, field

CLIENT_LEFT = 499


@dataclass(slots=True)
class RequestRecord:
    id: str
    route: str
    time: float = field(default_factory=time.time)
    key: str | None = None  # its name
    model: str | None = None
    status: int = CLIENT_LEFT
    error: str | None = None
    hint: str | None = None
    worker: str | None = None
    reason: str | None = None
    attempts: int = 0
    streamed: bool = False
    # Seconds. Waking is the part of the queue's time in which none of its workers was open.
    queue: float = 0.0
    wake: float = 0.0
    sent: float | None = None  # from its arrival, like the next two
    first_token: float | None = None
    total: float = 0.0
    predicted_cached_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None

    def elapsed(self) -> float:
        return max(0.0, time.time() - self.time)

    def line(self) -> str:
        text = f"{self.id} {self.route} {self.status} {self.total:.3f}s key={self.key}"
        if self.worker:
            text += f" model={self.model} worker={self.worker} why={self.reason}"
        if self.queue:
            text += f" queue={self.queue:.3f}s" + (f" wake={self.wake:.3f}s" if self.wake else "")
        if self.first_token is not None and self.streamed:
            text += f" ttft={self.first_token:.3f}s"
        if self.cached_tokens is not None:
            text += f" cached={self.cached_tokens}/{self.prompt_tokens}"
        return f"{text} error={self.error}" if self.error else text
