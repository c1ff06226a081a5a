"""The `kvgate logs` command."""

import time
from contextlib import suppress
from typing import Annotated

import typer

from engines.errors import SetupError
from engines.process.recent_lines import MAX_LINES
from engines.text import printable
from gateway.cli.common_options import UrlOption
from gateway.errors import BadRequest
from gateway.tools.client import GatewayClient, Refusal

GATEWAY = "gateway"
_POLL_SECONDS = 0.5


def logs(
    target: Annotated[
        str | None,
        typer.Argument(help="An engine id, a model, or the word gateway. Default: all logs."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
    lines: Annotated[
        int,
        typer.Option("--lines", "-n", min=1, max=MAX_LINES, help="Begin with so many of each log."),
    ] = 100,
    url: UrlOption = None,
) -> None:
    """Print the last lines of the gateway's log and of its workers'."""
    client = GatewayClient.find(url)
    # For each log, this is the number of the last line that has been printed.
    cursors: dict[str, int] = {}

    def print_new_lines(name: str, prefix: str) -> None:
        after = cursors.get(name)
        worker = None if name == GATEWAY else name
        count = lines if after is None else MAX_LINES
        found = client.call("GET", "/log", id=worker, lines=count, after=after)
        if after is not None and (missed := found["cursor"] - after - len(found["lines"])) > 0:
            print(f"{prefix}[{missed} lines came too fast to be shown]")
        for line in found["lines"]:
            print(prefix + printable(line), flush=True)
        cursors[name] = found["cursor"]

    with suppress(KeyboardInterrupt):
        while True:
            names = _log_names(client, target)
            for name in names:
                try:
                    print_new_lines(name, f"{printable(name)} | " if len(names) > 1 else "")
                except Refusal as refusal:
                    # A reload may have just removed the worker.
                    if refusal.status != BadRequest.status:
                        raise
            if not follow:
                return
            time.sleep(_POLL_SECONDS)


def _log_names(client: GatewayClient, target: str | None) -> list[str]:
    if target == GATEWAY:
        return [GATEWAY]
    launched = [worker["engine_id"] for worker in client.workers(target) if worker["log"]]
    if target and not launched:
        raise SetupError(f"{target} is attached, so kvgate does not have its log.", "")
    return launched if target else [*launched, GATEWAY]
