"""Extracts from a request's body what routing needs. The engine gets the client's own bytes.

The time that this takes depends on the number of values in the body more than on its size. A parser
raises TooManyValues, before most of its work, if there are more than `max_values`.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.errors import BadRequest, TooManyValues
from gateway.ingress import form
from gateway.ingress.priority import raises_engine_priority
from gateway.ingress.splice import Splice, replace_field
from gateway.ingress.tier_use import TierUse, tier_use_of
from gateway.routing.fingerprint import Fingerprint, fingerprint, weigh_pairs
from gateway.routing.prompt import BYTES_PER_TOKEN, MEDIA_TOKENS, Part, outline

MAX_DEPTH = 128
# A model's name, a response id or a session is cut off at this length.
MAX_NAME_LENGTH = 1000

_decode = msgspec.json.Decoder().decode
_CONTAINERS = (dict, list)
_TOO_DEEP = f"The body is nested more than {MAX_DEPTH} levels deep."


@dataclass(slots=True)
class ParseRules:
    """The settings and route details that parsing needs. They can be sent to another process."""

    aliases: Mapping[str, str]
    sole_model: str | None
    session_key: str | None
    computes: bool
    caches: bool
    may_use_tiers: bool = False
    stores: bool = False


@dataclass(slots=True)
class ParsedRequest:
    # The model's name as the client gave it, which may be an alias.
    model: str | None
    prompt: Fingerprint
    streamed: bool = False
    previous_response_id: str | None = None
    session: str | None = None
    # These say whether the Responses API may store the reply, and under which id of the client's.
    may_be_stored: bool = False
    request_id: str | None = None
    # If the client named an alias, this puts the model's real name in its place.
    model_splice: Splice | None = None
    tier_use: TierUse | None = None
    # The body's `priority` would put the request ahead of others inside the engine.
    raises_priority: bool = False


def parse_json_request(
    raw: bytes, rules: ParseRules, max_values: int = sys.maxsize
) -> ParsedRequest:
    fields = parse(raw, max_values)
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
    )
    if rules.stores and fields:
        parsed.previous_response_id = _name(fields.get("previous_response_id"))
        parsed.may_be_stored = fields.get("store") is not False
        parsed.request_id = _name(fields.get("request_id"))
    if "priority" in fields:
        parsed.raises_priority = raises_engine_priority(fields["priority"])
    if rules.may_use_tiers and fields:
        parsed.tier_use = tier_use_of(fields)
    if rules.session_key:
        parsed.session = _name(fields.get(rules.session_key))
    if asked and model and asked != model:
        parsed.model_splice = replace_field(raw, "model", model, max_values)
    return parsed


def outline_json(raw: bytes, max_values: int = sys.maxsize) -> list[Part]:
    fields = parse(raw, max_values)
    if not any(fields.get(name) for name in ("messages", "prompt", "input")):
        raise BadRequest("The body has no prompt: no `messages`, `prompt` or `input`.")
    return outline(fields)


def parse_form_request(
    raw: bytes, content_type: bytes, rules: ParseRules, max_values: int = sys.maxsize
) -> ParsedRequest:
    span = form.find_field(raw, content_type, "model", max_values) or slice(0, 0)
    asked = raw[span][:MAX_NAME_LENGTH].decode(errors="replace")
    parsed = ParsedRequest(asked, Fingerprint(tokens=MEDIA_TOKENS, media=1))
    if model := rules.aliases.get(asked):
        parsed.model_splice = Splice(span.start, span.stop, model.encode())
    return parsed


def _name(value: object) -> str | None:
    return str(value)[:MAX_NAME_LENGTH] if type(value) in (str, int) else None


def parse(raw: bytes, max_values: int = sys.maxsize) -> dict[str, Any]:
    try:
        try:
            value = _decode(raw)
        except (msgspec.DecodeError, ValueError):
            # vLLM reads with Python's parser, which also takes NaN, UTF-16 and lone surrogates.
            value = json.loads(raw)
    except RecursionError:
        raise BadRequest(_TOO_DEEP) from None
    except UnicodeDecodeError:
        raise BadRequest("The body is not UTF-8 text.") from None
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise BadRequest("The body must be a JSON object.")
    if _is_too_deep(value, max_values):
        raise BadRequest(_TOO_DEEP)
    return value


def _is_too_deep(value: dict[str, Any], max_values: int) -> bool:
    """Walk the JSON level by level. Raise TooManyValues before a level that is too large."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        max_values -= sum(map(len, level))
        if max_values < 0:
            raise TooManyValues
        level = [
            member
            for container in level
            for member in (container.values() if type(container) is dict else container)
            if type(member) in _CONTAINERS
        ]
        if not level:
            return False
    return True
