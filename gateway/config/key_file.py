"""Lists, adds and removes the named keys in a config file, and keeps its comments and layout."""

import fcntl
import os
import re
import shutil
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from pydantic import TypeAdapter, ValidationError

from engines.errors import SetupError
from engines.trust import require_trusted
from gateway.config.files import read_text
from gateway.config.keys import NamedKey
from gateway.config.settings import Settings
from gateway.config.vllm_file import vllm_only_keys
from gateway.config.yaml_file import read_config


def as_yaml(key: NamedKey) -> str:
    """Return the key as one entry of the config file's `keys` list."""
    return yaml.safe_dump([key.model_dump(mode="json", exclude_defaults=True)], sort_keys=False)


def keys_in(path: Path) -> list[NamedKey]:
    try:
        return TypeAdapter(list[NamedKey]).validate_python(_entries(read_config(path), path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise SetupError(f"{path}: keys.{place} is not valid.", f"{first['msg']}.") from None


def hashes_in(path: Path) -> set[str]:
    """Return the keys' hashes, even if some other setting in the file is wrong."""
    entries = _entries(read_config(path), path)
    return {str(entry.get("hash")) for entry in entries if isinstance(entry, dict)}


def add_to_file(key: NamedKey, path: Path) -> None:
    """Add the key to the file, or create the file. After an error, the file is unchanged."""
    path, hint = path.resolve(), "Use --print."
    with _editing(path, hint):
        before = read_config(path) if path.exists() else {}
        if vllm_only_keys(before, Settings.model_fields):
            cause = f"{path} has vLLM's own settings, and such a file can't hold keys."
            raise SetupError(cause, "Move them under engine_args in a kvgate.yaml.")
        known = _entries(before, path)
        if any(_is_named(other, key.name) for other in known):
            cause = f"{path} has a key named {key.name}."
            raise SetupError(cause, "Revoke it, or choose another name.")
        text = _insert_entry(read_text(path) if path.exists() else "", as_yaml(key))
        entry = yaml.load(as_yaml(key), yaml.BaseLoader)
        _replace(path, text, before | {"keys": [*entry, *known]}, hint)


def remove_from_file(name: str, path: Path) -> BinaryIO:
    """Remove the key, and return the file's old version, open. After an error, it is unchanged."""
    path, hint = path.resolve(), f"Delete the entry of {name} by hand, and run `kvgate reload`."
    with _editing(path, hint), ExitStack() as stack:
        before = read_config(path)
        known = _entries(before, path)
        places = [index for index, entry in enumerate(known) if _is_named(entry, name)]
        if not places:
            raise SetupError(f"{path} has no key named {name!a}.", "See `kvgate key list`.")
        text = read_text(path)
        for index in reversed(places):
            text = _without_entry(text, index)
        others = [entry for entry in known if not _is_named(entry, name)]
        # NFS gives an exclusive lock only on a file that is open for writing.
        old_version = stack.enter_context(path.open("r+b" if os.access(path, os.W_OK) else "rb"))
        _replace(path, text, before | {"keys": others}, hint)
        stack.pop_all()
        return old_version


def _entries(settings: dict[str, Any], path: Path) -> list[Any]:
    if not isinstance(entries := settings.get("keys", []), list):
        raise SetupError(f"{path}: keys is not a list.", "Begin each key's entry with a dash.")
    return entries


def _is_named(entry: object, name: str) -> bool:
    return isinstance(entry, dict) and entry.get("name") == name


@contextmanager
def _editing(path: Path, hint: str) -> Iterator[None]:
    """Keep other commands from editing the file, or one's change could undo another's."""
    try:
        with ExitStack() as stack:
            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            # Some network file systems can't lock a folder.
            with suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise SetupError(f"Can't write {path}: {error.strerror}.", hint) from None


def _replace(path: Path, text: str, expected: dict[str, Any], hint: str) -> None:
    """Give the file this text, if that reads as the `expected` settings."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        draft.write_text(text, encoding="utf-8")
        require_trusted(draft)
        found: dict[str, Any] = {}
        with suppress(SetupError):
            found = {"keys": []} | read_config(draft)
        if found != expected:
            raise SetupError(f"Can't edit the keys in {path} without harming the rest.", hint)
        if path.exists():
            shutil.copymode(path, draft)
            # A service's user must still be able to read a file that root has edited.
            with suppress(PermissionError):
                os.chown(draft, (status := path.stat()).st_uid, status.st_gid)
        draft.replace(path)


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


def _without_entry(text: str, index: int) -> str:
    """Return the file's text without one entry of its `keys` list. Comments around it stay."""
    root = yaml.compose(text, yaml.SafeLoader)
    pairs = root.value if root else []
    keys = next((value for name, value in pairs if name.value == "keys"), None)
    if keys is None:
        return text
    entry = keys.value[index]
    start, end = entry.start_mark.index, _end_of(entry)
    if keys.flow_style:
        return text[:start] + re.sub(r"^\s*,\s*", "", text[end:])
    dash = [*re.finditer(r"(?m)^ *-(?=\s)", text[:start])][-1]
    return text[: dash.start()] + text[end:].partition("\n")[2]


def _end_of(node: yaml.Node) -> int:
    """PyYAML's own end of a block is after the comments that belong to the next one."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end_of(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.index)
