"""Reads the form of POST /v1/files piece by piece, and writes the file in it to disk."""

import os
import re
from pathlib import Path
from typing import BinaryIO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from gateway.errors import BadRequest

# The most bytes that a form may have besides the file's content: headers and other fields.
MAX_OVERHEAD_BYTES = 64 << 10
MAX_FILENAME_LENGTH = 255


class UploadForm:
    """Parses one multipart upload. Its methods write to disk, so call them in a thread."""

    def __init__(self, content_type: bytes, path: Path) -> None:
        kind, parameters = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
            raise BadRequest("A file must be sent as multipart/form-data.")
        self.filename = ""
        self.file_bytes = self._form_bytes = 0
        self._path = path
        self._file: BinaryIO | None = None
        self._fields: dict[bytes, bytearray] = {}
        # The name and the headers of the form's part that is being read.
        self._name, self._head = b"", bytearray()
        self._has_ended = False
        try:
            self._parser = MultipartParser(
                parameters[b"boundary"],
                {
                    "on_header_field": lambda data, start, end: self._head.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._head.extend(data[start:end]),
                    "on_header_end": lambda: self._head.extend(b"\n"),
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._add_to_part,
                    "on_end": lambda: setattr(self, "_has_ended", True),
                },
            )
        except FormParserError:
            raise BadRequest("The form's boundary is not valid.") from None

    def feed(self, piece: bytes) -> None:
        self._form_bytes += len(piece)
        try:
            self._parser.write(piece)
        except FormParserError:
            raise BadRequest("The form is malformed.") from None
        if self._form_bytes - self.file_bytes > MAX_OVERHEAD_BYTES:
            raise BadRequest(f"The form has over {MAX_OVERHEAD_BYTES} bytes beside its `file`.")

    def finish(self) -> dict[bytes, bytes]:
        """Make sure that the whole file is on disk, and return the form's other fields."""
        if not self._has_ended:
            raise BadRequest("The form is malformed: it has no closing boundary.")
        if not (self._file and self.file_bytes):
            raise BadRequest("The form's `file` is missing or empty.", "file")
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
        return {name: bytes(value) for name, value in self._fields.items()}

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _begin_part(self) -> None:
        disposition = re.search(rb"(?im)^content-disposition(.*)", bytes(self._head))
        parameters = parse_options_header(disposition[1] if disposition else b"")[1]
        self._name, self._head = parameters.get(b"name", b""), bytearray()
        if self._name != b"file":
            self._fields[self._name] = bytearray()
        elif self._file:
            raise BadRequest("The form has more than one `file`.", "file")
        else:
            filename = (parameters.get(b"filename") or b"file").decode(errors="replace")
            self.filename, self._file = filename[:MAX_FILENAME_LENGTH], self._path.open("wb")

    def _add_to_part(self, data: bytes, start: int, end: int) -> None:
        if self._file and self._name == b"file":
            self.file_bytes += self._file.write(data[start:end])
        else:
            self._fields[self._name] += data[start:end]
