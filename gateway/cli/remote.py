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
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import psutil
import typer

from engines.errors import SetupError
from engines.paths import state_home
from gateway.config import load_env_file

log = logging.getLogger(__name__)

FORMAT = 1
CALL_SECONDS = 3600

UrlOption = Annotated[
    str | None, typer.Option(help="The gateway. Default: the one that you run on this machine.")
]


def _folder() -> Path:
    return state_home() / "running" / socket.gethostname()  # a home may be shared between hosts


@contextmanager
def advertised(url: str, key: str | None, certificate: Path | None) -> Iterator[None]:
    """Leave the address and key in a file that only this user can read."""
    path, started = _folder() / f"{os.getpid()}.json", psutil.Process().create_time()
    record = {"format": FORMAT, "url": url, "key": key, "started": started}
    record["certificate"] = str(certificate.absolute()) if certificate else None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(record, draft)
        Path(draft.name).replace(path)
    except OSError as error:
        log.warning("Other commands will need --url: can't write %s: %s", path, error.strerror)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


@dataclass(frozen=True)
class Remote:
    url: str
    key: str | None = field(repr=False)
    certificate: str | None = None

    @classmethod
    def find(cls, url: str | None) -> "Remote":
        local = list(_running())
        if url:
            url = url.rstrip("/").removesuffix("/v1")
            load_env_file()
            key = os.environ.get("KVGATE_API_KEY") or os.environ.get("VLLM_API_KEY")
            return next((remote for remote in local if remote.url == url), cls(url, key))
        if len(local) == 1:
            return local[0]
        urls = ", ".join(remote.url for remote in local)
        cause = f"You run several gateways here: {urls}." if local else "You run no gateway here."
        raise SetupError(cause, "Name one with --url.")

    def call(self, method: str, path: str, **query: object) -> Any:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            request = urllib.request.Request(
                f"{self.url}{path}?{given}", None, headers, method=method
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
                    yield Remote(record["url"], record["key"], record["certificate"])
                    continue
            path.unlink()  # a killed gateway left it


def _message(error: urllib.error.HTTPError) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return "".join(filter(str.isprintable, json.load(error)["error"]["message"]))
    return f"The gateway answers {error.code}."
