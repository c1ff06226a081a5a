"""The `kvgate sleep` and `kvgate wake` commands."""

from typing import Annotated

import typer

from gateway.cli.common_options import UrlOption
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
    """Let running requests finish, then free the workers' GPU memory."""
    _send(GatewayClient.find(url), "/sleep", target, "asleep", level)


def wake(target: Target = None, url: UrlOption = None) -> None:
    """Wake workers now, without waiting for their next request."""
    _send(GatewayClient.find(url), "/wake_up", target, "awake")


def _send(
    client: GatewayClient, path: str, target: str | None, outcome: str, level: int | None = None
) -> None:
    ids = [engine["engine_id"] for engine in client.call("GET", "/engines")]
    names = [target] if target else ids
    for name in names:
        if name in ids:
            client.call("POST", path, id=name, level=level)
        else:
            client.call("POST", path, model=name, level=level)
        print(f"{name} is {outcome}.")
