"""Writes a file so that every reader sees either all of the old content or all of the new."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file, which becomes `path` unless the block raises.

    With `overwrite=False`, a file that is already there stays, so the first of several writers
    wins. That takes a hard link. AFS allows none across folders, so the draft is beside `path`.
    """
    draft = path.with_name(f".draft-{secrets.token_hex(8)}")
    draft.touch(0o600, exist_ok=False)
    try:
        yield draft
        if overwrite:
            draft.replace(path)
        else:
            with suppress(FileExistsError):
                os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
