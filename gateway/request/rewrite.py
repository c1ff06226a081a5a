"""Changes values in a request's body, and leaves every other byte as it is.

The changes are collected first, and are all made when the body is sent. It is then written in
pieces, so even a large body is never copied.
"""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from gateway.errors import TooManyValues

_SEPARATORS = re.compile(r"[ \t\r\n:,]*")
_scan = json.JSONDecoder().raw_decode
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Edge(Enum):
    """The end of a string, or of a list that is not empty, at which something is inserted."""

    START = 0
    END = -1


# A path is the keys and indexes that lead to a JSON value. Ending it with an Edge inserts there.
Path = tuple[str | int | Edge, ...]
# As a new value, this removes an item from a list. It can't remove the first item.
REMOVED = object()


class Replacement(NamedTuple):
    """New bytes for `body[start:end]`. A helper process returns these, and not a whole new body."""

    start: int
    end: int
    value: bytes


class Body(Struct, frozen=True):
    """The client's bytes, with the changes that the engine must get. docs/api.md lists them."""

    raw: bytes
    replacements: tuple[Replacement, ...] = ()
    # These fields are appended to the JSON object. Of two fields with one name, vLLM reads the
    # last.
    members: bytes = b""

    def adding(self, fields: Mapping[str, object]) -> "Body":
        return Body(self.raw, self.replacements, self.members + as_members(fields))

    def pieces(self) -> list[bytes | memoryview]:
        raw, changes = self.raw, sorted(self.replacements)
        if self.members:
            # `members` starts with a comma, which is dropped if the object is `{}` and has no keys.
            end = raw.rindex(b"}")
            changes.append(Replacement(end, end, self.members[raw.find(b'"') < 0 :]))
        if not changes:
            return [raw]
        pieces: list[bytes | memoryview] = []
        view, position = memoryview(raw), 0
        for start, end, value in changes:
            # A change may lie within an item that has just been removed.
            if start >= position:
                pieces += view[position:start], value
                position = end
        return [*pieces, view[position:]]

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces())


def as_members(fields: Mapping[str, object]) -> bytes:
    """Write fields as they go into a JSON object, each with a comma before it."""
    return b",%b" % _encode(fields)[1:-1].encode() if fields else b""


def replace_values(
    raw: bytes, values: Mapping[Path, object], max_fields: int = sys.maxsize
) -> dict[Path, Replacement]:
    """Return the byte edit that sets each value. The JSON must be valid, and have every path."""
    wanted = [path[:-1] if type(path[-1]) is Edge else path for path in values]
    scanner = _Scanner(raw, wanted, max_fields)
    scanner.end_of_value(raw.index(b"{"), ())
    return {path: _replacement(scanner.spans, path, new) for path, new in values.items()}


def _replacement(spans: Mapping[Path, tuple[int, int]], path: Path, new: object) -> Replacement:
    outer, step = path[:-1], path[-1]
    if new is REMOVED:
        assert isinstance(step, int)
        return Replacement(spans[*outer, step - 1][1], spans[path][1], b"")
    value = _encode(new).encode()
    if not isinstance(step, Edge):
        return Replacement(*spans[path], value)
    start, end = spans[outer]
    place, item = (start + 1, value + b",") if step is Edge.START else (end - 1, b"," + value)
    return Replacement(place, place, value[1:-1] if isinstance(new, str) else item)


class _Scanner:
    """Walks a JSON text, and enters only the objects and lists that lie on the wanted paths."""

    def __init__(self, raw: bytes, paths: Iterable[Path], max_fields: int) -> None:
        self.spans: dict[Path, tuple[int, int]] = {}
        # JSON's structure is ASCII, and in Latin-1 the index of a character is that of its byte.
        self._text = raw.decode("latin-1")
        self._outer = {path[:depth] for path in paths for depth in range(len(path))}
        self._fields_left = max_fields

    def end_of_value(self, start: int, path: Path) -> int:
        text, self._fields_left = self._text, self._fields_left - 1
        if self._fields_left < 0:
            raise TooManyValues
        if path not in self._outer or text[start] not in "{[":
            self.spans[path] = start, _scan(text, start)[1]
            return self.spans[path][1]
        position, index = self._after_separators(start + 1), 0
        while text[position] not in "}]":
            name, position = _scan(text, position) if text[start] == "{" else (index, position)
            position = self.end_of_value(self._after_separators(position), (*path, name))
            position, index = self._after_separators(position), index + 1
        self.spans[path] = start, position + 1
        return position + 1

    def _after_separators(self, position: int) -> int:
        separators = _SEPARATORS.match(self._text, position)
        assert separators
        return separators.end()
