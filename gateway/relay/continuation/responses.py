"""Splices a stream of /v1/responses, whose closing events repeat the whole text."""

from collections.abc import Iterator
from typing import Any

from gateway.relay.continuation.splice import CannotContinue, Json, Splice, encode

_OPENING_EVENTS = ("response.created", "response.in_progress")
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# The client keeps seeing the first worker's values of these fields, and not the second's.
_IDENTITY_FIELDS = ("id", "created_at", "max_output_tokens")


class ResponseSplice(Splice):
    def __init__(self) -> None:
        super().__init__()
        self._identity: Json = {}
        self._seen_types: set[str] = set()
        self._sequence_number = -1
        # These output items are finished. vLLM streams one at a time, so their count is the
        # `output_index` of the current item.
        self._items: list[Json] = []
        # This is the id of the message that was cut off, until the client has been sent its end.
        self._open_message_id: str | None = None
        self._logprobs: list[Json] = []

    def _observe(self, event: Json) -> None:
        kind = event["type"]
        self._seen_types.add(kind)
        self._sequence_number = event.get("sequence_number", self._sequence_number + 1)
        match kind.removeprefix("response."):
            case "created":
                response = event["response"]
                self._identity = {key: response[key] for key in _IDENTITY_FIELDS if key in response}
                self.max_tokens = response.get("max_output_tokens")
                # vLLM uses `request_id` as the response's id, so the client's id stays valid.
                self.request_fields["request_id"] = response["id"]
            case "output_item.added" if event["item"]["type"] == "message":
                self._open_message_id = event["item"]["id"]
            case "output_item.added" if event["item"]["type"] == "reasoning":
                self._has_reasoned = True
            case "output_item.added":
                raise CannotContinue("a tool call has begun")
            case "output_item.done":
                self._items.append(event["item"])
            case "reasoning_text.delta":
                self._note_reasoning(event["delta"])
            case "output_text.delta":
                self._open_message_id = event.get("item_id", "")
                logprobs = event.get("logprobs") or []
                self._note_text(event["delta"], scored=[each["token"] for each in logprobs])
                self._logprobs += logprobs
            case "output_text.done":
                raise CannotContinue("its message has been closed")

    def _rewrite(self, event: Json) -> Iterator[bytes]:
        kind = event["type"]
        if kind in _OPENING_EVENTS:
            if kind not in self._seen_types:
                event["response"] |= self._identity
                yield self._numbered(event)
        elif kind in _FINAL_EVENTS:
            is_cut_off = self.seam.is_at_end or event["response"].get("status") == "incomplete"
            yield from self._close_message("incomplete" if is_cut_off else "completed")
            if self.seam.is_at_end:
                event["type"] = "response.incomplete"
            self._rewrite_final(event["response"])
            yield self._numbered(event)
        elif self.seam.is_at_end:
            return
        elif self._open_message_id is not None:
            yield from self._rewrite_in_message(event)
        else:
            yield self._next_item_event(event)

    def _rewrite_in_message(self, event: Json) -> Iterator[bytes]:
        """Add the second worker's first text to the open message, and close that when it ends."""
        match event["type"].removeprefix("response."):
            case "content_part.added" if event["type"] not in self._seen_types:
                yield self._numbered(event | self._position())
            case "output_text.delta":
                yield from self._add_text(event["delta"], event.get("logprobs") or [])
            case "output_item.done":
                yield from self._close_message(event["item"].get("status") or "completed")
            case "output_item.added" if event["item"]["type"] != "message":
                if event["item"]["type"] == "reasoning":
                    self._check_no_reasoning_yet()
                yield from self._close_message("completed")
                yield self._next_item_event(event)
            case "error":
                yield self._numbered(event)

    def _next_item_event(self, event: Json) -> bytes:
        if "output_index" in event:
            event["output_index"] = len(self._items)
        if event["type"] == "response.output_item.done":
            self._items.append(event["item"])
        return self._numbered(event)

    def _add_text(self, text: str, logprobs: list[Json]) -> Iterator[bytes]:
        del logprobs[: self._count_rescored([each["token"] for each in logprobs])]
        if (text := self._new_text(text)) or logprobs:
            self._text.append(text)
            self._logprobs += logprobs
            delta = {"delta": text, "logprobs": logprobs}
            yield self._event("response.output_text.delta", **delta, **self._position())

    def _close_message(self, status: str) -> Iterator[bytes]:
        if self._open_message_id is None:
            return
        yield from self._add_text("", [])
        text, position = "".join(self._text), self._position()
        logprobs = [_with_bytes(each) for each in self._logprobs] or None
        part: Json = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        item = {"id": self._open_message_id, "type": "message", "role": "assistant"}
        message = item | {"status": status, "content": [part]}
        yield self._event("response.output_text.done", text=text, logprobs=[], **position)
        yield self._event("response.content_part.done", part=part, **position)
        yield self._event("response.output_item.done", item=message, output_index=len(self._items))
        self._items.append(message)
        self._open_message_id = None

    def _rewrite_final(self, response: Json) -> None:
        response |= self._identity
        if self._items:
            response["output"] = self._items
        if self.seam.is_at_end:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if usage := response.get("usage"):
            self._correct_usage(usage, "input_tokens", "output_tokens")

    def _position(self) -> Json:
        return {
            "item_id": self._open_message_id,
            "output_index": len(self._items),
            "content_index": 0,
        }

    def _event(self, kind: str, **fields: Any) -> bytes:
        return self._numbered({"type": kind, **fields})

    def _numbered(self, event: Json) -> bytes:
        self._sequence_number += 1
        return encode(event | {"sequence_number": self._sequence_number}, event["type"])


def _with_bytes(logprob: Json) -> Json:
    """Add each token's `bytes`, which vLLM lists in a finished message but not in its deltas."""
    result = logprob | {"bytes": list(logprob["token"].encode(errors="replace"))}
    if "top_logprobs" in logprob:
        result["top_logprobs"] = [_with_bytes(each) for each in logprob["top_logprobs"] or ()]
    return result
