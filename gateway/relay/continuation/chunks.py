"""Joins a second worker's stream to a broken one, for /v1/chat/completions and /v1/completions."""

from collections.abc import Iterator
from itertools import accumulate

from gateway.relay.continuation.splice import CannotContinue, Json, Splice, encode, reasoning_in

_TEXT_FIELDS = {"role", "content", "reasoning", "reasoning_content"}


class ChunkSplice(Splice):
    def __init__(self) -> None:
        super().__init__()
        self._identity: Json = {}
        self._has_final_usage = False
        # In the logprobs of /v1/completions, the client expects this `text_offset` next.
        self._text_offset = 0

    def _observe(self, event: Json) -> None:
        if not self._identity:
            self._identity = {name: event[name] for name in ("id", "created") if name in event}
        usage = event.get("usage") or {}
        self.prompt_tokens = usage.get("prompt_tokens", self.prompt_tokens)
        if details := usage.get("completion_tokens_details"):
            self.reasoning_tokens = details.get("reasoning_tokens")
        if not event["choices"]:
            self._has_final_usage = bool(usage)
        for choice in event["choices"]:
            delta, logprobs = choice.get("delta") or {}, choice.get("logprobs") or {}
            if any(delta[name] for name in delta.keys() - _TEXT_FIELDS):
                raise CannotContinue("a tool call has begun")
            if choice.get("finish_reason"):
                self.has_finished = True
            self._note_reasoning(reasoning_in(delta))
            text, scored = delta.get("content") or choice.get("text") or "", _tokens_in(logprobs)
            self._note_text(text, usage.get("completion_tokens"), scored)
            if logprobs.get("text_offset"):
                self._text_offset = logprobs["text_offset"][-1] + len(scored[-1])

    def _rewrite(self, event: Json) -> Iterator[bytes]:
        if "error" in event:
            yield encode(event)
            return
        event |= self._identity
        if usage := event.get("usage"):
            self._correct_usage(usage, "prompt_tokens", "completion_tokens")
        if event["choices"]:
            [choice] = event["choices"]
            if self._rewrite_choice(choice):
                yield encode(event)
        elif not self._has_final_usage:
            yield encode(event)

    def _rewrite_choice(self, choice: Json) -> bool:
        """Change the choice in place, and return whether the client needs it."""
        if self.seam.is_at_end:
            if self.has_finished or not choice.get("finish_reason"):
                return False
            if "delta" in choice:
                choice["delta"] = {}
            else:
                choice["text"] = ""
            choice |= {"logprobs": None, "finish_reason": "length"}
            return True
        if logprobs := choice.get("logprobs"):
            self._rewrite_logprobs(logprobs)
        if "delta" not in choice:
            choice["text"] = self._new_text(choice["text"])
            return True
        delta = choice["delta"]
        if reasoning_in(delta):
            self._check_no_reasoning_yet()
        had_role = delta.pop("role", None)
        if (text := self._new_text(delta.get("content") or "")) or delta.get("content"):
            delta["content"] = text
        return bool(not had_role or any(delta.values()) or choice.get("finish_reason"))

    def _rewrite_logprobs(self, logprobs: Json) -> None:
        rescored = self._count_rescored(_tokens_in(logprobs))
        for values in filter(None, logprobs.values()):
            del values[:rescored]
        if logprobs.get("text_offset"):
            lengths = map(len, logprobs["tokens"])
            *offsets, self._text_offset = accumulate(lengths, initial=self._text_offset)
            logprobs["text_offset"] = offsets


def _tokens_in(logprobs: Json) -> list[str]:
    """Return the tokens in `logprobs`, in the format of either a completion or a chat."""
    return list(logprobs.get("tokens") or (each["token"] for each in logprobs.get("content") or ()))
