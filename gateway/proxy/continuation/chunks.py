"""Splices the streams of /v1/chat/completions and /v1/completions, which consist of chunks."""

from collections.abc import Iterator

from gateway.proxy.continuation.splice import CannotContinue, Json, Splice, encode, reasoning_in

_TEXT_FIELDS = {"role", "content", "reasoning", "reasoning_content"}


class ChunkSplice(Splice):
    def __init__(self) -> None:
        super().__init__()
        self._identity: Json = {}
        self._has_final_usage = False

    def _observe(self, event: Json) -> None:
        if not self._identity:
            self._identity = {name: event[name] for name in ("id", "created") if name in event}
        if not event["choices"]:
            self._has_final_usage = bool(event.get("usage"))
        for choice in event["choices"]:
            delta = choice.get("delta") or {}
            if any(delta[name] for name in delta.keys() - _TEXT_FIELDS):
                raise CannotContinue("a tool call has begun")
            self._note_text(delta.get("content") or choice.get("text") or "")
            self._note_reasoning(reasoning_in(delta))
            if choice.get("finish_reason"):
                self.has_finished = True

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
        if "delta" not in choice:
            choice["text"] = self._new_text(choice["text"])
            if offsets := (choice.get("logprobs") or {}).get("text_offset"):
                offsets[:] = [offset + self._text_length for offset in offsets]
            return True
        delta = choice["delta"]
        if reasoning_in(delta):
            self._check_no_reasoning_yet()
        had_role = delta.pop("role", None)
        if delta.get("content"):
            delta["content"] = self._new_text(delta["content"])
        return bool(not had_role or any(delta.values()) or choice.get("finish_reason"))
