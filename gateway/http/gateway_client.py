"""Calls a running gateway's HTTP API, for the commands and for batches. Every call blocks."""

import json
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import httpx2

from engines.errors import SetupError, causes_of
from engines.text import one_line, printable

CONNECT_SECONDS = 30
# A POST has a longer timeout than a GET, because it may wait for a worker to start.
CALL_SECONDS = {"GET": 30, "PATCH": 60, "DELETE": 60, "POST": 3600}
_CERTIFICATE_HINT = "Use the certificate's host name. For a private authority, set SSL_CERT_FILE."


class Refusal(SetupError):
    """The gateway has answered a call with an error."""

    def __init__(self, status: int, cause: str, hint: str) -> None:
        super().__init__(cause, hint)
        self.status = status


@dataclass(frozen=True)
class GatewayClient:
    """A gateway's address and API key. Calls to the gateway never go through a proxy."""

    url: str
    key: str | None = field(repr=False)
    certificate: str | None = None
    key_hint: str = "Set KVGATE_API_KEY."
    # If this is set, calls go to this Unix socket, whichever host the URL names.
    socket: str | None = None
    more_headers: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def headers(self) -> dict[str, str]:
        credentials = {"authorization": f"Bearer {self.key}"} if self.key else {}
        return {"content-type": "application/json", **credentials, **self.more_headers}

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Return the JSON response, or raise a SetupError. Query values of None are left out."""
        try:
            transport = httpx2.HTTPTransport(verify=self.tls(), uds=self.socket)
            with httpx2.Client(transport=transport, follow_redirects=True, trust_env=False) as http:
                response = http.request(
                    method,
                    self.url + path,
                    params={name: str(value) for name, value in query.items() if value is not None},
                    content=body if isinstance(body, bytes | None) else json.dumps(body),
                    headers=self.headers,
                    timeout=httpx2.Timeout(CALL_SECONDS[method], connect=CONNECT_SECONDS),
                )
            if response.is_success:
                return response.json()
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            is_tls = any(isinstance(e, ssl.SSLCertVerificationError) for e in causes_of(error))
            hint = _CERTIFICATE_HINT if is_tls else "Give --url as http://HOST:PORT."
            cause = f"No gateway answers at {self.url}: {str(error).rstrip('.')}."
            raise SetupError(cause, hint) from None
        cause = f"The gateway answers {response.status_code}."
        with suppress(ValueError, LookupError, TypeError):
            cause = printable(one_line(str(response.json()["error"]["message"])))
        hint = self.key_hint if response.status_code in (401, 403) else ""
        raise Refusal(response.status_code, cause, hint)

    def model(self, name: str) -> dict[str, Any]:
        """Describe the model that a name stands for. An empty name means the only one served."""
        return dict(self.call("GET", f"/v1/models/{path_segment(name)}"))

    def keys_named(self, name: str) -> list[dict[str, Any]]:
        """List the API keys with this name. The config file and the API may each have made one."""
        return [key for key in self.call("GET", "/keys")["keys"] if key["name"] == name]

    def workers(self, target: str | None = None) -> list[dict[str, Any]]:
        """Describe the worker that has this id, or the workers of this model, or all."""
        workers = self.call("GET", "/engines")
        named = [worker for worker in workers if not target or worker["engine_id"] == target]
        if named or not target:
            return named
        try:
            return list(self.call("GET", "/engines", model=target))
        except Refusal as refusal:
            ids = printable(", ".join(worker["engine_id"] for worker in workers))
            raise SetupError(refusal.cause, f"Engine ids: {ids}.") from None

    def tls(self) -> ssl.SSLContext:
        if not self.certificate:
            # Loading the system's CA bundle takes longer than the call itself. For an http:// URL,
            # OpenSSL is given the CA folder instead, which it reads only after a redirect to HTTPS.
            folder = ssl.get_default_verify_paths().capath if "http://" in self.url else None
            return ssl.create_default_context(capath=folder)
        # Trust the local gateway's own certificate, whichever host name it was issued for.
        context = ssl.create_default_context(cafile=self.certificate)
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context


def path_segment(name: str) -> str:
    # A dot is escaped too, so that the name ".." stays in the path.
    return quote(name, safe="", errors="replace").replace(".", "%2E")
