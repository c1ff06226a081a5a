"""Lays a request out as bytes, in the order in which a chat template reads it.

The gateway has no tokenizer. It needs only that two requests whose tokens share a prefix get
segments that share a prefix of about the same size, however their JSON was spelt.
"""

import json
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 512  # an image or a clip costs by its content, not by the length of its base64

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "embeds")
# Clients echo or move these between turns, and none of them reaches the model.
_UNRENDERED = {"role", "content", "type", "id", "status", "cache_control", "annotations", "parsed"}


def segments(body: Mapping[str, Any]) -> Iterator[bytes]:
    """The tools, then a segment per message. An unknown shape yields nothing."""
    if tools := body.get("tools"):
        yield _canonical(_without_cache_control(tools))
    if system := body.get("system") or body.get("instructions"):
        yield _message({"role": "system", "content": system})
    if isinstance(messages := body.get("messages"), list):
        yield from map(_message, messages)
    else:
        yield from _plain(body.get("prompt") or body.get("input"))


def _plain(prompt: Any) -> Iterator[bytes]:
    match prompt:
        case str():
            yield _encode(prompt)
        case [int(), *_]:
            try:
                yield array("I", prompt).tobytes()
            except (TypeError, OverflowError):
                return
        case [dict(), *_]:
            yield from map(_message, prompt)
        case list():
            for member in prompt:  # a batch
                yield from _plain(member)


def _message(message: Any) -> bytes:
    if not isinstance(message, dict):
        return _canonical(message)
    rendered = b"<%b>%b" % (_encode(str(message.get("role"))), _content(message.get("content")))
    if len(message) > 2 or "role" not in message or "content" not in message:
        rest = {key: value for key, value in message.items() if value and key not in _UNRENDERED}
        rendered += _canonical(rest) if rest else b""
    return rendered


def _content(content: Any) -> bytes:
    if isinstance(content, str):
        return _encode(content)
    if isinstance(content, list):
        return b"".join(map(_content, content))
    if not isinstance(content, dict):
        return b"" if content is None else _canonical(content)
    kind = str(content.get("type") or " ".join(content))
    if kind in _TEXT_PARTS:
        return _content(content.get("text"))
    if kind == "tool_result":
        return _content(content.get("tool_use_id")) + _content(content.get("content"))
    part = _canonical(_without_cache_control(content))
    if any(word in kind for word in _MEDIA_WORDS):
        digest = xxhash.xxh3_64_digest(part)
        return digest * (MEDIA_TOKENS * BYTES_PER_TOKEN // len(digest))
    return part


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
