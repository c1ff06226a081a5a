"""Reads a request's body, and of its contents only what routing needs."""

import asyncio
import json
import re
from contextlib import suppress
from email.message import Message
from typing import Any

import msgspec
from starlette.types import Receive

from gateway.errors import BadRequest, BodyTooLarge, ClientLeft, SlowBody
from gateway.proxy import headers
from gateway.proxy.upstream import Headers

MAX_DEPTH = 128
MAX_SILENCE_SECONDS = 60
MAX_FORM_FIELDS = 1000

_decode = msgspec.json.Decoder().decode
_MODEL_FIELD = re.compile(rb'^content-disposition:.*;\s*name=("model"|model\b)', re.I | re.M)


async def read_body(request_headers: Headers, receive: Receive, limit: int) -> bytes:
    if headers.value(request_headers, b"content-encoding").lower() not in (b"", b"identity"):
        raise BadRequest("The body has a Content-Encoding, which vLLM can't read. Send it plain.")
    pieces: list[bytes] = []
    size, declared = 0, int(headers.value(request_headers, b"content-length") or 0)
    while max(size, declared) <= limit:
        try:
            async with asyncio.timeout(MAX_SILENCE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise SlowBody(f"The body stopped arriving for {MAX_SILENCE_SECONDS} s.") from None
        if message["type"] == "http.disconnect":
            raise ClientLeft
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        if size <= limit and not message.get("more_body"):
            return b"".join(pieces)
    raise BodyTooLarge(f"The body is over the limit of {limit} bytes (max_body_size).")


class JsonBody:
    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.fields = _parse(raw)
        model = self.fields.get("model")
        if not isinstance(model, str | None):
            raise BadRequest("`model` must be a string.", "model")
        self.model = model

    def with_model(self, model: str) -> bytes:
        """The same bytes but for the value of `model`."""
        encoding = json.detect_encoding(self.raw)
        text, scan = self.raw.decode(encoding, "surrogatepass"), json.JSONDecoder().raw_decode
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


def _parse(raw: bytes) -> dict[str, Any]:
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


class FormBody:
    """A multipart upload. The file in it is skipped over, never copied."""

    def __init__(self, raw: bytes, content_type: bytes) -> None:
        self.raw = raw
        self.fields: dict[str, Any] = {}
        self._span = _find_model(raw, _boundary(content_type))
        self.model = raw[self._span].decode(errors="replace")

    def with_model(self, model: str) -> bytes:
        return self.raw[: self._span.start] + model.encode() + self.raw[self._span.stop :]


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
