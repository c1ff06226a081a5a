"""Makes a revocation take effect in every gateway that reads the same config file.

A gateway may run on another host or as another user, so `kvgate key revoke` can reach it only
through files. Each gateway polls the config file and the key store, and holds a shared lock on the
store that it last read. A revocation replaces the store, and waits until the old file is unlocked.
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
from gateway.config.key_file import KeyFile
from gateway.config.live import LiveSettings

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.25
# Within this time, every gateway notices a new version of the files.
NOTICE_SECONDS = 6 * WATCH_SECONDS
# An NFS client may go on seeing a replaced file for a minute.
CONFIRM_SECONDS = 70


async def follow_revocations(settings: LiveSettings, config: Path) -> None:
    """Watch the files, and stop accepting any key that leaves them. Other edits need a reload."""
    applied: object = None
    seen: object = None
    with ExitStack() as held:
        while True:
            # An editor may empty a file before it writes, so a change must be seen twice to count.
            before, seen = seen, await asyncio.to_thread(_version_of, config)
            if seen and seen != applied and (before == seen or not applied):
                with suppress(OSError, SetupError), ExitStack() as locked:
                    hashes = await asyncio.to_thread(_lock_and_read, config, locked)
                    if await asyncio.to_thread(_version_of, config) == seen:
                        for name in settings.keep_keys(hashes):
                            log.info("The key %s is no longer in %s, and is refused", name, config)
                        await asyncio.to_thread(held.close)
                        held.push(locked.pop_all())
                        applied = seen
            await asyncio.sleep(WATCH_SECONDS)


def confirm_revocation(file: KeyFile, old_version: BinaryIO) -> bool:
    """Wait until no gateway locks the old key store. Return False if none was using the store."""
    was_held = _is_held(old_version)
    # If the old file was itself written just now, a gateway may not have locked it yet.
    if time.time() - os.fstat(old_version.fileno()).st_mtime < NOTICE_SECONDS:
        time.sleep(NOTICE_SECONDS)
    deadline = time.monotonic() + CONFIRM_SECONDS
    while _is_held(old_version):
        if time.monotonic() > deadline:
            cause = f"A gateway that reads {file.config} still takes the key."
            raise SetupError(cause, "Run `kvgate reload` on its host to see why, or restart it.")
        time.sleep(WATCH_SECONDS / 4)
    with suppress(OSError), file.path.open("r+b") as new_version:
        return was_held or _is_held(new_version)
    return was_held


def _version_of(config: Path) -> list[tuple[int, int]] | None:
    """Return the inode and ctime of the config file and of the key store, or None for a pipe."""
    with suppress(OSError):
        if config.is_file():
            statuses = config.stat(), KeyFile(config).latest.stat()
            return [(status.st_ino, status.st_ctime_ns) for status in statuses]
    return None


def _lock_and_read(config: Path, locked: ExitStack) -> set[str]:
    file = KeyFile(config)
    version = locked.enter_context(file.latest.open("rb"))
    try:
        fcntl.flock(version, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass  # On a file system with no locks, keys are still revoked, but nobody can confirm it.
    return file.hashes()


def _is_held(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except OSError as error:
        cause = f"No gateway can confirm that, since {file.name} can't be locked: {error.strerror}."
        raise SetupError(cause, "Run `kvgate reload` on each gateway's host.") from None
    return False
