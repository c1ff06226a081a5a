"""Reads the file of `--json-schema`, and checks replies against it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from jsonschema import Draft202012Validator, SchemaError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from engines.errors import SetupError
from engines.text import printable
from gateway.config.files import LineError, read_text

MAX_MESSAGE_LENGTH = 300
_EXAMPLE = 'Write one such as {"type": "object", "properties": {"label": {"type": "string"}}}.'
_CONSTRAINTS = {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


class ReplySchema:
    def __init__(self, path: Path) -> None:
        try:
            schema = _unwrapped(_read_json(path))
            # JSON Schema ignores unknown keywords. So an example reply, given here by mistake,
            # would be a valid schema that accepts anything.
            if not (isinstance(schema, dict) and schema.keys() & _CONSTRAINTS):
                raise SetupError(f"{path} is not a JSON Schema: it has no type.", _EXAMPLE)
            dialect = {"$schema": str(schema.get("$schema"))}
            validator = validators.validator_for(dialect, Draft202012Validator)
            validator.check_schema(schema)
            # jsonschema's default registry would download any URL in a $ref. An empty one does not.
            self._validator = validator(schema, registry=Registry())
            self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
            for reference in _references(schema):
                self._resolver.lookup(reference)
            self.fields = list(dict.fromkeys(self._fields(schema)))
        except SchemaError as error:
            raise SetupError(f"{path} is not a JSON Schema: {_said(error)}.", _EXAMPLE) from None
        except Unresolvable as error:
            cause = f"{path} refers to {printable(error.ref[:200])}, which is not in it."
            raise SetupError(cause, "Put that definition under $defs.") from None
        except RecursionError:
            raise SetupError(f"{path} is nested too deeply.", "Is it the right file?") from None
        described = {"name": "reply", "schema": schema}
        self.response_format = {"type": "json_schema", "json_schema": described}

    def check(self, reply: str) -> tuple[Any, str | None]:
        """Return a reply's value and None if it fits the schema, or else None and the reason."""
        try:
            value = msgspec.json.decode(reply)
            error = best_match(self._validator.iter_errors(value))
        except (ValueError, RecursionError):
            return None, "The reply is not JSON."
        return (None, f"The reply does not fit: {_said(error)}.") if error else (value, None)

    def _fields(self, schema: Any) -> Iterator[str]:
        """Yield the names that a reply's outermost object may have."""
        if isinstance(schema, dict):
            yield from schema.get("properties", ())
            if "$ref" in schema:
                yield from self._fields(self._resolver.lookup(schema["$ref"]).contents)
            for keyword in ("allOf", "anyOf", "oneOf"):
                for part in schema.get(keyword, ()):
                    yield from self._fields(part)


def _read_json(path: Path) -> Any:
    def without_doubles(members: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in members:
            if found.setdefault(name, value) != value:
                raise SetupError(f"{path} has {json.dumps(name[:40])} twice.", "Remove one.")
        return found

    def refuse(word: str) -> NoReturn:
        raise SetupError(f"{path} has {word}, which is not JSON.", "Write a number.")

    try:
        return json.loads(read_text(path), object_pairs_hook=without_doubles, parse_constant=refuse)
    except json.JSONDecodeError as error:
        hint = "JSON has straight double quotes, no comments, and no comma before a } or ]."
        raise LineError(path, error.lineno, f"this is not JSON ({error.msg})", hint) from None


def _unwrapped(content: Any) -> Any:
    """Return the bare schema, since users often paste a whole OpenAI `response_format`."""
    match content:
        case {"json_schema": {"schema": schema}} | {"schema": dict(schema)}:
            return schema
    return content


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(reference := value.get("$ref"), str):
            yield reference
        value = list(value.values())
    for member in value if isinstance(value, list) else ():
        yield from _references(member)


def _said(error: Any) -> str:
    return printable(f"at {error.json_path}, {error.message}"[:MAX_MESSAGE_LENGTH])
