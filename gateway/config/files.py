"""Reads the files that users write, however their editor saved them."""

import codecs
import io
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from engines.errors import SetupError
from engines.paths import expand

CONFIG_VERSION = 1
MAX_FILE_BYTES = 1 << 20

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_PACKED = (b"PK\3\4", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PAR1\x15")  # zip, gzip, zstd, Parquet
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        with expand(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.", "Check the path.") from None
    if len(data) > max_bytes:
        raise SetupError(f"{path} is over {max_bytes} bytes.", "Is it the right file?")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8.", "Save it as UTF-8.") from None
    if "\0" in text:
        raise SetupError(f"{path} holds NUL characters.", "Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(start: bytes) -> str:
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")


def all_lines(path: Path, max_line_bytes: int) -> Iterator[str]:
    """A file of any size, line by line, with the lines' own endings."""
    try:
        with expand(path).open("rb") as raw:
            if (start := raw.peek(4)).startswith(_PACKED):
                cause = f"{path} is compressed, a workbook or Parquet."
                raise SetupError(cause, "Unpack it, or save it as CSV or JSON lines.")
            file = io.TextIOWrapper(raw, _encoding(start), "surrogateescape", newline="")
            for number, line in enumerate(iter(lambda: file.readline(max_line_bytes + 1), ""), 1):
                if len(line) > max_line_bytes:
                    cause = f"{path}, line {number}: it is over {max_line_bytes} bytes."
                    raise SetupError(cause, "Is it the right file?")
                if _NOT_TEXT.search(line):
                    cause = f"{path}, line {number}: this is not UTF-8 text."
                    raise SetupError(cause, "Save it as UTF-8.")
                yield line
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.", "Check the path.") from None
    except UnicodeError:
        raise SetupError(f"{path} is damaged UTF-16.", "Save it as UTF-8.") from None


def numbered(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank. A mark may start any of them, where files were joined."""
    for number, line in enumerate(lines, 1):
        if (line := line.removeprefix("\ufeff").rstrip("\r\n")).strip():
            yield number, line


def require_writable(path: Path) -> None:
    """For the output of work that takes long, before that work."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"Can't write {path}.", "Name a file in a folder that exists.")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, so that a key `0123` is not the number 83."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_read_pipe = cache(read_text)  # settings are read more than once, and a pipe can't be


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load((_read_pipe if path.is_fifo() else read_text)(path), _TextLoader)
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(
            f"{path}, line {line}: {error.problem}.",
            "Write each key once, as `key: value`, indented with spaces.",
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise SetupError(f"{path} is not YAML.", "Write each setting as `key: value`.") from None
    if not isinstance(document, dict | None):
        raise SetupError(f"{path} is not a set of keys.", "Write each setting as `key: value`.")
    return document or {}


def read_config(path: Path) -> dict[str, Any]:
    settings = _respell(read_yaml(path), path)
    if (version := settings.pop("version", CONFIG_VERSION)) not in (CONFIG_VERSION, "1"):
        raise SetupError(
            f"{path}: version: {version} is not a format that this kvgate reads.",
            f"Upgrade kvgate, or write version: {CONFIG_VERSION}.",
        )
    if isinstance(models := settings.get("models"), list):
        settings["models"] = [_respell(m, path) if isinstance(m, dict) else m for m in models]
    return settings


def _respell(section: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Take keys as flags spell them too, and a key with no value as not set."""
    respelt: dict[str, Any] = {}
    for key, value in section.items():
        name = str(key).replace("-", "_")
        if name in respelt:
            raise SetupError(f"{path}: {name} is set twice.", "Keep one of them.")
        if value is not None:
            respelt[name] = value
    return respelt
