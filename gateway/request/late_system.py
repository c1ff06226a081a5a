"""Stops a system message in mid-conversation from invalidating the prefix cache.

Many chat templates take a system message only at the start, so vLLM moves later ones there. Each
new one then changes the start of the prompt, and the whole conversation is computed again.

So kvgate merges a late system message into the user message or tool result beside it. A separate
user message would not do: Qwen's templates drop all reasoning before one, and Gemma's refuse two in
a row. The texts keep their order, so the prompt hashes of the original request still apply.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from gateway.request.layout import BILLING_HEADER, MAX_PARTS
from gateway.request.rewrite import REMOVED, Edge, Path

# Claude Code uses the same tags when it puts system text into a user message.
_MARKED = "<system-reminder>\n{}\n</system-reminder>"

Json = dict[str, Any]


class Shape(NamedTuple):
    """An API's names for its list of messages, the role that vLLM moves, and a part with text."""

    field: str
    role: str
    text_type: str


MESSAGES = Shape("messages", "system", "text")
RESPONSES = Shape("input", "developer", "input_text")


def edits_for(fields: Mapping[str, Any], shape: Shape) -> dict[Path, object]:
    """Return the edits, for `replace_values`, that turn late system messages into user content."""
    if type(messages := fields.get(shape.field)) is not list:
        return {}
    edits: dict[Path, object] = {}
    for indexes, text in _late_runs(messages[:MAX_PARTS], shape):
        before, after = indexes[0] - 1, indexes[-1] + 1
        if _is_from_client(messages[before]):
            edits |= _joining(messages[before], (shape.field, before), Edge.END, text, shape)
        elif after < len(messages) and _is_from_client(messages[after]):
            edits |= _joining(messages[after], (shape.field, after), Edge.START, text, shape)
        else:
            own = shape.field, indexes.pop(0)
            edits[*own, "role"], edits[*own, "content"] = "user", text
        edits |= {(shape.field, index): REMOVED for index in indexes}
    return edits


def _late_runs(messages: list[Any], shape: Shape) -> Iterator[tuple[list[int], str]]:
    """Yield the indexes and text of each run of system messages after the model's first reply.

    System messages before that reply are the same on every turn, so vLLM can move them without harm
    to the cache.
    """
    first_reply = next((at for at, each in enumerate(messages) if _is_reply(each)), len(messages))
    texts = {
        index: text
        for index, message in enumerate(messages[first_reply:], first_reply)
        if type(message) is dict
        and message.get("role") == shape.role
        and (text := _text_of(message.get("content"), shape))
    }
    for _, run in groupby(enumerate(texts), key=lambda pair: pair[1] - pair[0]):
        indexes = [index for _, index in run]
        yield indexes, "\n\n".join(_MARKED.format(texts[index]) for index in indexes)


def _text_of(content: Any, shape: Shape) -> str:
    """Return a message's text. If a part is not text, return "", and the message is not moved."""
    texts = []
    for part in content if type(content) is list else [{"type": shape.text_type, "text": content}]:
        if not (_has_type(part, shape.text_type) and type(part.get("text")) is str):
            return ""
        if part["text"] and not part["text"].startswith(BILLING_HEADER):
            texts.append(part["text"])
    return "\n".join(texts)


def _joining(holder: Json, path: Path, edge: Edge, text: str, shape: Shape) -> dict[Path, object]:
    """Add to the first or last text in a message, or add a part if something else is there.

    A client may send the same content as a list on one turn and as a string on the next. Both must
    give the same prompt, so a new part is the last resort.
    """
    name = _content_field(holder)
    if type(content := holder[name]) is str:
        return {(*path, name, edge): f"{text}\n\n" if edge is Edge.START else f"\n\n{text}"}
    index = edge.value % len(content)
    if _has_type(part := content[index], shape.text_type, "tool_result") and _has_content(part):
        return _joining(part, (*path, name, index), edge, text, shape)
    return {(*path, name, edge): {"type": shape.text_type, "text": text}}


def _is_reply(message: Any) -> bool:
    """Return whether this is the model's turn. Responses' reasoning and tool items lack a role."""
    return type(message) is dict and message.get("role") in ("assistant", None)


def _is_from_client(message: Any) -> bool:
    if type(message) is not dict:
        return False
    is_result = _has_type(message, "function_call_output", "custom_tool_call_output")
    return (is_result or message.get("role") == "user") and _has_content(message)


def _has_content(holder: Json) -> bool:
    content = holder.get(_content_field(holder))
    return type(content) is str or (type(content) is list and bool(content))


def _content_field(holder: Json) -> str:
    return "content" if "content" in holder else "text" if "text" in holder else "output"


def _has_type(part: Any, *types: str) -> bool:
    return type(part) is dict and part.get("type") in types
