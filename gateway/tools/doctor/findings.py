"""Defines what the doctor's checks share: a finding that is only a note, and a disk check."""

import os
import shutil
from pathlib import Path

from engines.errors import SetupError
from engines.host.resources import GIB
from engines.paths import expand


class Note(SetupError):
    """A finding that the user should know about, but that does not prevent a start."""


def require_room(folder: Path, needed_bytes: int, hint: str) -> int:
    """Return a folder's free bytes, or raise a SetupError if it is read-only or too full."""
    folder = expand(folder).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise SetupError(f"You can't write in {existing}.", hint)
    free_bytes = shutil.disk_usage(existing).free
    if free_bytes < needed_bytes:
        raise SetupError(
            f"{folder} has {free_bytes / GIB:.1f} GiB free, and needs {needed_bytes / GIB:.1f}.",
            hint,
        )
    return free_bytes
