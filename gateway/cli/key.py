"""The commands `kvgate key new`, `edit`, `rotate`, `list`, `revoke` and `show`.

They ask a running gateway. Without one, `new`, `list` and `revoke` use the files themselves.
"""

import inspect
import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import typer
import yaml

from engines.errors import SetupError
from engines.paths import expand
from gateway.access.key_store import KeyStore
from gateway.access.keyring import Author, after, checked
from gateway.cli.options import JSON, URL, argument, option, refuse_together
from gateway.cli.usage import data_folder, stored_usage
from gateway.config import load_env_file
from gateway.config.key_entries import Fields, keys_in_force
from gateway.config.key_file import KeyFile
from gateway.config.keys import DEFAULT_NAME, NamedKey, fingerprint_of, inference_key_of, new_secret
from gateway.config.revocation import confirm_revocation
from gateway.database import StorageError
from gateway.http.gateway_client import GatewayClient, path_segment
from gateway.priority import Priority
from gateway.runtime import connection_file
from gateway.tools.find_gateway import client_of, find_gateway, require_local_record
from gateway.tools.terminal import local_time, remark, say, show, show_json, table

key = typer.Typer(no_args_is_help=True, help="Make, edit, rotate, list, revoke and show API keys.")

_NAME = argument(..., "The key's name, as shown in logs and metrics.")
_CONFIG = option(None, "The config file. Default: KVGATE_CONFIG, your gateway's, or kvgate.yaml.")


@dataclass
class _KeyOptions:
    """The options with which `new` and `edit` set a key's fields."""

    role: str | None = option(None, "inference, admin, metrics or host.")
    models: list[str] | None = option(None, "Allow only this model. May be repeated.", "--model")
    max_concurrent: int | None = option(None, "The most requests in flight.")
    requests_per_minute: int | None = option(None, "The most requests in a minute.")
    tokens_per_day: int | None = option(None, "The most input and output tokens in a day, by UTC.")
    tokens_per_month: int | None = option(None, "The same for a calendar month.")
    queue: bool = option(False, "Let a request wait for the key's running ones.", "--queue")
    priority: Priority | None = option(None, "The highest priority it may use. Default: normal.")
    cache_group: str | None = option(None, "Share cached KV only with the keys of this group.")
    expires: str | None = option(None, "A date, a time, or days from now, as in 30d.")
    per_user: bool = option(False, "Act for many people, whom the requests name.", "--per-user")
    user_limit: list[str] | None = option(
        None, "Each person's limit, as in tokens_per_day=50000. May be repeated."
    )

    def fields(self) -> Fields:
        given = asdict(self).items()
        fields = {name: each for name, each in given if each is not None and each is not False}
        if (limits := fields.pop("user_limit", [])) or self.per_user:
            pairs = (limit.partition("=") for limit in limits)
            fields["per_user"] = {name.replace("-", "_"): value for name, _, value in pairs}
        return fields


def _with_key_options(command: Any) -> Any:
    """Replace `**options` in a command's signature with `_KeyOptions`' fields, for Typer."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(_KeyOptions).parameters.values()
    command.__signature__ = inspect.Signature([own[0], *shared, *own[1:]])
    return command


@key.command()
@_with_key_options
def new(
    name: str = _NAME,
    admin: bool = option(False, "Allow the control routes too.", "--admin"),
    metrics: bool = option(False, "Allow only /metrics.", "--metrics"),
    url: str | None = URL,
    config: Path | None = option(None, "Store it beside this config file, and ask no gateway."),
    only_print: bool = option(False, "Print an entry for the config; store nothing.", "--print"),
    **options: Any,
) -> None:
    """Make a key, store its hash, and print the key once."""
    if name == DEFAULT_NAME:
        raise SetupError("default is the name of the plain api_key.", "Choose another.")
    refuse_together({"--admin": admin, "--metrics": metrics})
    refuse_together({"--url": url, "--config": config})
    given = _KeyOptions(**options)
    if role := "admin" if admin else "metrics" if metrics else None:
        refuse_together({"--role": given.role, f"--{role}": True})
        given.role = role
    fields, secret = {"name": name, **given.fields()}, new_secret()
    made = checked(fields, {"hash": fingerprint_of(secret.encode())})
    if given.queue and not (given.max_concurrent or made.has_budget):
        remark("--queue has no effect without --max-concurrent or a budget.")
    if only_print:
        described = made.model_dump(mode="json", exclude_defaults=True)
        entry = yaml.safe_dump([described], sort_keys=False)
        print(f"Put this under `keys:` in the config file:\n\n{entry}", file=sys.stderr)
    elif not config and (gateway := _gateway(url, None)):
        secret = _call(gateway, "POST", "/keys", fields)["key"]
        remark(f"Added {name}, which works now. The key:")
    else:
        (file := _key_file(config)).add(made)
        step = f"it works in a gateway that is started with --config {file.config}"
        step = "run `kvgate reload` to apply it" if _gateway(None, file.config) else step
        remark(f"Added {name} to {file.path}; {step}. The key:")
    say(secret)


@key.command()
@_with_key_options
def edit(
    name: str = _NAME,
    unset: list[str] = option([], "Clear a field, as in expires or per_user.queue. Repeatable."),
    url: str | None = URL,
    **options: Any,
) -> None:
    """Change a key's settings in the running gateways. Those that you omit stay as they are."""
    client, fields = find_gateway(url), _KeyOptions(**options).fields()
    for field in unset:
        section, _, inner = field.replace("-", "_").partition(".")
        # `--unset per_user.queue` sends {"per_user": {"queue": null}}, which would switch
        # `per_user` on for a key that does not have it.
        keys = client.keys_named(name) if inner and section not in fields else ()
        if any(each.get(section) is None for each in keys):
            raise SetupError(f"The key {name} has no {section}.", f"Leave out --unset {field}.")
        fields[section] = (fields.get(section) or {}) | {inner: None} if inner else None
    if not fields:
        raise SetupError("Nothing to change.", "See `kvgate key edit --help`.")
    edited = _call(client, "PATCH", f"/keys/{path_segment(name)}", fields)
    limits, expires = _settings(edited) or "none", _local(edited["expires"])
    say(f"Changed {name}. Role: {edited['role']}. Expires: {expires}. Settings: {limits}.")


@key.command()
def rotate(
    name: str = _NAME,
    overlap: int = option(3600, "Seconds for which the old secret still works.", min=0),
    url: str | None = URL,
) -> None:
    """Give a key a new secret, and print it once. Its limits, usage and files stay."""
    path, body = f"/keys/{path_segment(name)}/rotate", {"overlap_seconds": overlap}
    rotated = _call(find_gateway(url), "POST", path, body)
    until = _local(rotated["old_key_expires"])
    remark(f"The old secret of {name} works until {until}. The new one:")
    say(rotated["key"])


@key.command("list")
def list_keys(url: str | None = URL, config: Path | None = _CONFIG, as_json: bool = JSON) -> None:
    """List the named keys, with their limits and when each was last used."""
    if gateway := _gateway(url, config):
        keys = gateway.call("GET", "/keys")["keys"]
    else:
        keys = _stored_keys(_key_file(config), must_exist=bool(config))
    if as_json:
        show_json(keys)
    else:
        show(table(("name", "role", "last used", "expires", "settings"), map(_row, keys)))


@key.command()
def revoke(name: str = _NAME, url: str | None = URL, config: Path | None = _CONFIG) -> None:
    """Revoke a key, and wait until the gateways refuse it."""
    file, gateway, has_revoked = _key_file(config), _gateway(url, config), False
    is_in_file = not url and file.has(name)
    # A key of this name may be in the config file, and another in the data folder, where the API
    # stores its keys. Revoke the config file's key even if revoking the other fails.
    with suppress(*[SetupError, StorageError] if is_in_file else []):
        if not gateway:
            has_revoked = _revoke_stored(file, name)
        elif not is_in_file or any(each["source"] == "api" for each in gateway.keys_named(name)):
            has_revoked = _call(gateway, "DELETE", f"/keys/{path_segment(name)}")["deleted"]
    if is_in_file or not has_revoked:
        _revoke_in_file(file, name)
    else:
        say(f"Revoked {name}.")


@key.command("show")
def show_key(
    admin: bool = option(False, "Print the admin key instead.", "--admin"), url: str | None = URL
) -> None:
    """Print the inference key of the gateway that you run on this machine."""
    if not (secret := require_local_record(url)["key"]):
        raise SetupError("This gateway has no key.", "It was started with --no-auth.")
    say(secret if admin else inference_key_of(secret))


def _key_file(config: Path | None) -> KeyFile:
    load_env_file()
    in_use = {record.get("config") for record in connection_file.running_gateways()}
    gateways = in_use.pop() if len(in_use) == 1 else None
    return KeyFile(expand(config or os.environ.get("KVGATE_CONFIG") or gateways or "kvgate.yaml"))


def _gateway(url: str | None, config: Path | None) -> GatewayClient | None:
    """Return the gateway at `url`, or else the local one that uses the config file, if it runs."""
    if url:
        return find_gateway(url)
    path = str(_key_file(config).config.resolve())
    records = [record for record in connection_file.running_gateways() if record["key"]]
    if len(records) != 1 or config or os.environ.get("KVGATE_CONFIG"):
        records = [record for record in records if record.get("config") == path]
    return client_of(records[0]) if records else None


def _call(gateway: GatewayClient, method: str, path: str, body: Fields | None = None) -> Any:
    reply = gateway.call(method, path, body)
    if reply["problem"]:
        remark(reply["problem"])
    return reply


def _stored_keys(file: KeyFile, *, must_exist: bool) -> list[Fields]:
    has_config = must_exist or file.config.exists()
    folder = data_folder(file.config if has_config else None)
    used_at = {row["key"]: row["last_used"] for row in stored_usage(folder, "key")["rows"]}
    entries = {entry.id: entry for entry in KeyStore(folder).changes()[0]}
    return [
        each.model_dump(mode="json", exclude={"hash"}) | {"last_used": used_at.get(each.name)}
        for each in keys_in_force(file.in_force() if has_config else [], entries)
    ]


def _revoke_stored(file: KeyFile, name: str) -> bool:
    store = KeyStore(data_folder(file.config if file.config.exists() else None))
    own = (each for each in store.changes()[0] if not (each.amends_config or each.is_revoked))
    if entries := [each for each in own if each.name == name]:
        author = Author(f"{psutil.Process().username()} (shell)")
        store.save(after(each, "revoke", author, {}) for each in entries)
    return bool(entries)


def _revoke_in_file(file: KeyFile, name: str) -> None:
    with file.revoke(name) as old_version:
        say(f"Revoked {name} in {file.path}.")
        if file.listed_hashes(name):
            say(f"Delete its entry from {file.config} too, or a copy of that file would allow it.")
        is_confirmed = confirm_revocation(file, old_version)
    if is_confirmed:
        say("Every gateway that reads this file refuses it now.")
    elif paths := ", ".join(map(str, connection_file.files_of_gateways_that_read(file.config))):
        hint = "Run `kvgate reload` on its host. If it has ended, delete that file."
        raise SetupError(f"The gateway of {paths} has not confirmed that it refuses the key.", hint)
    else:
        say("No running gateway reads this file. If one reads a copy, revoke the key there too.")


def _row(fields: Fields) -> tuple[str, ...]:
    expires = fields["expires"] and datetime.fromisoformat(fields["expires"]).timestamp()
    until = _local(expires) + (" (expired)" if expires and expires <= time.time() else "")
    return fields["name"], fields["role"], _local(fields["last_used"]), until, _settings(fields)


def _local(moment: float | str | None) -> str:
    seconds = datetime.fromisoformat(moment).timestamp() if isinstance(moment, str) else moment
    return local_time(seconds, "%Y-%m-%d %H:%M") if seconds else "never"


def _settings(fields: Fields) -> str:
    """Format a key's non-default fields, except those with their own column in `key list`."""
    known = {name: value for name, value in fields.items() if name in NamedKey.model_fields}
    in_columns = {"name", "hash", "role", "expires"}
    named = NamedKey(**known, hash=fingerprint_of(b""))
    settings = named.model_dump(mode="json", exclude=in_columns, exclude_defaults=True)
    return ", ".join(f"{name}: {json.dumps(value)}" for name, value in settings.items())
