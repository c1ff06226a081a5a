"""Translates a request's fields between the APIs, since vLLM ignores another API's names."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from enum import Enum
from typing import Any, NamedTuple

Json = dict[str, Any]

# Anthropic's API refuses a smaller thinking budget.
MIN_THINKING_TOKENS = 1024


class Api(Enum):
    CHAT = "/v1/chat"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    COHERE = "/cohere"


def _same(value: Any) -> Any:
    return value


class _Spelling(NamedTuple):
    """The path of a setting in one API's requests, and its conversions from and to a chat's."""

    path: str
    from_chat: Callable[[Any], Any] = _same
    # `to_chat` returns None for a value that the chat API can't express.
    to_chat: Callable[[Any], Any] = _same


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _flat_format(chat: Any) -> Any:
    match chat:
        case {"type": "json_schema", "json_schema": dict(described)}:
            return {"type": "json_schema", "name": "reply"} | described
    return chat


def _bare_format(chat: Any) -> Any:
    match chat:
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"type": "json_schema", "schema": schema}
        case {"type": "json_object"}:
            return {"type": "json_schema", "schema": {"type": "object"}}
    return None


def _nested_format(flat: Any) -> Any:
    match flat:
        case {"type": "json_schema", **described}:
            return {"type": "json_schema", "json_schema": {"name": "reply"} | described}
    return flat


def _cohere_format(chat: Any) -> Any:
    match chat:
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"type": "json_object", "json_schema": schema}
    return chat


def _thinking(budget: Any) -> Json:
    if isinstance(budget, int) and budget >= MIN_THINKING_TOKENS:
        return {"type": "enabled", "budget_tokens": budget}
    return {"type": "disabled"}


_SETTINGS: tuple[Mapping[Api, _Spelling], ...] = (
    {
        Api.CHAT: _Spelling("reasoning_effort"),
        Api.RESPONSES: _Spelling("reasoning.effort"),
        Api.MESSAGES: _Spelling(
            "output_config.effort", lambda effort: "low" if effort == "minimal" else effort
        ),
    },
    {
        Api.CHAT: _Spelling("thinking_token_budget"),
        Api.MESSAGES: _Spelling(
            "thinking", _thinking, lambda t: t.get("budget_tokens") if isinstance(t, dict) else None
        ),
    },
    {
        Api.CHAT: _Spelling("response_format"),
        Api.RESPONSES: _Spelling("text.format", _flat_format, _nested_format),
        Api.MESSAGES: _Spelling("output_config.format", _bare_format, _nested_format),
        Api.COHERE: _Spelling("response_format", _cohere_format),
    },
    {
        Api.CHAT: _Spelling("stop"),
        Api.RESPONSES: _Spelling("stop"),
        Api.MESSAGES: _Spelling("stop_sequences", _listed),
        Api.COHERE: _Spelling("stop_sequences", _listed),
    },
    {Api.CHAT: _Spelling("top_p"), Api.COHERE: _Spelling("p")},
    {Api.CHAT: _Spelling("top_k"), Api.COHERE: _Spelling("k")},
    {Api.RESPONSES: _Spelling("instructions"), Api.MESSAGES: _Spelling("system")},
)
# Anthropic's API turns thinking off with this value. The others use a reasoning effort of `none`.
_NO_THINKING = {"type": "disabled"}


def in_names_of(api: Api, fields: Mapping[str, Any], besides: Mapping[str, Any]) -> Json:
    """Return the fields as `api` spells them, leaving out any setting that `besides` has."""
    result = deepcopy(dict(fields))
    if api is not Api.MESSAGES and result.get("thinking") == _NO_THINKING:
        result = {"reasoning_effort": "none"} | result
        del result["thinking"]
    for spellings in _SETTINGS:
        if own := spellings.get(api):
            _respell(result, own, list(spellings.values()))
            if _find(besides, own.path) is not None:
                _take(result, own.path)
    if api is Api.MESSAGES and _find(result, "output_config.effort") == "none":
        _take(result, "output_config.effort")
        result["thinking"] = _NO_THINKING
    return result


def _respell(fields: Json, own: _Spelling, spellings: list[_Spelling]) -> None:
    """Move a setting to where this API expects it. A value that is there already stays."""
    for other in spellings:
        if (value := other.to_chat(_find(fields, other.path))) is None:
            continue
        if other.path == own.path and other is not spellings[0]:
            continue
        _take(fields, other.path)
        if _find(fields, own.path) is None and (value := own.from_chat(value)) is not None:
            outer, _, name = own.path.rpartition(".")
            if outer:
                fields[outer] = {**(fields.get(outer) or {}), name: value}
            else:
                fields[name] = value


def _find(fields: Mapping[str, Any], path: str) -> Any:
    value: Any = fields
    for name in path.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _take(fields: Json, path: str) -> None:
    outer, _, name = path.rpartition(".")
    if not outer:
        fields.pop(name, None)
    elif isinstance(fields.get(outer), dict):
        fields[outer].pop(name, None)
        if not fields[outer]:
            del fields[outer]
