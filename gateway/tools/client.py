"""Finds a running gateway and calls its HTTP API, for commands such as `kvgate status`."""

import os
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from engines.errors import SetupError
from engines.text import printable
from gateway.config import load_env_file
from gateway.runtime import connection_file

if TYPE_CHECKING:
    import httpx2

CONNECT_SECONDS = 30
# A POST has a longer timeout than a GET, because it may wait for a worker to start.
CALL_SECONDS = {"GET": 30, "POST": 3600}


@dataclass(frozen=True)
class GatewayClient:
    """A gateway's address and API key. Calls to the gateway never go through a proxy."""

    url: str
    key: str | None = field(repr=False)
    certificate: str | None = None

    @classmethod
    def find(cls, url: str | None, *preferred_key_variables: str) -> "GatewayClient":
        """Return the gateway at `url`, or else the only one that this user runs on this machine.

        A local gateway's key comes from its connection file, and any other's from a variable.
        """
        local = [
            cls(record["local_url"], record["key"], record["certificate"])
            for record in connection_file.running_gateways()
        ]
        if url:
            url = url.rstrip("/").removesuffix("/v1")
            for gateway in local:
                if gateway.url == url:
                    return gateway
            return cls(url, _key_from(*preferred_key_variables, "KVGATE_API_KEY", "VLLM_API_KEY"))
        if not local:
            raise SetupError("You run no gateway here.", "Name one with --url.")
        if len(local) > 1:
            urls = ", ".join(gateway.url for gateway in local)
            raise SetupError(f"You run several gateways here: {urls}.", "Name one with --url.")
        return local[0]

    @property
    def credentials(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    def call(self, method: str, path: str, body: bytes | None = None, **query: object) -> Any:
        """Return the JSON response, or raise a SetupError. Query values of None are left out."""
        # The import is here so that a process that only serves never loads httpx2.
        import httpx2

        try:
            response = httpx2.request(
                method,
                self.url + path,
                params={name: str(value) for name, value in query.items() if value is not None},
                content=body,
                headers=self.credentials,
                timeout=httpx2.Timeout(CALL_SECONDS[method], connect=CONNECT_SECONDS),
                verify=self.tls(),
                follow_redirects=True,
                trust_env=False,
            )
            if response.is_success:
                return response.json()
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            cause = f"No gateway answers at {self.url}: {str(error).rstrip('.')}."
            raise SetupError(cause, "Give --url as http://HOST:PORT.") from None
        hint = "Set KVGATE_API_KEY." if response.status_code == 401 else ""
        raise SetupError(_error_message(response), hint)

    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.certificate)
        if self.certificate:
            # Trust the local gateway's own certificate, whichever host name it was issued for.
            context.check_hostname = False
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context


def _key_from(*variables: str) -> str | None:
    """Return the API key in the first of these variables that is set, in the shell or `.env`."""
    load_env_file()
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            # The HTTP library's own error for a bad header would print the key.
            if not (key.isascii() and key.isprintable()):
                raise SetupError(f"{variable} is not valid.", "A key must be printable ASCII.")
            return key
    return None


def _error_message(response: "httpx2.Response") -> str:
    with suppress(ValueError, LookupError, TypeError):
        return printable(str(response.json()["error"]["message"]))
    return f"The gateway answers {response.status_code}."
