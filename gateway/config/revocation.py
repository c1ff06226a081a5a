"""Makes a key's removal from the config file take effect in every gateway that reads the file.

A gateway may run on another host or as another user, so the file is all that `kvgate key revoke`
shares with it. Each gateway watches the file, and holds a shared lock on the version that it has
applied. An edit replaces the file, and has taken effect once nobody holds the old version.
"""

import asyncio
import fcntl
import logging
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from engines.errors import SetupError
from gateway.config.key_file import hashes_in, remove_from_file
from gateway.config.live import LiveSettings

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.25
# By then, every gateway has noticed a new version of the file.
NOTICE_SECONDS = 6 * WATCH_SECONDS
# An NFS client may go on seeing a replaced file for a minute.
CONFIRM_SECONDS = 70

# A file's inode, and the time of its last change.
_Version = tuple[int, int]


async def follow_revocations(settings: LiveSettings, path: Path) -> None:
    """Refuse each key that is no longer in the file. All other changes wait for a reload."""
    applied: _Version | None = None
    seen: _Version | None = None
    with ExitStack() as held:
        while True:
            # An editor may empty the file before it writes, so a version must last to count.
            before, seen = seen, await asyncio.to_thread(_version_of, path)
            if seen and seen != applied and (before == seen or not applied):
                with suppress(OSError, SetupError), ExitStack() as stack:
                    stack.enter_context(await asyncio.to_thread(_open_locked, path))
                    hashes = await asyncio.to_thread(hashes_in, path)
                    if await asyncio.to_thread(_version_of, path) == seen:
                        for name in settings.keep_keys(hashes):
                            log.info("The key %s is no longer in %s, and is refused", name, path)
                        await asyncio.to_thread(held.close)
                        held.push(stack.pop_all())
                        applied = seen
            await asyncio.sleep(WATCH_SECONDS)


class Revocation:
    """Removes a key from the file, and can then wait for the gateways to refuse it."""

    def __init__(self, name: str, path: Path) -> None:
        self._path = path
        self._old_version = remove_from_file(name, path)

    def confirm(self) -> bool:
        """Wait until no gateway takes the key. Return whether any was found to read the file."""
        with self._old_version as old:
            was_held = _is_held(old)
            # A gateway may still hold an even older version, if this one is only a moment old.
            if time.time() - os.fstat(old.fileno()).st_mtime < NOTICE_SECONDS:
                time.sleep(NOTICE_SECONDS)
            deadline = time.monotonic() + CONFIRM_SECONDS
            while _is_held(old):
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"A gateway that reads {self._path} still takes the key.",
                        "Run `kvgate reload` on its host, which says why, or restart it.",
                    )
                time.sleep(WATCH_SECONDS / 4)
        with suppress(OSError), self._path.open("r+b") as new:
            return was_held or _is_held(new)
        return was_held


def _version_of(path: Path) -> _Version | None:
    """A config that came through a pipe has no versions."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return status.st_ino, status.st_ctime_ns
    return None


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("rb")
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise
    except OSError:
        pass  # On a file system with no locks, keys are still revoked, only without a receipt.
    return file


def _is_held(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except OSError as error:
        raise SetupError(
            f"No gateway can confirm that, since {file.name} can't be locked: {error.strerror}.",
            "Run `kvgate reload` on each gateway's host.",
        ) from None
    return False
