"""Lays out messages and tools as bytes, keeping only what vLLM gives to a chat template.

It follows vLLM's `renderers/chat_utils.py` for chat, `anthropic/serving.py` for Anthropic's
messages and `responses/utils.py` for Responses. It accepts any JSON, as the engine validates it.
"""

import json
from collections.abc import Container, Iterable, Iterator
from functools import partial
from itertools import compress, repeat
from typing import Any

import msgspec
from xxhash import xxh3_64_digest

# Routing reads only this many of a prompt's messages and message parts, and ignores the rest.
MAX_PARTS = 10_000
MAX_WEIGHED_MEDIA = 256

# Claude Code starts its system prompt with this header, whose value changes with each request. vLLM
# removes it, so it is left out of the hashes too.
BILLING_HEADER = "x-anthropic-billing-header"
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "embeds")
_MEDIA_FIELDS = frozenset(
    {"type", "source", "data", "file", "file_data", "file_id", "file_url", "input_audio"}
    | {f"{kind}_{form}" for kind in ("image", "audio", "video") for form in ("url", "embeds")}
)
# vLLM moves tool results and thinking ahead of a message's text, and tool calls behind it.
_PART_ORDER = {"tool_result": -2, "thinking": -1, "tool_use": 1}
# These are the only parts that vLLM keeps of an Anthropic tool result, in its order.
_RESULT_PART_TYPES = ("text", "image", "tool_reference")
_ITEM_FIELDS = ("call_id", "name", "namespace", "arguments", "input")
# This stands in for the role of a Responses item that has none, such as a tool call.
_ITEM_LABEL = b"<None>"
_FUNCTION_FIELDS = frozenset({"name", "description", "parameters", "strict", "defer_loading"})
_ANTHROPIC_FIELDS = frozenset({"name", "description", "input_schema", "strict", "defer_loading"})
_RESPONSES_FIELDS = _FUNCTION_FIELDS | {"type"}

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class MessageLayout(msgspec.Struct):
    """Turns one prompt's messages into bytes, and counts their media."""

    _bytes_per_media: int
    _is_anthropic: bool
    _media_options: bytes
    _allowance: Iterator[bool] = msgspec.field(default_factory=partial(repeat, True, MAX_PARTS))
    media: int = 0
    tool_changes: list[dict[str, Any]] = []

    def within_limit(self, members: list[Any]) -> Iterator[Any]:
        """Yield a list's items, and stop once the whole prompt has reached MAX_PARTS items."""
        return compress(members, self._allowance)

    def system_prompt(self, prompt: Any) -> bytes:
        """Lay out Anthropic's `system` or the Responses API's `instructions`."""
        if isinstance(prompt, str):
            return b"<system>" + utf8(_without_billing_line(prompt))
        return self.message({"role": "system", "content": prompt})

    def message(self, message: Any) -> bytes:
        """Lay out a message of the chat API or of Anthropic's. One that vLLM drops is empty."""
        if not isinstance(message, dict):
            # A list is one conversation in a batch of embeddings.
            members = message if isinstance(message, list) else []
            return b"".join(map(self.message, self.within_limit(members)))
        role, content = message.get("role"), message.get("content")
        if role == "system":
            rendered = self._system_content(content)
            if not rendered and (self._is_anthropic or self.tool_changes):
                return b""
        else:
            rendered = utf8(content) if type(content) is str else self.content(content)
        has_more = len(message) > 2 or content is None
        rest = self._other_fields(role, message) if has_more else b""
        return b"<%b>%b%b" % (utf8(str(role)), rendered, rest)

    def item(self, item: Any) -> bytes:
        """Lay out an item of the Responses API's `input`."""
        if not isinstance(item, dict):
            return self.message(item)
        if "role" in item:
            if item["role"] == "assistant":
                return b"<assistant>" + self.content(_first(item.get("content")))
            return self.message(item)
        if item.get("type") == "reasoning":
            part = _first(item.get("content") or item.get("summary"))
            return _ITEM_LABEL + sorted_json({"type": "reasoning_text", "text": _text_of(part)})
        fields = {name: item[name] for name in _ITEM_FIELDS if item.get(name)}
        output, media = item.get("output"), b""
        if isinstance(output, list):
            parts = list(self.within_limit(output))
            output = "\n".join(filter(None, map(_text_of, parts)))
            media = self.content([part for part in parts if not _text_of(part)])
        if output:
            fields["output"] = output
        return _ITEM_LABEL + sorted_json(fields) + media

    def content(self, content: Any) -> bytes:
        if isinstance(content, str):
            return utf8(content)
        if isinstance(content, dict):
            return self._part(content)
        if isinstance(content, list):
            parts = self.within_limit(content)
            in_order = sorted(parts, key=_order) if len(content) > 1 else parts
            return b"".join(map(self.content, in_order))
        return b""

    def weigh_media(self, identity: Any) -> bytes:
        """Count one image, sound or video, and return the bytes that stand for it in the prompt.

        They are its hash, repeated so that their length reflects the tokens that it is assumed to
        take. After MAX_WEIGHED_MEDIA media, the hash is written only once.
        """
        digest = xxh3_64_digest(sorted_json(identity) + self._media_options)
        self.media += 1
        if self.media > MAX_WEIGHED_MEDIA:
            return digest
        return digest * (self._bytes_per_media // len(digest))

    def _system_content(self, content: Any) -> bytes:
        pieces = []
        for part in self.within_limit(content) if isinstance(content, list) else [content]:
            text = _text_of(part)
            if not text.startswith(BILLING_HEADER):
                pieces.append(self.content(part))
            elif not self._is_anthropic:
                # vLLM drops only the billing line here. On /v1/messages it drops the whole part.
                pieces.append(utf8(_without_billing_line(text)))
        return b"".join(pieces)

    def _part(self, part: dict[str, Any]) -> bytes:
        match kind := part.get("type"):
            case "text" | "input_text" | "output_text":
                return self.content(part.get("text"))
            case "refusal":
                return self.content(part.get("refusal"))
            case "tool_result":
                return self.content(part.get("tool_use_id")) + self._result(part.get("content"))
            case "tool_use":
                return sorted_json(only(("type", "id", "name", "input"), part))
            case "thinking" | "tool_reference":
                return sorted_json(only(("type", "thinking", "tool_name", "name"), part))
            case "tool_addition" | "tool_removal":
                self.tool_changes.append(part)
                return b""
            case "redacted_thinking":
                return b""
        # vLLM also takes media without a `type`, such as {"image_url": ...}.
        description = str(kind or " ".join(part))
        if any(word in description for word in _MEDIA_WORDS):
            return self.weigh_media(_media_identity(part))
        return sorted_json(part)

    def _result(self, content: Any) -> bytes:
        if not isinstance(content, list):
            return self.content(content)
        parts = [part for part in self.within_limit(content) if isinstance(part, dict)]
        kept = (part for kind in _RESULT_PART_TYPES for part in parts if part.get("type") == kind)
        return b"".join(map(self._part, kept))

    def _other_fields(self, role: Any, message: dict[str, Any]) -> bytes:
        fields = {}
        own = ("tool_call_id",) if role == "tool" else ("tools",) if role == "developer" else ()
        for name in ("name", "task", *own):
            if message.get(name):
                fields[name] = message[name]
        if role == "assistant":
            if reasoning := message.get("reasoning") or message.get("reasoning_content"):
                fields["reasoning"] = reasoning
            calls = message.get("tool_calls")
            if type(calls) is list and (calls := [*map(_tool_call, self.within_limit(calls))]):
                fields["tool_calls"] = calls
        return sorted_json(fields) if fields else b""


def lay_out_tools(declared: Iterable[Any], changes: list[dict[str, Any]]) -> bytes:
    """Lay out the tools, after applying `changes`: `tool_addition` and `tool_removal` blocks."""
    tools = [_rendered_fields(tool) for tool in declared if isinstance(tool, dict)]
    if changes:
        tools = tools_in_force(tools, changes)
    return sorted_json(tools) if tools else b""


def _rendered_fields(tool: dict[str, Any]) -> Any:
    if "function" in tool:
        rendered = {"type": "function", "function": only(_FUNCTION_FIELDS, tool["function"])}
        if tool.get("defer_loading") is not None:
            rendered["defer_loading"] = tool["defer_loading"]
        return rendered
    if "input_schema" in tool:
        return only(_ANTHROPIC_FIELDS, tool)
    if tool.get("type") == "function":
        return only(_RESPONSES_FIELDS, tool)
    # Any other tool is kept whole: a namespace, a custom tool, or a built-in one of gpt-oss.
    return tool


def tools_in_force(tools: list[Any], changes: list[dict[str, Any]]) -> list[Any]:
    """Apply the conversation's tool additions and removals. vLLM renders only the final list."""
    by_name = {str(tool.get("name")): tool for tool in tools}
    is_removed: dict[str, bool] = {}
    for change in changes:
        match change.get("tool"):
            case {"definition": {"name": str(name)} as definition}:
                by_name[name] = only(_ANTHROPIC_FIELDS, definition)
            case {"name": str(name)} if name in by_name:
                if change["type"] == "tool_addition":
                    by_name[name] = only(_ANTHROPIC_FIELDS - {"defer_loading"}, by_name[name])
            case _:
                continue
        is_removed[name] = change["type"] == "tool_removal"
    return [tool for name, tool in by_name.items() if not is_removed.get(name)]


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def sorted_json(value: Any) -> bytes:
    """Write a value as bytes that do not depend on how a client formatted it."""
    try:
        return _encode_sorted(value)
    except UnicodeEncodeError:
        # vLLM accepts a lone surrogate, which msgspec can't write.
        return utf8(json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False))


def only(names: Container[str], fields: Any) -> Any:
    """Return an object's named fields, without those that are null. Other values stay whole."""
    if not isinstance(fields, dict):
        return fields
    return {name: value for name, value in fields.items() if name in names and value is not None}


def _tool_call(call: Any) -> Any:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    rendered = {"name": function.get("name"), "arguments": function.get("arguments") or "{}"}
    return {"id": call.get("id"), "type": "function", "function": rendered}


def _media_identity(part: dict[str, Any]) -> Any:
    # vLLM identifies media by their `uuid` if they have one, and a later turn may omit their data.
    if part.get("uuid") is not None:
        return {"uuid": str(part["uuid"])}
    if part.get("type") in (None, "image_url", "audio_url", "video_url"):
        for kind in ("image_url", "audio_url", "video_url"):
            if source := part.get(kind):
                url = source.get("url") if isinstance(source, dict) else source
                return {"type": kind, kind: {"url": url}}
    return only(_MEDIA_FIELDS, part)


def _without_billing_line(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


def _first(content: Any) -> Any:
    """Return the first part. vLLM reads no more of a Responses assistant or reasoning item."""
    return content[0] if content and isinstance(content, list) else content


def _order(part: Any) -> int:
    return _PART_ORDER.get(str(part.get("type")), 0) if isinstance(part, dict) else 0
