"""Makes the folders in which one run of the gateway keeps its workers' sockets and logs."""

import asyncio
import fcntl
import logging
import multiprocessing
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from engines.errors import SetupError
from engines.paths import expand, state_home
from gateway.config.keys import new_secret

log = logging.getLogger(__name__)

KEEP_LOG_DAYS = 30
# The whole path of a Unix socket must fit in 107 bytes, so a longer TMPDIR is not used.
_MAX_BASE_LENGTH = 50


class RunDir:
    """A private folder for the workers' sockets.

    Under `uvicorn --workers N`, the N processes share one folder. The first to lock it is the
    leader, and launches the engines. The others are followers, and use the same sockets.
    """

    def __init__(self) -> None:
        shared = _shared_folder()
        self.is_shared = shared is not None
        self.path = shared or Path(tempfile.mkdtemp(prefix="kvgate-", dir=_base()))
        self._presence = os.open(self.path, os.O_RDONLY)
        # This lock shows that the folder is in use, to the other processes and to systemd-tmpfiles.
        fcntl.flock(self._presence, fcntl.LOCK_SH)
        self._lead = os.open(self.path / "lead", os.O_CREAT | os.O_RDWR, 0o600)
        self._following = os.open(self.path / "following", os.O_CREAT | os.O_RDWR, 0o600)
        self.leads = _try_lock(self._lead)
        if not self.leads:
            fcntl.flock(self._following, fcntl.LOCK_SH)
        self.generated_key = self._shared_key()

    def _shared_key(self) -> str:
        """Generate an API key, or read the one that another process of this run has generated."""
        with tempfile.NamedTemporaryFile("w", dir=self.path) as draft, suppress(FileExistsError):
            print(new_secret(), end="", file=draft, flush=True)
            os.link(draft.name, self.path / "key")
        return (self.path / "key").read_text()

    async def wait_for_followers(self, seconds: float) -> None:
        """If this process launched the engines, wait for the others that use them to exit."""
        deadline = time.monotonic() + seconds
        while self.leads and not _try_lock(self._following) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    def close(self) -> None:
        """Leave the folder, and remove it if no other process of the run is left."""
        if _try_lock(self._presence):
            shutil.rmtree(self.path, ignore_errors=True)
        for descriptor in (self._following, self._lead, self._presence):
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _base() -> str:
    base = tempfile.gettempdir()
    return base if len(os.fsencode(base)) <= _MAX_BASE_LENGTH else "/tmp"


def _shared_folder() -> Path | None:
    """Return the folder that an ASGI server's processes share, or None for a lone process."""
    forked_by_gunicorn = os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn")
    if not (multiprocessing.parent_process() or forked_by_gunicorn):
        return None
    parent = psutil.Process(os.getppid())
    path = Path(_base(), f"kvgate-{os.getuid()}-{parent.pid}-{parent.create_time():.0f}")
    path.mkdir(0o700, exist_ok=True)
    # The folder's name can be guessed, so another user may have made the folder first.
    status = path.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise SetupError(f"{path} is not private to you.", "Set TMPDIR to a folder of your own.")
    return path


def new_log_folder(chosen: Path | None) -> Path:
    """Make this run's log folder, inside the `--log-dir` or else in kvgate's state folder."""
    root = expand(chosen) if chosen else state_home() / "logs"
    try:
        root.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root))
    except OSError as error:
        if chosen:
            cause = f"log_dir: can't write in {root}: {error.strerror}."
            raise SetupError(cause, "Choose another folder.") from None
        log.warning("Can't write logs in %s: %s", root, error.strerror)
        return Path(tempfile.mkdtemp(prefix="kvgate-logs-"))
    if not chosen:
        _remove_old_logs(root)
    return folder.absolute()


def _remove_old_logs(root: Path) -> None:
    cutoff = time.time() - KEEP_LOG_DAYS * 86400
    for folder in root.iterdir():
        with suppress(OSError):
            if all(path.stat().st_mtime < cutoff for path in (folder, *folder.iterdir())):
                shutil.rmtree(folder)
