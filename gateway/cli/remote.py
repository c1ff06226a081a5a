"""How commands find and call a running gateway."""

import json
import logging
import os
import socket
import ssl
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import psutil
import typer

from engines.errors import SetupError
from engines.paths import expand, state_home
from gateway.config import load_env_file

log = logging.getLogger(__name__)

FORMAT = 1
CALL_SECONDS = 3600

UrlOption = Annotated[
    str | None, typer.Option(help="The gateway. Default: the one that you run on this machine.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _folder() -> Path:
    return state_home() / "running" / socket.gethostname()  # a home may be shared between hosts


class Advert:
    """The gateway's address and key, in files that only this user can read."""

    def __init__(
        self, local_url: str, url: str, certificate: Path | None, extra: Path | None
    ) -> None:
        self.paths = [*([expand(extra)] if extra else []), _folder() / f"{os.getpid()}.json"]
        self._record = {
            "format": FORMAT,
            "url": url,
            "local_url": local_url,
            "started": psutil.Process().create_time(),
            "certificate": str(certificate.absolute()) if certificate else None,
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


@dataclass(frozen=True)
class Remote:
    url: str
    key: str | None = field(repr=False)
    certificate: str | None = None

    @classmethod
    def find(cls, url: str | None, *first_variables: str) -> "Remote":
        local = list(_running())
        if url:
            url = url.rstrip("/").removesuffix("/v1")
            load_env_file()
            variables = (*first_variables, "KVGATE_API_KEY", "VLLM_API_KEY")
            key = next(filter(None, map(os.environ.get, variables)), None)
            return next((remote for remote in local if remote.url == url), cls(url, key))
        if len(local) == 1:
            return local[0]
        urls = ", ".join(remote.url for remote in local)
        cause = f"You run several gateways here: {urls}." if local else "You run no gateway here."
        raise SetupError(cause, "Name one with --url.")

    def call(self, method: str, path: str, body: bytes | None = None, **query: object) -> Any:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            request = urllib.request.Request(
                f"{self.url}{path}?{given}", body, headers, method=method
            )
            with self._opener().open(request, timeout=CALL_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            mend = "Set KVGATE_API_KEY." if error.code == 401 else ""
            raise SetupError(_message(error), mend) from None
        except (OSError, ValueError, HTTPException) as error:
            cause = f"No gateway answers at {self.url}: {getattr(error, 'reason', error)}."
            raise SetupError(cause, "Give --url as http://HOST:PORT.") from None

    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.certificate)
        if self.certificate:  # our own gateway's, by whatever name it was issued for
            context.check_hostname = False
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    def _opener(self) -> urllib.request.OpenerDirector:
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.tls())
        return urllib.request.build_opener(*handlers)


def _running() -> Iterator[Remote]:
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError, LookupError):
            record, pid = json.loads(path.read_text()), int(path.stem)
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                same = abs(process.create_time() - record["started"]) < 2
                if same and process.status() != psutil.STATUS_ZOMBIE:
                    yield Remote(record["local_url"], record["key"], record["certificate"])
                    continue
            path.unlink()  # a killed gateway left it


def _message(error: urllib.error.HTTPError) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return "".join(filter(str.isprintable, json.load(error)["error"]["message"]))
    return f"The gateway answers {error.code}."
