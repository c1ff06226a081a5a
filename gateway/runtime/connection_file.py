"""Writes a running gateway's address and key to files, from which local commands find it."""

import asyncio
import json
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from engines.atomic import replacing
from engines.errors import SetupError
from engines.paths import expand, state_home
from engines.trust import UntrustedPath, make_private_folder, require_trusted

# Commands such as `kvgate status` import this module, and start sooner without pydantic.
if TYPE_CHECKING:
    from gateway.config import Settings

log = logging.getLogger(__name__)

FORMAT = 1


def folder() -> Path:
    # Hosts of a cluster share a home folder, so each host gets a subfolder.
    return state_home() / "running" / socket.gethostname()


class ConnectionFile:
    """Publishes the gateway's address and key in the state folder, and at `--connection-file`."""

    def __init__(self, local_url: str, url: str, settings: "Settings") -> None:
        self.local_url = local_url
        self._own_path = folder() / f"{os.getpid()}.json"
        self._users_path = expand(settings.connection_file) if settings.connection_file else None
        certificate, config = settings.ssl_certfile, settings.config
        self._record = {
            "format": FORMAT,
            "url": url,
            "local_url": local_url,
            "started": psutil.Process().create_time(),
            "certificate": str(certificate.absolute()) if certificate else None,
            "config": str(expand(config).resolve()) if config else None,
        }
        self._written: set[Path] = set()

    @property
    def path(self) -> Path:
        return self._users_path or self._own_path

    async def write(self, key: str | None) -> None:
        if self._users_path:
            try:
                await asyncio.to_thread(self._write, self._users_path, key)
            except OSError as error:
                cause = f"connection_file: can't write {self._users_path}: {error.strerror}."
                raise SetupError(cause, "Choose another place.") from None
        try:
            await asyncio.to_thread(self._write, self._own_path, key)
        except (OSError, UntrustedPath) as error:
            log.warning("Other commands will need --url and a key: %s", error)
            # Fall back on a temporary file, which may be the user's only way to get the key.
            self._own_path = Path(tempfile.gettempdir(), f"kvgate-{secrets.token_hex(8)}.json")
            with suppress(OSError, UntrustedPath):
                await asyncio.to_thread(self._write, self._own_path, key)

    async def aclose(self) -> None:
        for path in list(self._written):
            with suppress(OSError):
                await asyncio.to_thread(path.unlink)

    def _write(self, path: Path, key: str | None) -> None:
        from gateway.config.keys import inference_key_of

        if path.parent == folder():
            make_private_folder(path.parent)
        else:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        keys = {"key": key, "inference_key": key and inference_key_of(key)}
        with replacing(path) as draft:
            draft.write_text(json.dumps(self._record | keys, indent=2))
        self._written.add(path)
        require_trusted(path)


def running_gateways() -> Iterator[dict[str, Any]]:
    """Yield the records of this user's gateways on this host, and delete those of killed ones."""
    require_trusted(folder())
    for path in sorted(folder().glob("*.json")):
        with suppress(OSError, ValueError, LookupError):
            record = _read(path)
            if _is_running(int(path.stem), record["started"]):
                yield record | {"pid": int(path.stem)}
            else:
                path.unlink()


def files_of_gateways_that_read(config: Path) -> Iterator[Path]:
    """Yield the connection files that name this config, on any host with this home folder."""
    here = (folder() / f"{record['pid']}.json" for record in running_gateways())
    elsewhere = (path for path in folder().parent.glob("*/*.json") if path.parent != folder())
    for path in (*here, *elsewhere):
        with suppress(OSError, ValueError, LookupError):
            if _read(path)["config"] == str(config.resolve()):
                yield path


def _read(path: Path) -> dict[str, Any]:
    """Refuse a file that another user could have written, since it says where keys are sent."""
    with path.open("rb") as file:
        require_trusted(path, file.fileno())
        return dict(json.load(file))


def _is_running(pid: int, started: float) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        # Process ids are reused, so the start time must match too.
        is_same = abs(process.create_time() - started) < 2
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False
