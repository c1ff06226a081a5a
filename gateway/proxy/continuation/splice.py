"""What every API's splice does: join a second worker's events to those that the client has."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gateway.proxy import sse
from gateway.proxy.upstream import UpstreamError

Json = dict[str, Any]


class CannotContinue(UpstreamError):
    """The stream can't be continued faithfully. The message says why, and quotes no prompt."""


@contextmanager
def expecting_shape(what: str) -> Iterator[None]:
    """Raise CannotContinue if the block finds that some JSON is not shaped as vLLM shapes it."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        raise CannotContinue(f"{what} has an unknown form") from None


@dataclass(frozen=True, slots=True)
class Output:
    """What the client has been sent of the answer."""

    text: str
    reasoning: str


@dataclass(slots=True)
class Seam:
    """How the output so far enters the second worker's prompt."""

    # The tokens that the output adds to the prompt, and how many of those are reasoning.
    tokens: int = 0
    reasoning_tokens: int = 0
    # White space at the end of the text that the chat template trims. The model writes it again.
    trimmed: str = ""
    # If the answer is complete but for its closing events, the second worker is asked for one
    # token, which is dropped. Only its closing events are used.
    is_at_end: bool = False


class Splice(ABC):
    """First observes the events that the client was sent, and then rewrites the second worker's."""

    # The API in which the second worker answers.
    worker_dialect = sse.Dialect.OPENAI

    def __init__(self) -> None:
        self.seam = Seam()
        # Whether the client has been told why the answer ended.
        self.has_finished = False
        # The fields that the second worker's request needs because of what the client has seen.
        self.request_fields: Json = {}
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._has_reasoned = False
        # The characters of text that the client had when the stream broke.
        self._text_length = 0

    @property
    def output(self) -> Output:
        return Output("".join(self._text), "".join(self._reasoning))

    @property
    def text_events(self) -> int:
        return len(self._text)

    @property
    def is_reasoning(self) -> bool:
        """Return whether the stream broke in reasoning, which no chat template can leave open."""
        return self._has_reasoned and not self._text

    def observe(self, events: bytes) -> None:
        with expecting_shape("an event"):
            for event in sse.split(events):
                if data := sse.data_of(event):
                    self._observe(json.loads(data))

    def rewrite(self, events: bytes) -> bytes:
        rewritten: list[bytes] = []
        with expecting_shape("an event"):
            for event in sse.split(events):
                data = sse.data_of(event)
                if data == b"[DONE]":
                    rewritten += self._end()
                elif data:
                    rewritten += self._rewrite(json.loads(data))
        return b"".join(rewritten)

    @abstractmethod
    def _observe(self, event: Json) -> None:
        """Take note of an event that the client has. Raise CannotContinue if it rules that out."""

    @abstractmethod
    def _rewrite(self, event: Json) -> Iterator[bytes]:
        """Yield the events that the client gets for this one of the second worker."""

    def _end(self) -> Iterator[bytes]:
        """Yield what the client gets for the second worker's `[DONE]`."""
        yield sse.DONE

    def _note_text(self, text: str) -> None:
        if text:
            self._text.append(text)
            self._text_length += len(text)

    def _note_reasoning(self, reasoning: str) -> None:
        if reasoning:
            if self._text:
                raise CannotContinue("the model went back to reasoning")
            self._reasoning.append(reasoning)
            self._has_reasoned = True

    def _new_text(self, text: str) -> str:
        """Return the part of the second worker's text that the client does not have yet."""
        seam = self.seam
        if seam.is_at_end:
            return ""
        while seam.trimmed and text:
            if text[0] == seam.trimmed[0]:
                seam.trimmed, text = seam.trimmed[1:], text[1:]
            else:
                seam.trimmed = ""
        return text

    def _check_no_reasoning_yet(self) -> None:
        # A reasoning parser that sees no end of reasoning in the prompt takes all text for it.
        if self._text_length:
            raise CannotContinue("it took the rest of the text for reasoning")

    def _correct_usage(self, usage: Json, prompt: str, output: str) -> None:
        """Count the earlier output as output, where the second worker counts it as prompt.

        `prompt` and `output` are the names that the API gives to those two counts.
        """
        seam = self.seam
        usage[prompt] -= seam.tokens
        usage[output] = seam.tokens + (0 if seam.is_at_end else usage[output])
        usage["total_tokens"] = usage[prompt] + usage[output]
        if (details := usage.get(f"{prompt}_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage[prompt])
        # vLLM counts all that it generates as reasoning until it generates the end of reasoning,
        # even if the prompt has that end already.
        if self._text_length and (details := usage.get(f"{output}_details")):
            details["reasoning_tokens"] = seam.reasoning_tokens


def reasoning_in(delta: Json) -> str:
    """Return a chat delta's reasoning text, under its present name or its earlier one."""
    return str(delta.get("reasoning") or delta.get("reasoning_content") or "")


def encode(event: Json, name: str | None = None) -> bytes:
    data = b"data: %b\n\n" % json.dumps(event, separators=(",", ":")).encode()
    return b"event: %b\n%b" % (name.encode(), data) if name else data
