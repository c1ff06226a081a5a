"""Writes a running gateway's address and key to files, from which local commands find it."""

import asyncio
import json
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from engines.errors import SetupError
from engines.paths import expand, state_home
from gateway.config import Settings

log = logging.getLogger(__name__)

FORMAT = 1


def folder() -> Path:
    # Hosts of a cluster share a home folder, so each host gets a subfolder.
    return state_home() / "running" / socket.gethostname()


class ConnectionFile:
    """Publishes the gateway's address and key in the state folder, and at `--connection-file`."""

    def __init__(self, local_url: str, url: str, settings: Settings) -> None:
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
        """Return the connection file's path to show to the user."""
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
        except OSError as error:
            problem = f"can't write {self._own_path}: {error.strerror}"
            log.warning("Other commands will need --url: %s", problem)

    async def aclose(self) -> None:
        for path in list(self._written):
            with suppress(OSError):
                await asyncio.to_thread(path.unlink)

    def _write(self, path: Path, key: str | None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # NamedTemporaryFile keeps the key private to its owner. The rename is atomic, so no reader
        # sees a partial file.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(self._record | {"key": key}, draft, indent=2)
        Path(draft.name).replace(path)
        self._written.add(path)


def running_gateways() -> Iterator[dict[str, Any]]:
    """Yield the records of this user's gateways on this host, and delete those of killed ones."""
    for path in sorted(folder().glob("*.json")):
        with suppress(OSError, ValueError, LookupError):
            record = json.loads(path.read_text())
            if _is_running(int(path.stem), record["started"]):
                yield record | {"pid": int(path.stem)}
            else:
                path.unlink()


def _is_running(pid: int, started: float) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        # Process ids are reused, so the start time must match too.
        is_same = abs(process.create_time() - started) < 2
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False
