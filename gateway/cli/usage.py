"""The commands `kvgate usage` and `requests`. If no gateway runs, they read its data folder."""

import csv
import json
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import typer

from engines.errors import SetupError
from engines.paths import data_home, expand
from engines.text import spreadsheet_text
from gateway.cli.options import JSON, URL, argument, option, refuse_together
from gateway.config import Settings, load_env_file
from gateway.config.field_types import explained
from gateway.config.source import LayeredSource
from gateway.http.gateway_client import GatewayClient
from gateway.runtime.connection_file import running_gateways
from gateway.tools.find_gateway import find_gateway
from gateway.tools.terminal import (
    duration,
    local_time,
    remark,
    say,
    show,
    show_json,
    show_wide,
    table,
)
from gateway.usage.history import HistoryStore, Search
from gateway.usage.store import COUNTS, Query, UsageStore

_DATA_DIR = option(None, "Read this data folder, and ask no gateway.")
_HEADINGS = ("time", "id", "key", "user", "model", "result", "in", "out", "queue", "TTFT", "total")


def usage(
    by: str = option("key", "Sum by key, user, model or day, or by several, as in key,day."),
    since: str | None = option(None, "Count from this date, or the last days, as in 7d."),
    as_json: bool = JSON,
    as_csv: bool = option(False, "Print the result as CSV.", "--csv"),
    url: str | None = URL,
    data_dir: Path | None = _DATA_DIR,
) -> None:
    """Show who has used how many requests and tokens."""
    refuse_together({"--json": as_json, "--csv": as_csv})
    source = _source(url, data_dir)
    if isinstance(source, Path):
        report = stored_usage(source, by, since)
    else:
        report = source.call("GET", "/usage", by=by, since=since)
    if report["problem"]:
        remark(report["problem"])
    if as_json:
        show_json(report)
    elif as_csv:
        columns = (*report["by"], *COUNTS)
        rows = ([spreadsheet_text(row[name]) for name in columns] for row in report["rows"])
        csv.writer(sys.stdout, lineterminator="\n").writerows([columns, *rows])
    else:
        _show_usage(report)


def requests(
    context: typer.Context,
    id: str | None = argument(None, "Show all that is known of the request with this id."),
    key: str | None = option(None, "Only this key's."),
    user: str | None = option(None, "Only this person's."),
    model: str | None = option(None, "Only this model's."),
    since: str | None = option(None, "From this age, as in 2h or 7d, or this local date or time."),
    until: str | None = option(None, "Up to this age, date or time."),
    slower_than: float | None = option(None, "Only those that took more seconds in all."),
    first_token_after: float | None = option(None, "Only those that were silent for more seconds."),
    failed: bool | None = option(None, "Only those that were refused or failed.", "--failed"),
    sort: str = option("newest", "newest or slowest."),
    limit: int = option(20, "The most requests to show."),
    as_json: bool = JSON,
    url: str | None = URL,
    data_dir: Path | None = _DATA_DIR,
) -> None:
    """Find past requests, and see where their time went."""
    given = {name: context.params[name] for name in Search.model_fields}
    with explained():
        search = Search(**given | {"since": _as_local(since), "until": _as_local(until)})
    source = _source(url, data_dir)
    if isinstance(source, Path):
        report: Any = {"requests": HistoryStore(source).find(search), "problem": None}
    else:
        report = source.call("GET", "/requests", **search.model_dump())
    if report["problem"]:
        remark(report["problem"])
    if as_json:
        show_json(report)
    elif not report["requests"]:
        say("No such request is in the history.")
    elif id:
        for request in report["requests"]:
            show(table(("", ""), _details(request)))
    else:
        rows = map(_request_row, report["requests"])
        show_wide(table(_HEADINGS, rows, numbers=_HEADINGS[6:]))


def stored_usage(folder: Path, by: str, since: str | None = None) -> dict[str, Any]:
    query = Query.parse(by, since)
    return query.report(UsageStore(folder).report(query))


def data_folder(config: Path | None = None) -> Path:
    """Return the folder that a gateway would use, given the variables and this config file."""
    load_env_file()
    chosen = LayeredSource(Settings, {"config": config} if config else {})().get("data_dir")
    return expand(str(chosen)) if chosen else data_home()


def _source(url: str | None, data_dir: Path | None) -> GatewayClient | Path:
    """Return the gateway to ask, or the data folder if that is named or no gateway runs."""
    refuse_together({"--url": url, "--data-dir": data_dir})
    if not data_dir:
        return find_gateway(url) if url or any(running_gateways()) else data_folder()
    if not expand(data_dir).is_dir():
        raise SetupError(f"{data_dir} is not a folder.", "Give the gateway's --data-dir.")
    return expand(data_dir)


def _show_usage(report: dict[str, Any]) -> None:
    by, rows = report["by"], report["rows"]
    if len(rows) > 1:
        totals = {name: sum(row[name] for row in rows) for name in COUNTS}
        rows = [*rows, dict.fromkeys(by, "") | {by[0]: "total"} | totals]
    cells = [
        [*(row[name] or "" for name in by), *(f"{row[name]:,}" for name in COUNTS)] for row in rows
    ]
    headings = ("requests", "input", "of it cached", "output")
    if cells:
        show(table((*by, *headings), cells, numbers=headings))
    else:
        say(f"Nothing has been used since {report['since'] or 'counting began'}.")
    if limits := report["limits"]:
        shown = (f"{name}: {json.dumps(value)}" for name, value in limits.items() if value)
        say(f"This key has {', '.join(shown) or 'no limits'}.")


def _as_local(moment: str | None) -> str | None:
    """Add the local time zone to a date or time, which the gateway would otherwise read as UTC."""
    with suppress(ValueError):
        return moment and datetime.fromisoformat(moment).astimezone().isoformat()
    return moment


def _details(request: dict[str, Any]) -> list[tuple[str, object]]:
    seconds = {name: duration(each) for name, each in request.items() if isinstance(each, float)}
    shown = request | seconds | {"time": local_time(request["time"])}
    return [(name, value) for name, value in shown.items() if value not in (None, "")]


def _request_row(request: dict[str, Any]) -> tuple[object, ...]:
    return (
        local_time(request["time"]),
        *(request[name] for name in ("id", "key", "user", "model")),
        request["error"] or request["status"],
        *(request[name] for name in ("prompt_tokens", "output_tokens")),
        *(duration(request[name]) for name in ("queue", "first_token", "total")),
    )
