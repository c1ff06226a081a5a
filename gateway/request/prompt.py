"""Lays a request out as bytes, in the order in which a chat template reads it.

The gateway has no tokenizer. For routing it is enough that two requests whose tokens share a prefix
get bytes that share a prefix of about the same size, however their JSON is formatted.

Hashes of these bytes are stored, so a new release must not change the bytes of a typical prompt.
docs/prefixes.md lists the differences from vLLM's rendering that remain.
"""

from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

from gateway.request.layout import MAX_PARTS, MessageLayout, lay_out_tools, sorted_json, utf8

BYTES_PER_TOKEN = 4
# Each image, sound or video counts as this many tokens, whatever the length of its base64.
MEDIA_TOKENS = 512

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEMPLATE_OPTIONS = frozenset({"chat_template", "chat_template_kwargs", "add_special_tokens"})
_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")
_QUERY_FIELDS = ("query", "queries", "text_1", "data_1")
_DOCUMENT_FIELDS = ("documents", "items", "text_2", "data_2")

# A segment has the name of the body's field, its index if that field is a list, and its bytes.
Segment = tuple[str, int | None, bytes]


class Part(NamedTuple):
    """One segment of a prompt, such as `messages[2]`, as /explain names it."""

    place: str
    role: str | None
    size_bytes: int


def segments(body: Mapping[str, Any]) -> tuple[list[Segment], int]:
    """Return the tools, the messages and the prompt's other segments, and the number of media."""
    layout = _new_layout(body)
    if isinstance(messages := body.get("messages"), list):
        system = body.get("system")
        turns = _numbered("messages", map(layout.message, layout.within_limit(messages)))
    elif _is_conversation(items := body.get("input")):
        system = body.get("instructions")
        turns = _numbered("input", map(layout.item, layout.within_limit(items)))
    else:
        system = body.get("instructions")
        return _preamble(body, system, layout) + _plain_prompts(body, layout), layout.media
    whole = _preamble(body, system, layout) + turns
    if limit := _limit_bytes(body):
        whole = _truncated(whole, limit, _keeps_start(body))
    return whole, layout.media


def outline(body: Mapping[str, Any]) -> list[Part]:
    return [
        Part(field if index is None else f"{field}[{index}]", _role(body, field, index), len(piece))
        for field, index, piece in segments(body)[0]
    ]


def template_options(body: Mapping[str, Any]) -> bytes:
    """Return the request's options that can change the very start of its rendered prompt."""
    if _TEMPLATE_OPTIONS.isdisjoint(body):
        return b""
    options = {}
    if isinstance(variables := body.get("chat_template_kwargs"), dict):
        # In most templates, the switches for thinking change only the prompt's end.
        options = {
            name: value
            for name, value in variables.items()
            if value is not None and "think" not in name and name != "reasoning_effort"
        }
    if template := body.get("chat_template"):
        options["chat_template"] = template
    adds_by_default = "messages" not in body
    if body.get("add_special_tokens") not in (None, adds_by_default):
        options["add_special_tokens"] = not adds_by_default
    return sorted_json(options) if options else b""


def size_of_pairs(body: Mapping[str, Any]) -> tuple[int, int]:
    """Return the bytes and the number of media that a score or rerank request has the model read.

    The model reads a single query once with each document.
    """
    layout = _new_layout(body)
    queries = _sizes(body, _QUERY_FIELDS, layout)
    documents = _sizes(body, _DOCUMENT_FIELDS, layout)
    if len(queries) == 1:
        queries *= len(documents)
    pairs = list(map(sum, zip(queries, documents, strict=False)))
    if limit := _limit_bytes(body):
        pairs = [min(size, limit) for size in pairs]
    return sum(pairs), layout.media


def _new_layout(body: Mapping[str, Any]) -> MessageLayout:
    options = b""
    for name in _MEDIA_OPTIONS:
        if body.get(name):
            options += sorted_json(body[name])
    return MessageLayout(MEDIA_TOKENS * BYTES_PER_TOKEN, "system" in body, options)


def _is_conversation(prompt: Any) -> TypeGuard[list[Any]]:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def _numbered(field: str, pieces: Iterator[bytes]) -> list[Segment]:
    return [(field, index, piece) for index, piece in enumerate(pieces) if piece]


def _preamble(body: Mapping[str, Any], system: Any, layout: MessageLayout) -> list[Segment]:
    """Return the tools and system prompt. Call it after the messages, which can add tools."""
    found: list[Segment] = []
    declared = body.get("tools")
    if declared or layout.tool_changes:
        declared = declared[:MAX_PARTS] if isinstance(declared, list) else []
        if tools := lay_out_tools(declared, layout.tool_changes):
            found.append(("tools", None, tools))
    if system and (piece := layout.system_prompt(system)):
        found.append(("system", None, piece))
    # A response's id stands for the earlier turns, which the engine has stored and puts here.
    for field in ("documents", "previous_response_id"):
        if value := body.get(field):
            found.append((field, None, sorted_json(value)))
    return found


def _plain_prompts(body: Mapping[str, Any], layout: MessageLayout) -> list[Segment]:
    """Return the prompts of a completion or an embedding, each of which is truncated by itself."""
    found: list[Segment] = []
    if embeds := body.get("prompt_embeds"):
        members = layout.within_limit(embeds if isinstance(embeds, list) else [embeds])
        found += _numbered("prompt_embeds", map(layout.weigh_media, members))
    field = "prompt" if body.get("prompt") else "input"
    prompts = _texts(body.get(field), layout)
    if limit := _limit_bytes(body):
        kept = slice(limit) if _keeps_start(body) else slice(-limit, None)
        prompts = (prompt[kept] for prompt in prompts)
    found += _numbered(field, prompts)
    if isinstance(suffix := body.get("suffix"), str):
        found.append(("suffix", None, utf8(suffix)))
    return found


def _texts(prompt: Any, layout: MessageLayout) -> Iterator[bytes]:
    match prompt:
        case str():
            yield utf8(prompt)
        case [int(), *_]:
            with suppress(TypeError, OverflowError):
                yield array("I", prompt).tobytes()
        case [dict(), *_]:
            yield layout.message(prompt)
        case list():
            # A list of texts, of lists of token ids or of conversations is a batch of prompts.
            for member in layout.within_limit(prompt):
                yield from _texts(member, layout)


def _sizes(body: Mapping[str, Any], names: tuple[str, ...], layout: MessageLayout) -> list[int]:
    given: Any = next((body[name] for name in names if body.get(name)), [])
    members = layout.within_limit(given if isinstance(given, list) else [given])
    return [
        len(layout.content(member.get("content") if isinstance(member, dict) else member))
        for member in members
    ]


def _limit_bytes(body: Mapping[str, Any]) -> int | None:
    tokens = body.get("truncate_prompt_tokens")
    return tokens * BYTES_PER_TOKEN if isinstance(tokens, int) and tokens > 0 else None


def _keeps_start(body: Mapping[str, Any]) -> bool:
    """Return whether truncation keeps the prompt's start. By default it does only for `input`."""
    side = body.get("truncation_side")
    return side == "right" if side else "input" in body


def _truncated(whole: list[Segment], room: int, keeps_start: bool) -> list[Segment]:
    kept: list[Segment] = []
    for field, index, piece in whole if keeps_start else reversed(whole):
        kept.append((field, index, piece[:room] if keeps_start else piece[-room:]))
        room -= len(piece)
        if room <= 0:
            break
    return kept if keeps_start else kept[::-1]


def _role(body: Mapping[str, Any], field: str, index: int | None) -> str | None:
    if field == "system":
        return "system"
    if field not in ("messages", "input") or index is None or not _is_conversation(body[field]):
        return None
    message = body[field][index]
    role = message.get("role") if isinstance(message, dict) else None
    return role if role in _ROLES else None
