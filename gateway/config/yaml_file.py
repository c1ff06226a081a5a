"""Reads the YAML files of kvgate, vLLM, LMCache and kvcached's controller."""

import os
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from engines.errors import SetupError
from gateway.config.files import LineError, read_text

MAX_TYPED_VALUES = 500_000
MAX_BRACKET_DEPTH = 100

# A reload reads the settings again, but a pipe can be read only once.
_read_pipe = cache(read_text)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, so that an API key `0123` does not become the number 83.

    This is PyYAML's Python parser, because its C loader crashes the process on deeply nested input.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        # PyYAML's time grows with the square of the depth of nested brackets, so limit the depth.
        if self.flow_level >= MAX_BRACKET_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, value in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
            # A preset's `defaults` and `overrides` go into request bodies, so 0.7 must be a number.
            if key.value in ("defaults", "overrides") and isinstance(value, yaml.MappingNode):
                _give_types(value)
        return super().construct_mapping(node, deep)


def _give_types(root: yaml.Node) -> None:
    """Have the unquoted values under this node read as booleans and numbers, as YAML would."""
    nodes, resolver = [root], yaml.resolver.Resolver()
    for node in nodes:
        # YAML aliases can expand a few lines into billions of values, or into an endless loop.
        if len(nodes) > MAX_TYPED_VALUES:
            problem = f"it has over {MAX_TYPED_VALUES:,} values"
            raise yaml.MarkedYAMLError(None, None, problem, root.start_mark)
        match node:
            case yaml.MappingNode():
                nodes += [value for _, value in node.value]
            case yaml.SequenceNode():
                nodes += node.value
            case yaml.ScalarNode(style=None):
                tag = resolver.resolve(yaml.ScalarNode, node.value, (True, False))
                node.tag = tag if tag.endswith((":bool", ":int", ":float")) else node.tag


def read_yaml(path: Path, *, typed: bool = False) -> dict[str, Any]:
    """Return a YAML file's top-level mapping. Unless `typed`, every scalar is text or None."""
    is_pipe = os.access(path, os.R_OK) and path.is_fifo()
    text = (_read_pipe if is_pipe else read_text)(path, needs_trust=True)
    try:
        loader = _TextLoader(text)
        root = loader.get_single_node()
        if root and typed:
            _give_types(root)
        document = root and loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        # PyYAML's full message quotes the line, which may hold an API key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Write each key once, as `key: value`, indented with spaces."
        raise LineError(path, line, str(error.problem), hint) from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise SetupError(f"{path} is not YAML.", "Write each setting as `key: value`.") from None
    if not isinstance(document, dict | None):
        raise SetupError(f"{path} is not a set of keys.", "Write each setting as `key: value`.")
    return document or {}
