"""What the checks have in common."""

import os
import shutil
from pathlib import Path

from engines.errors import SetupError
from engines.host.resources import GIB
from engines.paths import expand


class Doubt(SetupError):
    """Worth knowing, but no reason not to start."""


def require_room(folder: Path, needed: int, hint: str) -> int:
    folder = expand(folder).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise SetupError(f"You can't write in {existing}.", hint)
    if (free := shutil.disk_usage(existing).free) < needed:
        raise SetupError(
            f"{folder} has {free / GIB:.1f} GiB free, and needs {needed / GIB:.1f}.", hint
        )
    return free
