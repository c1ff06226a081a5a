"""Makes the folders in which one run of the gateway keeps its workers' sockets and logs."""

import fcntl
import logging
import os
import shutil
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from engines.atomic import replacing
from engines.errors import SetupError
from engines.paths import expand, state_home
from engines.trust import UntrustedPath, make_private_folder, require_trusted
from gateway.config.keys import new_secret

log = logging.getLogger(__name__)

KEEP_LOG_DAYS = 30
# The whole path of a Unix socket must fit in 107 bytes, so a longer TMPDIR is not used.
_MAX_BASE_LENGTH = 50


class RunDir:
    """A private folder for the workers' sockets, and for the copies of their LoRA adapters."""

    def __init__(self, shared_key_file: Path | None = None) -> None:
        """Under `uvicorn --workers`, all processes read their API key from `shared_key_file`."""
        base = tempfile.gettempdir()
        if len(os.fsencode(base)) > _MAX_BASE_LENGTH:
            base = "/tmp"
        self.path = _new_private_folder(Path(base), "kvgate-")
        # This lock shows that the folder is in use, to later gateways and to systemd-tmpfiles.
        self._presence = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._presence, fcntl.LOCK_SH)
        # Gateways delete the unlocked folders of killed ones. On a network disk, another host's
        # lock may not show, so each folder is marked with its host.
        marker = f"run-on-{socket.gethostname()}"
        (self.path / marker).touch()
        _remove_abandoned_run_folders(self.path.parent, marker)
        self.key_file = shared_key_file or self.path / "key"
        self.generated_key = generated_key_in(self.key_file)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._presence)


def generated_key_in(path: Path) -> str:
    """Generate an API key, or read the one that another process has written first."""
    with replacing(path, overwrite=False) as draft:
        draft.write_text(new_secret())
    return path.read_text()


def _new_private_folder(parent: Path, prefix: str) -> Path:
    """Make a temporary folder. Raise UntrustedPath if another user could replace it."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        require_trusted(folder)
    except UntrustedPath:
        folder.rmdir()
        raise
    return folder


def _remove_abandoned_run_folders(base: Path, marker: str) -> None:
    """Remove what this user's gateways have left behind when they were killed."""
    for folder in base.glob("kvgate-????????"):
        with suppress(OSError), ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.getuid() and (folder / marker).exists():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def new_log_folder(chosen: Path | None) -> Path:
    """Make this run's log folder, inside the `--log-dir` or else in kvgate's state folder."""
    root = expand(chosen) if chosen else state_home() / "logs"
    try:
        if not root.is_dir():
            make_private_folder(root)
        folder = _new_private_folder(root, time.strftime("%Y%m%d-%H%M%S-"))
    except OSError as error:
        if chosen:
            cause = f"log_dir: can't write in {root}: {error.strerror}."
            raise SetupError(cause, "Choose another folder.") from None
        log.warning("Can't write logs in %s: %s", root, error.strerror)
        return _new_private_folder(Path(tempfile.gettempdir()), "kvgate-logs-")
    if not chosen:
        _remove_old_logs(root)
    return folder.absolute()


def _remove_old_logs(root: Path) -> None:
    cutoff = time.time() - KEEP_LOG_DAYS * 86400
    for folder in root.iterdir():
        with suppress(OSError):
            if all(path.stat().st_mtime < cutoff for path in (folder, *folder.iterdir())):
                shutil.rmtree(folder)
