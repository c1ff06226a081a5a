"""`kvgate sleep` and `kvgate wake`."""

from typing import Annotated

import typer

from gateway.cli.options import UrlOption
from gateway.tools.client import GatewayClient

Target = Annotated[
    str | None, typer.Argument(help="An engine id or a model. Default: every worker.")
]


def sleep(
    target: Target = None,
    level: Annotated[
        int | None, typer.Option(min=1, max=2, help="1 keeps the weights in RAM; 2 drops them.")
    ] = None,
    url: UrlOption = None,
) -> None:
    """Let running requests end, then free the workers' GPU memory."""
    _send(GatewayClient.find(url), "/sleep", target, "asleep", level)


def wake(target: Target = None, url: UrlOption = None) -> None:
    """Wake workers now, and not at their next request."""
    _send(GatewayClient.find(url), "/wake_up", target, "awake")


def _send(
    remote: GatewayClient, path: str, target: str | None, outcome: str, level: int | None = None
) -> None:
    ids = [engine["engine_id"] for engine in remote.call("GET", "/engines")]
    for name in [target] if target else ids:
        remote.call("POST", path, None, level=level, **{"id" if name in ids else "model": name})
        print(f"{name} is {outcome}.")
