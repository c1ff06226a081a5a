"""How commands find and call a running gateway."""

import json
import os
import ssl
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.parse import urlencode

from engines.errors import SetupError
from engines.text import printable
from gateway.config import load_env_file
from gateway.runtime import connection_file

CALL_SECONDS = {"GET": 30, "POST": 3600}  # a POST may wait for a worker to start


@dataclass(frozen=True)
class GatewayClient:
    url: str
    key: str | None = field(repr=False)
    certificate: str | None = None

    @classmethod
    def find(cls, url: str | None, *first_variables: str) -> "GatewayClient":
        local = [
            cls(r["local_url"], r["key"], r["certificate"])
            for r in connection_file.running_gateways()
        ]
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

    @property
    def credentials(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    def call(self, method: str, path: str, body: bytes | None = None, **query: object) -> Any:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        try:
            request = urllib.request.Request(
                f"{self.url}{path}?{given}", body, self.credentials, method=method
            )
            with self._opener().open(request, timeout=CALL_SECONDS[method]) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            hint = "Set KVGATE_API_KEY." if error.code == 401 else ""
            raise SetupError(_message(error), hint) from None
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


def _message(error: urllib.error.HTTPError) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return printable(str(json.load(error)["error"]["message"]))
    return f"The gateway answers {error.code}."
