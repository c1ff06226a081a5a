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
from collections.abc import Iterator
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
    leader, and launches the engines. The others are followers, and use the same sockets. If the
    leader exits, `Succession` has a follower take its place.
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
        # A process that is willing to lead keeps this file locked. The names sort by age.
        self._candidate_path = self.path / f"candidate-{time.monotonic_ns():020}"
        self._candidacy = os.open(self._candidate_path, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(self._candidacy, fcntl.LOCK_EX)
        self.generated_key = self._shared_key()

    def try_to_lead(self) -> None:
        """Become the leader, if there is none and no newer process is willing to lead.

        A rolling restart ends every old process, so with an old one the engines would start twice.
        """
        newer = (path for path in self._candidate_paths() if path > self._candidate_path)
        if not any(map(_is_locked, newer)) and _try_lock(self._lead):
            self.set_following(False)
            self.leads = True

    def refuse_to_lead(self) -> None:
        self._candidate_path.unlink(missing_ok=True)

    def has_leader_or_candidate(self) -> bool:
        return any(map(_is_locked, [*self._candidate_paths(), self.path / "lead"]))

    def set_following(self, is_following: bool) -> None:
        """Say whether this process is using the engines, so that the leader must not stop them."""
        fcntl.flock(self._following, fcntl.LOCK_SH if is_following else fcntl.LOCK_UN)

    def _candidate_paths(self) -> Iterator[Path]:
        return self.path.glob("candidate-*")

    def _shared_key(self) -> str:
        """Generate an API key, or read the one that another process of this run has generated."""
        with tempfile.NamedTemporaryFile("w", dir=self.path) as draft, suppress(FileExistsError):
            print(new_secret(), end="", file=draft, flush=True)
            os.link(draft.name, self.path / "key")
        return (self.path / "key").read_text()

    async def wait_for_followers(self, seconds: float) -> None:
        """If this process launched the engines, wait until no other is using them."""
        deadline = time.monotonic() + seconds
        while self.leads and not _try_lock(self._following) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self.set_following(False)

    def close(self) -> None:
        """Leave the folder, and remove it if no other process of the run is left."""
        self.refuse_to_lead()
        if _try_lock(self._presence):
            shutil.rmtree(self.path, ignore_errors=True)
        for descriptor in (self._candidacy, self._following, self._lead, self._presence):
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open() as file:
        return not _try_lock(file.fileno())
    return False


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
