"""Splices a stream of /v1/messages.

vLLM's /v1/messages always starts a new turn, even after a message from the assistant. So the second
worker gets a chat completion, whose chunks are turned into Anthropic's events here.
"""

from collections.abc import Iterator
from typing import Any

from gateway.relay.continuation.splice import CannotContinue, Json, Splice, encode, reasoning_in

# Anthropic's API counts cache reads and writes under these names, and not in `input_tokens`.
_CACHE_COUNTS = {
    "cached_tokens": "cache_read_input_tokens",
    "created_cache_tokens": "cache_creation_input_tokens",
}
_PROMPT_COUNTS = ("input_tokens", *_CACHE_COUNTS.values())


class MessageSplice(Splice):
    def __init__(self) -> None:
        super().__init__()
        # This is the index of the open content block, or of the next one if none is open.
        self._index = 0
        self._open_block_type: str | None = None
        self._has_called_tool = False
        self._ending: Json = {}

    def _observe(self, event: Json) -> None:
        match event["type"]:
            case "message_start" if usage := event["message"].get("usage"):
                self.prompt_tokens = sum(usage.get(name) or 0 for name in _PROMPT_COUNTS) or None
            case "content_block_start":
                self._open_block_type = event["content_block"]["type"]
                if self._open_block_type == "thinking":
                    self._has_reasoned = True
                elif self._open_block_type != "text":
                    raise CannotContinue("a tool call has begun")
            case "content_block_delta":
                self._note_text(event["delta"].get("text", ""))
                self._note_reasoning(event["delta"].get("thinking", ""))
            case "content_block_stop":
                self._index, self._open_block_type = event["index"] + 1, None

    def _rewrite(self, event: Json) -> Iterator[bytes]:
        if self.has_finished:
            return
        if "error" in event:
            raise CannotContinue("it refused the request")
        if usage := event.get("usage"):
            self._correct_usage(usage, "prompt_tokens", "completion_tokens")
        for choice in event["choices"]:
            if not self.seam.is_at_end:
                yield from self._content(choice["delta"])
            if choice.get("finish_reason"):
                self._ending = self._stop_reason(choice)
        if not event["choices"]:
            yield from self._close_block()
            yield _event("message_delta", delta=self._ending, usage=_usage(event["usage"]))
            self.has_finished = True

    def _end(self) -> Iterator[bytes]:
        if not self.has_finished:
            raise CannotContinue("its stream ended without the token counts")
        yield _event("message_stop")

    def _content(self, delta: Json) -> Iterator[bytes]:
        if reasoning_in(delta):
            raise CannotContinue("it took the rest of the text for reasoning")
        if text := self._new_text(delta.get("content") or ""):
            if self._open_block_type != "text":
                yield from self._open_block({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=text)
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            if call.get("id") and function.get("name"):
                self._has_called_tool = True
                block = {"type": "tool_use", "id": call["id"], "name": function["name"]}
                yield from self._open_block(block | {"input": {}})
            if arguments := function.get("arguments"):
                if self._open_block_type != "tool_use":
                    raise CannotContinue("it wrote text in the middle of a tool call")
                yield self._delta(type="input_json_delta", partial_json=arguments)

    def _open_block(self, block: Json) -> Iterator[bytes]:
        yield from self._close_block()
        self._open_block_type = block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _close_block(self) -> Iterator[bytes]:
        if self._open_block_type:
            yield _event("content_block_stop", index=self._index)
            self._index, self._open_block_type = self._index + 1, None

    def _stop_reason(self, choice: Json) -> Json:
        if self.seam.is_at_end or choice["finish_reason"] == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(choice.get("stop_reason"), str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice["stop_reason"]}
        reason = "tool_use" if self._has_called_tool else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Json) -> Json:
    details = usage.get("prompt_tokens_details") or {}
    cache = {
        new: details[old] for old, new in _CACHE_COUNTS.items() if details.get(old) is not None
    }
    input_tokens = usage["prompt_tokens"] - sum(cache.values())
    return {"input_tokens": input_tokens, "output_tokens": usage["completion_tokens"], **cache}


def _event(name: str, **fields: Any) -> bytes:
    return encode({"type": name, **fields}, name)
