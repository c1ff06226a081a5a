"""Named keys, and how one is added to a config file without disturbing the rest of it."""

import hashlib
import secrets
import shutil
import tempfile
import textwrap
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field

from engines.errors import SetupError
from gateway.config.field_types import Listed
from gateway.config.files import read_text
from gateway.config.yaml_file import read_config


class NamedKey(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$")
    hash: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    role: Literal["inference", "admin"] = "inference"
    models: Listed[str] = []  # none means all
    max_concurrent: int | None = Field(None, ge=1, le=100_000)
    requests_per_minute: int | None = Field(None, ge=1, le=100_000)


def new_secret() -> str:
    return f"kvg-{secrets.token_urlsafe(24)}"


def fingerprint_of(secret: bytes) -> str:
    """A key has 192 random bits, so it needs neither salt nor a slow hash."""
    return f"sha256:{hashlib.sha256(secret).hexdigest()}"


def as_yaml(key: NamedKey) -> str:
    return yaml.safe_dump([key.model_dump(exclude_defaults=True)], sort_keys=False)


def add_to_file(key: NamedKey, path: Path) -> None:
    path = path.resolve()
    before = read_config(path) if path.exists() else {}
    known = before.get("keys", [])
    if any(isinstance(other, dict) and other.get("name") == key.name for other in known):
        raise SetupError(
            f"{path} has a key named {key.name}.", "Remove it, or choose another name."
        )
    text = _with_entry(read_text(path) if path.exists() else "", as_yaml(key))
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch(0o600)
            draft.write_text(text, encoding="utf-8")
            if not _holds(draft, before):
                raise SetupError(f"Can't find a place for the key in {path}.", "Use --print.")
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise SetupError(f"Can't write {path}: {error.strerror}.", "Use --print.") from None


def _with_entry(text: str, entry: str) -> str:
    root, lines = yaml.compose(text, yaml.SafeLoader), text.rstrip("\n").split("\n") if text else []
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    for name, value in pairs:
        if name.value == "keys":
            is_block = isinstance(value, yaml.SequenceNode) and not value.flow_style
            indent, line = value.start_mark.column if is_block else 2, name.start_mark.line
            lines[line] = lines[line].replace("[]", "", 1).rstrip()
            lines.insert(line + 1, textwrap.indent(entry, " " * indent).rstrip())
            break
    else:
        lines += ["keys:", textwrap.indent(entry, "  ").rstrip()]
    return "\n".join(lines) + "\n"


def _holds(draft: Path, before: dict[str, object]) -> bool:
    """Whether it says all that the old file did, and one key more."""
    try:
        after = read_config(draft)
    except SetupError:
        return False
    return {**after, "keys": after.get("keys", [None])[1:]} == {"keys": [], **before}
