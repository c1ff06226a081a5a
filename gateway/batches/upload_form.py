"""Reads the form of POST /v1/files piece by piece, and writes the file in it to disk."""

import os
from pathlib import Path
from typing import BinaryIO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from gateway.errors import BadRequest

# This limits all of a form but the file's content.
MAX_OVERHEAD_BYTES = 64 << 10
MAX_FILENAME_LENGTH = 255


class TooMuchContent(Exception):
    """The file is larger than the room that was reserved for it."""


class UploadForm:
    """Every method but the constructor blocks."""

    def __init__(self, content_type: bytes, path: Path) -> None:
        kind, parameters = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
            raise BadRequest("A file must be sent as multipart/form-data.")
        self.filename = ""
        self.file_bytes = 0
        self._path = path
        self._file: BinaryIO | None = None
        self._fields: dict[bytes, bytearray] = {}
        # The value that is being read, or None if it is the file.
        self._value: bytearray | None = None
        self._head = bytearray()
        self._form_bytes = 0
        self._has_ended = False
        try:
            self._parser = MultipartParser(
                parameters[b"boundary"],
                {
                    "on_part_begin": self._head.clear,
                    "on_header_field": self._add_to_head,
                    "on_header_value": self._add_to_head,
                    "on_header_end": lambda: self._head.extend(b"\n"),
                    "on_headers_finished": self._begin_value,
                    "on_part_data": self._add_to_value,
                    "on_end": self._end,
                },
            )
        except FormParserError:
            raise BadRequest("The form's boundary is not valid.") from None

    def feed(self, piece: bytes, max_file_bytes: int) -> None:
        self._form_bytes += len(piece)
        try:
            self._parser.write(piece)
        except FormParserError:
            raise BadRequest("The form is malformed.") from None
        if self.file_bytes > max_file_bytes:
            raise TooMuchContent
        if self._form_bytes - self.file_bytes > MAX_OVERHEAD_BYTES:
            raise BadRequest(f"The form has over {MAX_OVERHEAD_BYTES} bytes beside its `file`.")

    def finish(self) -> dict[str, str]:
        """Make sure that the whole file is on disk, and return the form's other fields."""
        if not self._has_ended:
            raise BadRequest("The form is malformed: it has no closing boundary.")
        if not (self._file and self.file_bytes):
            raise BadRequest("The form's `file` is missing or empty.", "file")
        self._file.flush()
        os.fsync(self._file.fileno())
        return {_text(name): _text(value) for name, value in self._fields.items()}

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _add_to_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]

    def _begin_value(self) -> None:
        # Each line is a header's name, followed at once by its value.
        lines = bytes(self._head).split(b"\n")
        disposition = next((h for h in lines if h.lower().startswith(b"content-disposition")), b"")
        parameters = parse_options_header(disposition)[1]
        name = parameters.get(b"name", b"")
        if name != b"file":
            self._value = self._fields[name] = bytearray()
            return
        if self._file:
            raise BadRequest("The form has more than one `file`.", "file")
        self.filename = _text(parameters.get(b"filename") or name)[:MAX_FILENAME_LENGTH]
        self._file, self._value = self._path.open("wb"), None

    def _add_to_value(self, data: bytes, start: int, end: int) -> None:
        if self._value is not None:
            self._value += data[start:end]
        elif self._file:
            self.file_bytes += self._file.write(data[start:end])

    def _end(self) -> None:
        self._has_ended = True


def _text(raw: bytes | bytearray) -> str:
    return raw.decode(errors="replace")
