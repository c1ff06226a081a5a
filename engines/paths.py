"""Paths as users write them, and the folders that kvgate has in their home."""

import os
from pathlib import Path


def expand(path: str | Path) -> Path:
    """Unlike Path.expanduser, this leaves `~typo` alone, so that the error can name it."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_home() -> Path:
    return expand(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kvgate"


def state_home() -> Path:
    return expand(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "kvgate"
