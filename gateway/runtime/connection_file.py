"""The files in which a running gateway leaves its address and key."""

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
    return state_home() / "running" / socket.gethostname()  # a home may be shared between hosts


class ConnectionFile:
    """Only this user can read them."""

    def __init__(self, local_url: str, url: str, settings: Settings) -> None:
        extra, certificate, config = (
            settings.connection_file,
            settings.ssl_certfile,
            settings.config,
        )
        self.paths = [*([expand(extra)] if extra else []), folder() / f"{os.getpid()}.json"]
        self._record = {
            "format": FORMAT,
            "url": url,
            "local_url": local_url,
            "started": psutil.Process().create_time(),
            "certificate": str(certificate.absolute()) if certificate else None,
            "config": str(expand(config).resolve()) if config else None,
        }
        self._written: set[Path] = set()

    def post(self, key: str | None) -> None:
        for path in self.paths:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
                    json.dump(self._record | {"key": key}, draft, indent=2)
                Path(draft.name).replace(path)
                self._written.add(path)
            except OSError as error:
                if path is not self.paths[-1]:
                    cause = f"connection_file: can't write {path}: {error.strerror}."
                    raise SetupError(cause, "Choose another place.") from None
                log.warning(
                    "Other commands will need --url: can't write %s: %s", path, error.strerror
                )

    def close(self) -> None:
        for path in self._written:
            with suppress(OSError):
                path.unlink()


def running_gateways() -> Iterator[dict[str, Any]]:
    """The records of this user's gateways on this host."""
    for path in sorted(folder().glob("*.json")):
        with suppress(OSError, ValueError, LookupError):
            record, pid = json.loads(path.read_text()), int(path.stem)
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                same = abs(process.create_time() - record["started"]) < 2
                if same and process.status() != psutil.STATUS_ZOMBIE:
                    yield record
                    continue
            path.unlink()  # a killed gateway left it
