"""Reads YAML files: kvgate.yaml, LMCache's config and the kvcached controller's config."""

from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.resolver import Resolver

from engines.errors import SetupError
from gateway.config.files import read_settings_text

CONFIG_VERSION = 1
MAX_TYPED_VALUES = 500_000

# These mappings hold fields of a request, whose types no schema of kvgate's knows.
_TYPED_MAPPINGS = ("defaults", "overrides")

# A reload reads the settings again, but a pipe can be read only once.
_read_pipe = cache(read_settings_text)


class _TextLoader(Composer, SafeConstructor, Resolver):
    """Builds a document from a YAML parser's events, and refuses a key that is set twice.

    Scalars stay text for the schema to convert, so that an API key `0123` does not become the
    number 83. The tree is built in Python even with the C parser, because PyYAML's C loader
    crashes the process on deeply nested input.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in Resolver.yaml_implicit_resolvers.items()
    }

    def __init__(self, parser: Any) -> None:
        Composer.__init__(self)
        SafeConstructor.__init__(self)
        Resolver.__init__(self)
        self.check_event = parser.check_event
        self.peek_event = parser.peek_event
        self.get_event = parser.get_event

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, value in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
            if key.value in _TYPED_MAPPINGS and isinstance(value, yaml.MappingNode):
                _give_types(value)
        return super().construct_mapping(node, deep)


def _give_types(root: yaml.Node) -> None:
    """Have the unquoted values under this node read as booleans and numbers, as YAML would."""
    nodes = [root]
    # A few lines of aliases can stand for billions of values, or for a value inside itself.
    for node in nodes:
        if len(nodes) > MAX_TYPED_VALUES:
            problem = f"it has over {MAX_TYPED_VALUES:,} values"
            raise yaml.MarkedYAMLError(None, None, problem, root.start_mark)
        if isinstance(node, yaml.MappingNode):
            nodes += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        else:
            _give_type(node)


def _give_type(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and not node.style:
        tag = Resolver().resolve(yaml.ScalarNode, node.value, (True, False))
        if tag.endswith((":bool", ":int", ":float")):
            node.tag = tag


def _document(parser: Any, typed: bool) -> Any:
    loader = _TextLoader(parser)
    root = loader.get_single_node()
    if root and typed:
        _give_types(root)
    return loader.construct_document(root) if root else None


def _parse(text: str, typed: bool) -> Any:
    """Parse with the fast C parser. After an error, use the Python one, which explains it better.

    The C parser also refuses a few forms that the Python one reads, such as `{name:}`.
    """
    if yaml.__with_libyaml__:
        with suppress(yaml.YAMLError):
            return _document(yaml.CSafeLoader(text), typed)
    return _document(yaml.SafeLoader(text), typed)


def read_yaml(path: Path, *, typed: bool = False) -> dict[str, Any]:
    """Return a YAML file's top-level mapping. Unless `typed`, every scalar is text or None."""
    text = _read_pipe(path) if path.is_fifo() else read_settings_text(path)
    try:
        document = _parse(text, typed)
    except yaml.MarkedYAMLError as error:
        # PyYAML's full message quotes the line, which may hold an API key.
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
    """Return the settings in a kvgate.yaml, not yet validated."""
    settings = _normalize_keys(read_yaml(path), path)
    version = settings.pop("version", CONFIG_VERSION)
    if version not in (CONFIG_VERSION, str(CONFIG_VERSION)):
        raise SetupError(
            f"{path}: version: {version} is not a format that this kvgate reads.",
            f"Upgrade kvgate, or write version: {CONFIG_VERSION}.",
        )
    if isinstance(models := settings.get("models"), list):
        settings["models"] = [
            _normalize_keys(entry, path) if isinstance(entry, dict) else entry for entry in models
        ]
    return settings


def _normalize_keys(section: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Turn dashes in keys into underscores, and drop each key that has no value."""
    normalized: dict[str, Any] = {}
    for key, value in section.items():
        name = str(key).replace("-", "_")
        if name in normalized:
            raise SetupError(f"{path}: {name} is set twice.", "Keep one of them.")
        if value is not None:
            normalized[name] = value
    return normalized
