"""Gets a report of usage from a gateway, or from the data folder if none is running."""

from pathlib import Path
from typing import Any

from engines.errors import SetupError
from engines.paths import data_home, expand
from gateway.config import Settings, load_env_file
from gateway.config.layers import merge, read_layers
from gateway.database import StorageError
from gateway.errors import BadRequest
from gateway.runtime import connection_file
from gateway.tools.client import GatewayClient
from gateway.usage.query import Query
from gateway.usage.store import UsageStore


def fetch(by: str, since: str | None, *, url: str | None, data_dir: Path | None) -> dict[str, Any]:
    if not data_dir and (url or any(connection_file.running_gateways())):
        return dict(GatewayClient.find(url).call("GET", "/usage", by=by, since=since))
    if data_dir and not expand(data_dir).is_dir():
        raise SetupError(f"{data_dir} is not a folder.", "Give the gateway's --data-dir.")
    return read_folder(expand(data_dir) if data_dir else data_folder(), by, since)


def read_folder(folder: Path, by: str, since: str | None = None) -> dict[str, Any]:
    try:
        query = Query.parse(by, since)
        return query.report(UsageStore(folder).report(query))
    except (BadRequest, StorageError) as error:
        raise SetupError(str(error), "") from None


def data_folder(config: Path | None = None) -> Path:
    """Return the folder that a gateway would use, given the variables and this config file."""
    load_env_file()
    flags = {"config": config} if config else {}
    chosen = merge(read_layers(flags, Settings.model_fields)).get("data_dir")
    return expand(str(chosen)) if chosen else data_home()
