"""Adds a named key to a config file, and keeps the file's comments and layout."""

import shutil
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import yaml

from engines.errors import SetupError
from gateway.config.files import read_text
from gateway.config.keys import NamedKey
from gateway.config.yaml_file import read_config


def as_yaml(key: NamedKey) -> str:
    """Return the key as one entry of the config file's `keys` list."""
    return yaml.safe_dump([key.model_dump(mode="json", exclude_defaults=True)], sort_keys=False)


def add_to_file(key: NamedKey, path: Path) -> None:
    """Add the key to the file, or create the file. After an error, the file is unchanged."""
    path = path.resolve()
    before = read_config(path) if path.exists() else {}
    known = before.get("keys", [])
    if any(isinstance(other, dict) and other.get("name") == key.name for other in known):
        raise SetupError(
            f"{path} has a key named {key.name}.", "Remove it, or choose another name."
        )
    text = _insert_entry(read_text(path) if path.exists() else "", as_yaml(key))
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch(0o600)
            draft.write_text(text, encoding="utf-8")
            if not _adds_only_one_key(draft, before):
                raise SetupError(f"Can't find a place for the key in {path}.", "Use --print.")
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise SetupError(f"Can't write {path}: {error.strerror}.", "Use --print.") from None


def _insert_entry(text: str, entry: str) -> str:
    """Return the file's text with `entry` at the top of its `keys` list."""
    root = yaml.compose(text, yaml.SafeLoader)
    lines = text.rstrip("\n").split("\n") if text else []
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    for name, value in pairs:
        if name.value == "keys":
            is_block = isinstance(value, yaml.SequenceNode) and not value.flow_style
            indent = value.start_mark.column if is_block else 2
            line = name.start_mark.line
            lines[line] = lines[line].replace("[]", "", 1).rstrip()
            lines.insert(line + 1, textwrap.indent(entry, " " * indent).rstrip())
            break
    else:
        lines += ["keys:", textwrap.indent(entry, "  ").rstrip()]
    return "\n".join(lines) + "\n"


def _adds_only_one_key(draft: Path, before: dict[str, Any]) -> bool:
    """Return whether the edited config file holds the old settings plus one named key."""
    try:
        after = read_config(draft)
    except SetupError:
        return False
    return {**after, "keys": after.get("keys", [None])[1:]} == {"keys": [], **before}
