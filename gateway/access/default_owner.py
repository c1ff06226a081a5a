"""Gives the default key a lasting identity, which owns its files, batches and responses.

A named key is identified by the hash of its first secret. The default key's secret may be replaced,
or generated anew at each start, so the data folder's `owners-v1` records its owner:

    key-DIGEST     a symbolic link to the owner that a key from --api-key has stood for
    slot-NAME-N    locked by the gateway whose generated key stands for this slot's owner
"""

import fcntl
import hashlib
import itertools
from contextlib import ExitStack, suppress
from pathlib import Path

from engines.errors import SetupError
from engines.paths import expand
from engines.trust import make_private_folder
from gateway.config import Settings
from gateway.config.keys import fingerprint_of


class DefaultOwner:
    """Call the constructor and `link` in a thread, since they use the disk."""

    def __init__(self, settings: Settings, generated_key: str) -> None:
        self._folder = settings.data_folder / "owners-v1"
        self._held = ExitStack()
        secrets = [key.get_secret_value() for key in settings.api_key]
        name = _name_of_gateway(settings)
        # This hash identifies the owner, and does not change until the gateway exits.
        self.hash = fingerprint_of((secrets[0] if secrets else f"slot-{name}-0").encode())
        # If the data folder is unusable, `self.hash` keeps that value. /status reports the fault.
        with suppress(OSError, SetupError):
            make_private_folder(self._folder)
            if not secrets:
                self.hash = fingerprint_of(self._take_slot(name, generated_key).name.encode())
            elif linked := [note for note in map(self._note_of, secrets) if note.is_symlink()]:
                self.hash = str(linked[0].readlink())
        self.link(settings)

    def link(self, settings: Settings) -> None:
        """Record that the keys of --api-key belong to this owner, for later starts."""
        for key in settings.api_key:
            with suppress(OSError):
                self._note_of(key.get_secret_value()).symlink_to(self.hash)

    def close(self) -> None:
        self._held.close()

    def _note_of(self, secret: str) -> Path:
        return self._folder / f"key-{_digest(secret)}"

    def _take_slot(self, name: str, generated_key: str) -> Path:
        """Lock a slot file, whose name identifies the owner when the key is generated.

        A restarted gateway gets the slot that it had before. Gateways that run at the same time get
        different slots, unless they share a key, as the processes of `uvicorn --workers` do.
        """
        with (self._folder / "choosing").open("a") as choosing:
            fcntl.flock(choosing, fcntl.LOCK_EX)
            known = sorted(self._folder.glob(f"slot-{name}-*"), key=lambda s: -s.stat().st_mtime_ns)
            own = [slot for slot in known if slot.read_text() == _digest(generated_key)]
            new = (self._folder / f"slot-{name}-{number}" for number in itertools.count(len(known)))
            slot = next(itertools.chain(own, filter(_is_free, known), new))
            slot.write_text(_digest(generated_key))
            fcntl.flock(self._held.enter_context(slot.open()), fcntl.LOCK_SH)
            return slot


def _is_free(slot: Path) -> bool:
    with slot.open("a") as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _name_of_gateway(settings: Settings) -> str:
    """Return a name that survives a restart: a digest of the config's path, or else of the models.

    The URLs of attached engines are left out, since they differ in each Slurm job.
    """
    given = [settings.config] if settings.config else [e.model or "" for e in settings.deployments]
    paths = [expand(each).resolve() if each and expand(each).exists() else each for each in given]
    return _digest(ascii(list(map(str, paths))))


def _digest(text: str) -> str:
    return hashlib.sha256(f"owner:{text}".encode()).hexdigest()[:32]
