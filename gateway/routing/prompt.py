"""Lays a request out as bytes, in the order in which a chat template reads it.

The gateway has no tokenizer. For routing it is enough that two requests whose tokens share a prefix
get bytes that share a prefix of about the same size, however their JSON is formatted.
"""

import json
from array import array
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import xxhash

BYTES_PER_TOKEN = 4
# An image or a clip counts as this many tokens, since the length of its base64 says nothing of
# its cost.
MEDIA_TOKENS = 512
MAX_WEIGHED_MEDIA = 256
# Routing reads only this many of a prompt's messages and message parts, and ignores the rest.
MAX_PARTS = 10_000

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "embeds")
# The fields to leave out when a message's extra fields are hashed. Role and content are hashed
# separately. The rest never reach the model, and clients change them between turns, which must not
# break a prefix match.
_UNRENDERED = {"role", "content", "type", "id", "status", "cache_control", "annotations", "parsed"}


class Part(NamedTuple):
    """One segment of a prompt, such as `messages[2]`, as /explain names it."""

    place: str
    role: str | None
    size_bytes: int


def segments(body: Mapping[str, Any]) -> tuple[list[bytes], int]:
    """Return the bytes of the tools and of each message, and the number of media items."""
    layout = _Layout()
    return list(map(itemgetter(2), _labelled_segments(body, layout))), layout.media


def outline(body: Mapping[str, Any]) -> list[Part]:
    labelled = _labelled_segments(body, _Layout())
    return [Part(place, role, len(segment)) for place, role, segment in labelled]


def _labelled_segments(
    body: Mapping[str, Any], layout: "_Layout"
) -> Iterator[tuple[str, str | None, bytes]]:
    """Yield each segment's place in the body, its role if that is a known one, and its bytes."""
    if tools := body.get("tools"):
        yield "tools", None, _canonical(_without_cache_control(tools))
    if system := body.get("system") or body.get("instructions"):
        yield "system", "system", layout.message({"role": "system", "content": system})
    if isinstance(messages := body.get("messages"), list):
        for number, message in enumerate(layout.within_limit(messages)):
            role = message.get("role") if isinstance(message, dict) else None
            yield f"messages[{number}]", role if role in _ROLES else None, layout.message(message)
    else:
        field = "prompt" if body.get("prompt") else "input"
        for number, segment in enumerate(layout.plain(body.get(field))):
            yield f"{field}[{number}]", None, segment


class _Layout:
    def __init__(self) -> None:
        self._parts_left = MAX_PARTS
        self.media = 0

    def within_limit(self, members: list[Any]) -> Iterator[Any]:
        """Yield a list's items, and stop once the whole prompt has reached MAX_PARTS items."""
        for member in members:
            if not self._parts_left:
                return
            self._parts_left -= 1
            yield member

    def plain(self, prompt: Any) -> Iterator[bytes]:
        match prompt:
            case str():
                yield _encode(prompt)
            case [int(), *_]:
                try:
                    yield array("I", prompt).tobytes()
                except (TypeError, OverflowError):
                    return
            case [dict(), *_]:
                yield from map(self.message, self.within_limit(prompt))
            case list():
                # A list of texts, or of lists of token ids, is a batch of prompts.
                for member in self.within_limit(prompt):
                    yield from self.plain(member)

    def message(self, message: Any) -> bytes:
        if not isinstance(message, dict):
            return _canonical(message)
        role, content = str(message.get("role")), message.get("content")
        rendered = b"<%b>%b" % (_encode(role), self._content(content))
        if len(message) > 2 or "role" not in message or content is None:
            rest = {k: value for k, value in message.items() if value and k not in _UNRENDERED}
            if rest:
                rendered += _canonical(rest)
        return rendered

    def _content(self, content: Any) -> bytes:
        if isinstance(content, str):
            return _encode(content)
        if isinstance(content, list):
            return b"".join(map(self._content, self.within_limit(content)))
        if not isinstance(content, dict):
            return b"" if content is None else _canonical(content)
        kind = str(content.get("type") or " ".join(content))
        if kind in _TEXT_PARTS:
            return self._content(content.get("text"))
        if kind == "tool_result":
            return self._content([content.get("tool_use_id"), content.get("content")])
        part = _canonical(_without_cache_control(content))
        if not any(word in kind for word in _MEDIA_WORDS):
            return part
        digest = xxhash.xxh3_64_digest(part)
        self.media += 1
        if self.media > MAX_WEIGHED_MEDIA:
            return digest
        return digest * (MEDIA_TOKENS * BYTES_PER_TOKEN // len(digest))


def _without_cache_control(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_cache_control(member) for member in value]
    if isinstance(value, dict):
        return {key: member for key, member in value.items() if key != "cache_control"}
    return value


def _canonical(value: Any) -> bytes:
    return _encode(json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False))


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
