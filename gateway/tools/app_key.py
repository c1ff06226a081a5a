"""Finds or creates the API key for an application with many users, such as Open WebUI.

The gateway shows a secret only once, and Open WebUI keeps the first key that it is given. So the
secret is saved in the state folder, and a second `kvgate connect` prints the same one.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from engines.atomic import replacing
from engines.errors import SetupError
from engines.paths import state_home
from engines.trust import make_private_folder, require_trusted
from gateway.http.gateway_client import GatewayClient
from gateway.tools.terminal import remark


def for_people(gateway: GatewayClient, name: str) -> GatewayClient:
    """Return a client with the application's key. A user who is no admin keeps their own key."""
    if not gateway.key:
        remark("Warning: this gateway asks for no key, so it can't tell people apart.")
        return gateway
    if (key := gateway.call("GET", "/v1/me"))["role"] == "admin":
        key, *_ = gateway.keys_named(name) or [_make(gateway, name)]
        if key["role"] != "inference":
            raise SetupError(f"The key {name} is not for inference.", "Revoke it, and try again.")
        gateway = replace(gateway, key=key.get("key") or _saved_secret(key))
    if key["per_user"] is None:
        remark(f"Warning: the key {key['name']} has no per_user, so all its people count as one.")
    else:
        limit = "--user-limit tokens_per_day=2000000"
        remark(f"To give each person a budget: kvgate key edit {key['name']} {limit}")
    return gateway


def _make(gateway: GatewayClient, name: str) -> dict[str, Any]:
    key = gateway.call("POST", "/keys", {"name": name, "per_user": {}})
    remark(f"Made the key {name}, which lasts until you revoke it.")
    try:
        make_private_folder(_file_of(key).parent)
        with replacing(_file_of(key)) as draft:
            draft.write_text(key["key"])
    except (OSError, SetupError) as error:
        remark(f"Warning: the key can't be saved, so it is shown only this once: {error}")
    return dict(key)


def _saved_secret(key: dict[str, Any]) -> str:
    # After a rotation, the saved secret may be the old one, so do not hand it out.
    if not key["old_key_expires"]:
        with suppress(OSError):
            require_trusted(_file_of(key))
            return _file_of(key).read_text()
    raise SetupError(
        f"The gateway has a key named {key['name']}, whose secret is not saved here.",
        f"Give it as KVGATE_API_KEY, or get a new one with `kvgate key rotate {key['name']}`.",
    )


def _file_of(key: dict[str, Any]) -> Path:
    return state_home() / "app-keys-v1" / quote(key["id"], safe="")
