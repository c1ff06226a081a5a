"""Finds the gateway that a command is meant for, and the key that may be sent to it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from engines.errors import SetupError
from gateway.config.environment import current_variables, load_env_file, shell_variables
from gateway.http.gateway_client import GatewayClient
from gateway.runtime import connection_file

_OPENAI_URL = "https://api.openai.com"


def find_gateway(
    url: str | None, *, reads_env_file: bool = True, may_be_openai: bool = False
) -> GatewayClient:
    """Return the gateway at `url`, or else the only one that this user runs on this machine.

    docs/operating.md lists which key goes to which URL. `kvgate reload` turns `reads_env_file` off,
    because `.env` may hold a new key that the gateway accepts only after the reload.
    """
    if not (record := local_record(url)):
        return _remote_gateway(_without_v1(str(url)), may_be_openai)
    variables = _with_env_file() if reads_env_file else shell_variables()
    client = _with_key_from(client_of(record), variables, "KVGATE_API_KEY")
    # `kvgate run` puts the inference key in KVGATE_API_KEY, but commands need the admin's key.
    return client_of(record) if client.key == record.get("inference_key") else client


def client_of(record: Mapping[str, Any]) -> GatewayClient:
    """Return the gateway that a connection file describes."""
    return GatewayClient(record["local_url"], record["key"], record["certificate"])


def local_record(url: str | None) -> dict[str, Any] | None:
    """Return the connection file of this user's gateway at `url`, or else of their only gateway."""
    records = {record["local_url"]: record for record in connection_file.running_gateways()}
    if url:
        return records.get(_without_v1(url))
    if len(records) != 1:
        found = f"several gateways here: {', '.join(records)}" if records else "no gateway here"
        raise SetupError(f"You run {found}.", "Name one with --url.")
    return records.popitem()[1]


def require_local_record(url: str | None) -> dict[str, Any]:
    if record := local_record(url):
        return record
    cause = f"You run no gateway at {url} on this machine."
    raise SetupError(cause, "Run this on its host, as the user who started it.")


def _remote_gateway(url: str, may_be_openai: bool) -> GatewayClient:
    client, variables = GatewayClient(url, None), _with_env_file()
    # OPENAI_API_KEY goes only where OpenAI's SDKs would send it.
    openai_url = _without_v1(variables.get("OPENAI_BASE_URL") or _OPENAI_URL)
    if may_be_openai and url == openai_url and variables.get("OPENAI_API_KEY"):
        return _with_key_from(client, variables, "OPENAI_API_KEY")
    if url == _OPENAI_URL:
        return replace(client, key_hint="Set OPENAI_API_KEY.")
    from_shell = _with_key_from(client, shell_variables(), "KVGATE_API_KEY", "VLLM_API_KEY")
    from_anywhere = _with_key_from(client, variables, "KVGATE_API_KEY", "VLLM_API_KEY")
    # The user may not know that `.env` is read, so its key goes only to a server that is a kvgate.
    with suppress(SetupError, LookupError, TypeError):
        is_same = from_anywhere.key == from_shell.key
        if is_same or client.call("GET", "/openapi.json")["info"]["title"] == "kvgate":
            return from_anywhere
    hint = "The key in .env is sent only to a kvgate. Export this server's as KVGATE_API_KEY."
    return replace(from_shell, key_hint=hint)


def _with_key_from(
    client: GatewayClient, variables: Mapping[str, str], *names: str
) -> GatewayClient:
    """Give a client the key of the first of these variables that is set, if any."""
    for name in names:
        if key := variables.get(name, "").strip():
            # The HTTP library's own error for a bad header would print the key.
            if not (key.isascii() and key.isprintable()):
                raise SetupError(f"{name} is not valid.", "A key must be printable ASCII.")
            return replace(client, key=key, key_hint=f"The key came from {name}.")
    return client


def _with_env_file() -> dict[str, str]:
    load_env_file()
    return current_variables()


def _without_v1(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")
