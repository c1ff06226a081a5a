"""Finds a field in a multipart form, without copying or decoding the file in it.

The gateway checks a key's right to the model that it finds, and the engine then parses the form
again. So this refuses every form that two parsers might read differently.
"""

import re
import sys
from collections.abc import Iterator

from gateway.errors import BadRequest, TooManyValues

MAX_FIELDS = 1000
MAX_FIELD_HEAD_BYTES = 4096

_HEADER = re.compile(rb"([\w-]+):[ \t]*([^\r\n]*)")
_CLOSING = re.compile(rb"--[ \t]*+([\r\n]|\Z)")
_PARAMETER = re.compile(rb';[ \t]*([\w*-]+)=(?:"((?:[^"\\]|\\.)*)"|([^\s;"\\<>]+))[ \t]*')


def find_field(
    raw: bytes, content_type: bytes, name: str, max_values: int = sys.maxsize
) -> slice | None:
    """Return where the field's value is. Raise BadRequest if the form has the field twice."""
    found = None
    for head, value in _parts(raw, b"--" + _boundary(content_type)):
        max_values -= head.count(b"\n") + head.count(b";") + 1
        if max_values < 0:
            raise TooManyValues
        if _field_name(head) == name.encode():
            if found:
                raise BadRequest(f"The form has more than one `{name}` field.", name)
            found = value
    return found


def _boundary(content_type: bytes) -> bytes:
    is_form = content_type.partition(b";")[0].strip().lower() == b"multipart/form-data"
    if is_form and len(content_type) <= MAX_FIELD_HEAD_BYTES:
        boundary = _parameter(content_type, b"boundary")
        if boundary and boundary == boundary.rstrip():
            return boundary
    raise BadRequest("Audio must be sent as multipart/form-data, with one boundary.")


def _parts(raw: bytes, delimiter: bytes) -> Iterator[tuple[bytes, slice]]:
    """Yield the headers of each field, and the place of its value."""
    position = raw.find(delimiter)
    if position < 0 or (position > 0 and not raw.endswith(b"\r\n", 0, position)):
        raise _malformed("it does not begin with its boundary")
    for _ in range(MAX_FIELDS + 1):
        position += len(delimiter)
        if _CLOSING.match(raw, position):
            if raw.find(delimiter, position) >= 0:
                raise _malformed("it goes on after its closing boundary")
            return
        if not raw.startswith(b"\r\n", position):
            raise _malformed("a boundary is not on a line of its own")
        start = position + 2
        position = raw.find(b"\r\n" + delimiter, position)
        if position < 0:
            raise _malformed("it has no closing boundary")
        # Some parsers also take a lone CR or LF for the end of a line.
        if any(raw.find(end + delimiter, start, position) >= 0 for end in (b"\r", b"\n")):
            raise _malformed("a boundary does not follow CRLF")
        head_end = raw.find(b"\r\n\r\n", start, min(position, start + MAX_FIELD_HEAD_BYTES))
        if head_end < 0:
            raise _malformed(f"a field's headers do not end within {MAX_FIELD_HEAD_BYTES} bytes")
        yield raw[start:head_end], slice(head_end + 4, position)
        position += 2
    raise BadRequest(f"The form has more than {MAX_FIELDS} fields.")


def _field_name(head: bytes) -> bytes:
    dispositions = []
    for line in head.split(b"\r\n"):
        if not (header := _HEADER.fullmatch(line)):
            raise _malformed("a field has an invalid header")
        if header[1].lower() == b"content-disposition":
            dispositions.append(header[2])
    if len(dispositions) != 1 or not (name := _parameter(dispositions[0], b"name")):
        raise _malformed("each field needs one Content-Disposition with one plain name")
    return name


def _parameter(header: bytes, name: bytes) -> bytes | None:
    """Return a parameter of a header's value, or None if it is missing or ambiguous."""
    # Parsers disagree about quoting and about `name*=`, so a header is refused if the parameter
    # seems to occur twice, even inside quotes.
    if len(re.findall(rb"(?i);\s*%b\s*[*=]" % name, header)) != 1:
        return None
    header = header.rstrip(b"; \t")
    position, value = header.find(b";"), None
    if position < 0 or b'"' in header[:position]:
        return None
    while position < len(header):
        if not (parameter := _PARAMETER.match(header, position)):
            return None
        if parameter[1].lower() == name:
            value = parameter[2] or parameter[3]
        position = parameter.end()
    return None if value and b"\\" in value else value


def _malformed(cause: str) -> BadRequest:
    return BadRequest(f"The form is malformed: {cause}.")
