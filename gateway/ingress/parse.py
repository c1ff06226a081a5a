"""Extracts from a request's body what routing needs. The engine gets the client's own bytes."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from typing import Any

import msgspec

from gateway.errors import BadRequest
from gateway.ingress.tier_use import TierUse, tier_use_of
from gateway.routing.fingerprint import Fingerprint, fingerprint, weigh_pairs
from gateway.routing.prompt import BYTES_PER_TOKEN, MEDIA_TOKENS, Part, outline

MAX_DEPTH = 128
MAX_FORM_FIELDS = 1000
# A model's name, a response id or a session is cut off at this length.
MAX_NAME_LENGTH = 1000

_decode = msgspec.json.Decoder().decode
_MODEL_FIELD = re.compile(rb'^content-disposition:.*;\s*name=("model"|model\b)', re.I | re.M)


@dataclass(slots=True)
class ParseRules:
    """The settings and route details that parsing needs. They can be sent to another process."""

    aliases: Mapping[str, str]
    sole_model: str | None
    session_key: str | None
    computes: bool
    caches: bool
    may_use_tiers: bool = False


@dataclass(slots=True)
class ParsedRequest:
    # The model's name as the client gave it, which may be an alias.
    model: str | None
    prompt: Fingerprint
    streamed: bool = False
    previous_response_id: str | None = None
    session: str | None = None
    # If the client named an alias, this is the body with the model's real name in its place.
    rewritten_body: bytes | None = None
    tier_use: TierUse | None = None


def parse_json_request(raw: bytes, rules: ParseRules) -> ParsedRequest:
    fields = parse(raw)
    asked = fields.get("model")
    if not isinstance(asked, str | None):
        raise BadRequest("`model` must be a string.", "model")
    model = rules.aliases.get(asked, asked) if asked else rules.sole_model
    prompt = fingerprint(model or "", fields) if rules.caches else weigh_pairs(fields)
    if rules.computes and not prompt.tokens:
        # A request with no prompt to match is routed by load, with tokens estimated from its size.
        prompt = Fingerprint(tokens=len(raw) // BYTES_PER_TOKEN)
    parsed = ParsedRequest(
        _name(asked),
        prompt,
        streamed=bool(fields.get("stream")),
        previous_response_id=_name(fields.get("previous_response_id")),
    )
    if rules.may_use_tiers and fields:
        parsed.tier_use = tier_use_of(fields)
    if rules.session_key:
        parsed.session = _name(fields.get(rules.session_key))
    if asked and model and asked != model:
        parsed.rewritten_body = with_model(raw, model)
    return parsed


def outline_json(raw: bytes) -> list[Part]:
    fields = parse(raw)
    if not any(fields.get(name) for name in ("messages", "prompt", "input")):
        raise BadRequest("The body has no prompt: no `messages`, `prompt` or `input`.")
    return outline(fields)


def parse_form_request(raw: bytes, content_type: bytes, rules: ParseRules) -> ParsedRequest:
    """Find the model's name in a multipart upload, without copying or decoding the file in it."""
    span = _find_model(raw, _boundary(content_type))
    asked = raw[span][:MAX_NAME_LENGTH].decode(errors="replace")
    model = rules.aliases.get(asked)
    rewritten = raw[: span.start] + model.encode() + raw[span.stop :] if model else None
    return ParsedRequest(asked, Fingerprint(tokens=MEDIA_TOKENS, media=1), rewritten_body=rewritten)


def _name(value: object) -> str | None:
    return str(value)[:MAX_NAME_LENGTH] if type(value) in (str, int) else None


def with_model(raw: bytes, model: str) -> bytes:
    """Replace the value of `model` in a JSON body, and leave every other byte as it is."""
    encoding = json.detect_encoding(raw)
    text = raw.decode(encoding, "surrogatepass")
    scan = json.JSONDecoder().raw_decode
    position = _skip_separators(text, text.index("{") + 1)
    span = 0, 0
    while text[position] != "}":
        key, position = scan(text, position)
        start = _skip_separators(text, position)
        _, position = scan(text, start)
        # If "model" occurs several times, the engine's JSON parser keeps the last one.
        if key == "model":
            span = start, position
        position = _skip_separators(text, position)
    spliced = text[: span[0]] + json.dumps(model) + text[span[1] :]
    return spliced.encode(encoding, "surrogatepass")


def _skip_separators(text: str, position: int) -> int:
    while text[position] in " \t\r\n:,":
        position += 1
    return position


def parse(raw: bytes) -> dict[str, Any]:
    too_deep = f"The body is nested more than {MAX_DEPTH} levels deep."
    try:
        try:
            value = _decode(raw)
        except (msgspec.DecodeError, ValueError):
            # vLLM reads with Python's parser, which also takes NaN, UTF-16 and lone surrogates.
            value = json.loads(raw)
    except RecursionError:
        raise BadRequest(too_deep) from None
    except UnicodeDecodeError:
        raise BadRequest("The body is not UTF-8 text.") from None
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise BadRequest("The body must be a JSON object.")
    if _is_too_deep(value):
        raise BadRequest(too_deep)
    return value


def _is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            member
            for container in level
            for member in (container.values() if type(container) is dict else container)
            if type(member) in (dict, list)
        ]
        if not level:
            return False
    return True


def _boundary(content_type: bytes) -> bytes:
    header = Message()
    header["content-type"] = content_type.decode("ascii", "ignore")
    # The `email` package raises TypeError or ValueError for some malformed header parameters.
    with suppress(TypeError, ValueError):
        if header.get_content_type() == "multipart/form-data" and header.get_boundary():
            return b"--" + header.get_boundary("").encode()
    raise BadRequest("Audio must be sent as multipart/form-data, with a boundary.")


def _find_model(raw: bytes, boundary: bytes) -> slice:
    position = raw.find(boundary)
    for _ in range(MAX_FORM_FIELDS):
        content = raw.find(b"\r\n\r\n", position)
        end = raw.find(b"\r\n" + boundary, content + 2)
        if min(position, content, end) < 0:
            return slice(0, 0)
        if _MODEL_FIELD.search(raw[position : min(content, position + 1024)]):
            return slice(content + 4, end)
        position = end + 2
    raise BadRequest(f"The form has more than {MAX_FORM_FIELDS} fields.")
