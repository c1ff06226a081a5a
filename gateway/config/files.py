"""Reads users' text files, in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from engines.errors import SetupError
from engines.paths import expand
from engines.trust import require_trusted

MAX_FILE_BYTES = 1 << 20

# These characters show that a file is not text: NUL, the surrogates that stand for undecodable
# bytes, and U+0A00, which is a UTF-16 line feed read in the wrong byte order.
_NOT_TEXT = re.compile("[\0\udc80-\udcff\u0a00]")
_SAVE_AS_TEXT = (
    "Save it as UTF-8. If it is compressed, a workbook or Parquet, unpack it or export it as text."
)


class LineError(SetupError):
    """One line of a user's file is wrong."""

    def __init__(self, path: Path, line: int, problem: str, hint: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}.", hint)
        self.line = line


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES, *, needs_trust: bool = False) -> str:
    """Return a whole file's text, with every line ending turned into a line feed.

    Set `needs_trust` for a file that can name programs or keys. It is then refused if another user
    could have changed it.
    """
    with _open(path) as file:
        if needs_trust:
            require_trusted(expand(path), file.fileno())
        return read_stream(path, file, max_bytes)


def read_stream(path: Path, stream: BinaryIO, max_bytes: int) -> str:
    """Like `read_text`, for a stream that is already open, such as standard input."""
    if len(data := stream.read(max_bytes + 1)) > max_bytes:
        raise SetupError(f"{path} is over {max_bytes} bytes.", "Is it the right file?")
    text = "".join(_lines(path, io.BufferedReader(io.BytesIO(data)), max_bytes))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def all_lines(path: Path, max_line_bytes: int) -> Iterator[str]:
    """Yield the lines of a file of any size, each with its original line ending."""
    with _open(path) as file:
        yield from _lines(path, file, max_line_bytes)


def numbered(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number and without its line ending."""
    for number, line in enumerate(lines, 1):
        # Where files were concatenated, any line may start with a byte order mark.
        line = line.removeprefix("\ufeff").rstrip("\r\n")
        if line.strip():
            yield number, line


def require_writable(path: Path) -> None:
    """Raise a SetupError if an output file can't be written. Call this before a long job."""
    existing = path if os.access(path, os.F_OK) else path.parent
    if not os.access(existing, os.W_OK) or path.is_dir():
        raise SetupError(f"Can't write {path}.", "Name a file in a folder that you can write in.")


@contextmanager
def writing(path: Path, hint: str = "Name another file.") -> Iterator[None]:
    """Turn an OSError into a SetupError that names the file."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"Can't write {path}: {error.strerror or error}.", hint) from None


@contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with expand(path).open("rb") as file:
            yield file
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.", "Check the path.") from None


def _lines(path: Path, file: io.BufferedReader, max_line_bytes: int) -> Iterator[str]:
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape", "")
    try:
        for number, line in enumerate(iter(lambda: text.readline(max_line_bytes + 1), ""), 1):
            if len(line) > max_line_bytes:
                problem = f"it is over {max_line_bytes} bytes"
                raise LineError(path, number, problem, "Is it the right file?")
            if _NOT_TEXT.search(line):
                raise LineError(path, number, "this is not UTF-8 text", _SAVE_AS_TEXT)
            yield line
    except UnicodeError:
        raise SetupError(f"{path} is damaged {text.encoding.upper()}.", _SAVE_AS_TEXT) from None
