"""The base class that joins a second worker's events onto the broken stream that a client has."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gateway.errors import UpstreamError
from gateway.http import sse
from gateway.relay.continuation.output import MAX_STOP_CHARS, Output, Step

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


@dataclass(slots=True)
class Seam:
    """The place where the first worker's output ends and the second worker's begins."""

    # The first worker generated this many whole tokens, including `reasoning_tokens`.
    tokens: int = 0
    reasoning_tokens: int = 0
    # The first worker's output makes the second worker's prompt this many tokens longer.
    added_tokens: int = 0
    # If set, the stream fails unless the second prompt is exactly `added_tokens` longer than the
    # first. A template may render earlier messages differently once an assistant message follows.
    checks_prompt: bool = False
    # This is the output so far, as the second worker's prompt has it.
    prompt_text: str = ""
    # The prompt lacks this end of the client's text, so the model will write it again.
    repeated: str = ""
    # The prompt has this text, which vLLM had held back and the client has yet to get.
    unsent: str = ""
    # The model must write these tokens again, and the client has their logprobs already.
    scored: list[str] = field(default_factory=list)
    stops: Sequence[str] = ()
    # If the answer is complete but for its closing events, the second worker is asked for one
    # token, which is dropped. Only its closing events are used.
    is_at_end: bool = False


class Splice(ABC):
    """First observes the events that the client was sent, and then rewrites the second worker's."""

    def __init__(self) -> None:
        self.seam = Seam()
        # The client has been told why the answer ended.
        self.has_finished = False
        # The second worker's request gets these fields, such as the id that the client has seen.
        self.request_fields: Json = {}
        # These three are set if the first worker's events have reported them.
        self.prompt_tokens: int | None = None
        self.reasoning_tokens: int | None = None
        self.max_tokens: int | None = None
        self._steps: deque[Step] = deque(maxlen=2 * MAX_STOP_CHARS)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._has_reasoned = False
        # The client had this many characters of text when the stream broke.
        self._text_length = 0
        # The start of the second worker's text is kept, to find a stop string that spans the seam.
        self._new_start = ""

    def output(self, *, is_flushed: bool = False) -> Output:
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        return Output(text, reasoning, list(self._steps), len(self._text), is_flushed)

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
        """Note an event that the client got. Raise CannotContinue if it rules out a failover."""

    @abstractmethod
    def _rewrite(self, event: Json) -> Iterator[bytes]:
        """Turn one event of the second worker into the events to send to the client."""

    def _end(self) -> Iterator[bytes]:
        """Yield what the client gets for the second worker's `[DONE]`."""
        yield sse.DONE

    def _note_text(self, text: str, tokens: int | None = None, scored: Sequence[str] = ()) -> None:
        if text:
            self._text.append(text)
            self._text_length += len(text)
        # An event without text matters only for its logprobs, or as the one that ends the answer.
        if text or scored or self.has_finished:
            self._steps.append(Step(self._text_length, tokens, scored))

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
            text = ""
        self._check_stop_strings(text)
        while seam.repeated and text:
            if text[0] == seam.repeated[0]:
                seam.repeated, text = seam.repeated[1:], text[1:]
            else:
                seam.repeated = ""
        text, seam.unsent = seam.unsent + text, ""
        return text

    def _check_stop_strings(self, text: str) -> None:
        """Raise if a stop string spans the seam, since vLLM searches only its own output."""
        seam = self.seam
        if len(self._new_start) < max(map(len, seam.stops), default=0):
            self._new_start += text
            for stop in seam.stops:
                reach = len(stop) - 1
                if reach > 0 and stop in seam.prompt_text[-reach:] + self._new_start[:reach]:
                    raise CannotContinue("a stop string lies across the break")

    def _count_rescored(self, tokens: Sequence[str]) -> int:
        """Return how many of the leading `tokens` are repeats, whose logprobs the client has."""
        scored = self.seam.scored
        # A repeat may be only the end of the original token, whose start is then in the prompt.
        if not all(old.endswith(new) for old, new in zip(scored, tokens, strict=False)):
            raise CannotContinue("it wrote other tokens than those whose logprobs have been sent")
        count = min(len(scored), len(tokens))
        del scored[:count]
        return count

    def _check_no_reasoning_yet(self) -> None:
        # Reasoning after text means that the second worker's parser mistook the answer for
        # reasoning, as it does if the prompt has no end-of-reasoning tag.
        if self._text_length:
            raise CannotContinue("it took the rest of the text for reasoning")

    def _correct_usage(self, usage: Json, prompt: str, output: str) -> None:
        """Count the earlier output as output, where the second worker counts it as prompt.

        `prompt` and `output` are the names that the API gives to those two counts.
        """
        seam = self.seam
        usage[prompt] -= seam.added_tokens
        if self.prompt_tokens is not None:
            if seam.checks_prompt and usage[prompt] != self.prompt_tokens:
                raise CannotContinue("its prompt is not the one that the first worker had")
            usage[prompt] = self.prompt_tokens
        usage[output] = seam.tokens + (0 if seam.is_at_end else usage[output])
        usage["total_tokens"] = usage[prompt] + usage[output]
        details, uncached = usage.get(f"{prompt}_details") or {}, usage[prompt]
        for name in ("cached_tokens", "created_cache_tokens", "cache_write_tokens"):
            if details.get(name):
                details[name] = min(details[name], uncached)
                uncached -= details[name]
        # Use the first worker's count. The second never generates the end-of-reasoning tag, so vLLM
        # counts all its output as reasoning.
        if self._text_length and (details := usage.get(f"{output}_details")):
            details["reasoning_tokens"] = self.reasoning_tokens or seam.reasoning_tokens


def reasoning_in(delta: Json) -> str:
    """Return a chat delta's reasoning text, under its present name or its earlier one."""
    return str(delta.get("reasoning") or delta.get("reasoning_content") or "")


def encode(event: Json, name: str | None = None) -> bytes:
    data = b"data: %b\n\n" % json.dumps(event, separators=(",", ":")).encode()
    return b"event: %b\n%b" % (name.encode(), data) if name else data
