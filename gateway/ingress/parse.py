"""Takes from a body only what routing needs. The engine gets the client's own bytes."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from typing import Any

import msgspec

from gateway.errors import BadRequest
from gateway.routing.fingerprint import Fingerprint, fingerprint
from gateway.routing.prompt import BYTES_PER_TOKEN, MEDIA_TOKENS, Part, outline

MAX_DEPTH = 128
MAX_FORM_FIELDS = 1000
MAX_NAME_LENGTH = 1000  # of a model, a response id or a session

_decode = msgspec.json.Decoder().decode
_MODEL_FIELD = re.compile(rb'^content-disposition:.*;\s*name=("model"|model\b)', re.I | re.M)


@dataclass(slots=True)
class Rules:
    aliases: Mapping[str, str]
    sole_model: str | None
    session_key: str | None
    computes: bool
    caches: bool


@dataclass(slots=True)
class ParsedRequest:
    model: str | None  # as the client spelt it
    prompt: Fingerprint
    streamed: bool = False
    previous_response: str | None = None
    session: str | None = None
    rewritten: bytes | None = None  # the body, if an alias had to be replaced in it


def parse_json_request(raw: bytes, rules: Rules) -> ParsedRequest:
    fields = parse(raw)
    if not isinstance(asked := fields.get("model"), str | None):
        raise BadRequest("`model` must be a string.", "model")
    model = rules.aliases.get(asked, asked) if asked else rules.sole_model
    prompt = fingerprint(model or "", fields) if rules.caches else Fingerprint()
    if rules.computes and not prompt.tokens:
        # Nothing to match, so it is routed by load, and weighs what its size suggests.
        prompt = Fingerprint(tokens=len(raw) // BYTES_PER_TOKEN)
    return ParsedRequest(
        _name(asked),
        prompt,
        bool(fields.get("stream")),
        _name(fields.get("previous_response_id")),
        _name(fields.get(rules.session_key or "")) if rules.session_key else None,
        with_model(raw, model) if asked and model and asked != model else None,
    )


def outline_json(raw: bytes) -> list[Part]:
    if not any(map((fields := parse(raw)).get, ("messages", "prompt", "input"))):
        raise BadRequest("There is no prompt in it: no `messages`, `prompt` or `input`.")
    return outline(fields)


def parse_form_request(raw: bytes, content_type: bytes, rules: Rules) -> ParsedRequest:
    """A multipart upload. The file in it is skipped over."""
    span = _find_model(raw, _boundary(content_type))
    asked = raw[span][:MAX_NAME_LENGTH].decode(errors="replace")
    model = rules.aliases.get(asked)
    rewritten = raw[: span.start] + model.encode() + raw[span.stop :] if model else None
    return ParsedRequest(asked, Fingerprint(tokens=MEDIA_TOKENS), rewritten=rewritten)


def _name(value: object) -> str | None:
    return str(value)[:MAX_NAME_LENGTH] if type(value) in (str, int) else None


def with_model(raw: bytes, model: str) -> bytes:
    """The same bytes but for the value of `model`."""
    encoding = json.detect_encoding(raw)
    text, scan = raw.decode(encoding, "surrogatepass"), json.JSONDecoder().raw_decode
    position, span = text.index("{") + 1, (0, 0)
    while text[position := _skip(text, position)] != "}":
        key, position = scan(text, position)
        start = _skip(text, position)
        _, position = scan(text, start)
        if key == "model":
            span = start, position  # of several, a JSON parser keeps the last
    spliced = text[: span[0]] + json.dumps(model) + text[span[1] :]
    return spliced.encode(encoding, "surrogatepass")


def _skip(text: str, position: int) -> int:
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
    with suppress(TypeError, ValueError):  # what `email` raises for some malformed parameters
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
