"""Expands paths that users write, and names kvgate's cache, state and data folders."""

import os
from pathlib import Path

# Launched engines and cache servers import kvgate's plugins from here.
PLUGIN_FOLDER = Path(__file__).parent / "cache" / "plugin"


def expand(path: str | Path) -> Path:
    """Expand a leading `~`. An unknown `~user` is kept, so that a later error can name it."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_home() -> Path:
    return expand(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kvgate"


def state_home() -> Path:
    return expand(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "kvgate"


def data_home() -> Path:
    return expand(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "kvgate"
