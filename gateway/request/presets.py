"""Works out which fields of a request a preset changes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gateway.request.field_names import MIN_THINKING_TOKENS, in_names_of
from gateway.request.relayed_routes import DEFAULT_COMPLETION_TOKENS, Route

if TYPE_CHECKING:
    from gateway.config.presets import Preset

Json = dict[str, Any]

_LIMIT_SPELLINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# These objects are replaced whole. Merging the preset's with the client's would suit neither.
_INDIVISIBLE = ("response_format", "format", "structured_outputs", "tool_choice")


def changes_by(preset: "Preset", fields: Json, route: Route) -> Json:
    """Return the fields that take a new value."""
    given = {name: value for name, value in fields.items() if value is not None}
    defaults = in_names_of(route.api, preset.defaults, besides=given)
    overrides = in_names_of(route.api, preset.overrides, besides={})
    changed = _merged(_merged(defaults, given), overrides)
    names = [name for name in defaults | overrides if name not in _LIMIT_SPELLINGS]
    changes = {name: changed[name] for name in names}
    if route.limit_field and (limit := _output_limit(preset, fields)):
        # vLLM prefers one spelling to another, so each one that the request has is replaced.
        spellings = [route.limit_field, *(name for name in _LIMIT_SPELLINGS if name in fields)]
        changes |= dict.fromkeys(spellings, limit)
        changes |= thinking_within(limit, changed.get("thinking"))
    elif "thinking" in changes:
        changes |= thinking_within(_limit_in(fields), changed["thinking"])
    return {name: value for name, value in changes.items() if value != fields.get(name)}


def _output_limit(preset: "Preset", fields: Json) -> Any:
    """Return the limit to send. If the preset has no say in it, return None."""
    own = _limit_in(fields)
    limit = _limit_in(preset.overrides) or own or _limit_in(preset.defaults)
    if preset.max_tokens is None:
        return None if limit == own else limit
    if limit is None and "prompt" in fields and "max_tokens" not in fields:
        limit = DEFAULT_COMPLETION_TOKENS
    # A limit that is not a number is replaced, since vLLM might still read it as a larger one.
    if isinstance(limit, int | float) and limit <= preset.max_tokens:
        return limit
    return preset.max_tokens


def _limit_in(fields: Mapping[str, Any]) -> Any:
    return next((fields[name] for name in reversed(_LIMIT_SPELLINGS) if fields.get(name)), None)


def thinking_within(limit: Any, thinking: Any) -> Json:
    """Return the fields that keep the thinking budget below the output limit, as vLLM requires."""
    match thinking, limit:
        case {"budget_tokens": int(budget)}, int() if budget >= limit:
            if limit <= MIN_THINKING_TOKENS:
                return {"thinking": {"type": "disabled"}}
            return {"thinking": thinking | {"budget_tokens": limit - 1}}
    return {}


def _merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Json:
    """Combine two objects, and the objects inside them. Any other value of `upper` wins."""
    merged = dict(lower)
    for name, value in upper.items():
        are_objects = isinstance(value, dict) and isinstance(merged.get(name), dict)
        if are_objects and name not in _INDIVISIBLE:
            merged[name] = _merged(merged[name], value)
        else:
            merged[name] = value
    return merged
