"""The commands that act on workers: `kvgate sleep`, `wake`, `drain`, `resume` and `restart`."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from engines.errors import SetupError
from engines.text import printable
from gateway.cli.common_options import UrlOption
from gateway.tools.client import GatewayClient, Refusal

MAX_WAIT_SECONDS = 3600
_POLL_SECONDS = 0.2

Target = Annotated[
    str | None, typer.Argument(help="An engine id or a model. Default: every worker.")
]
WaitOption = Annotated[bool, typer.Option(help="Return only when it is done.")]
Engine = dict[str, Any]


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
    """Wake or start workers now, without waiting for their next request."""
    client = GatewayClient.find(url)
    engines = client.workers(None)
    if target or len({tuple(engine["serving_models"][:1]) for engine in engines}) == 1:
        _send(client, "/wake_up", target, "awake")
        return
    # Starting every model in turn would only make each push out the one before.
    started = []
    for engine in engines:
        if engine["state"] == "stopped":
            print(printable(f"{engine['engine_id']} is stopped; name it to start it."))
        else:
            started.append(engine["engine_id"])
    _send_to_each(client, "/wake_up", started, "awake")


def drain(target: Target = None, wait: WaitOption = True, url: UrlOption = None) -> None:
    """Send workers no new request until `kvgate resume`, and let their running ones finish."""
    client = GatewayClient.find(url)
    names = [engine["engine_id"] for engine in client.workers(target)]
    for name in names:
        client.call("POST", "/drain", id=name)
    for name in names:
        if wait:
            _wait_for(client, name, lambda engine: not (engine["load"] and engine["drained"]))
        [engine] = client.workers(name)
        print(printable(f"{name} is {engine['label']}."))


def resume(target: Target = None, url: UrlOption = None) -> None:
    """Put drained workers back in rotation."""
    _send(GatewayClient.find(url), "/resume", target, "back in rotation")


def restart(target: Target = None, wait: WaitOption = True, url: UrlOption = None) -> None:
    """Restart workers one after another, each once its running requests have finished."""
    client = GatewayClient.find(url)
    engines = client.workers(target)
    # If all are attached, the gateway's refusal says why they can't be restarted.
    for engine in [engine for engine in engines if engine["log"]] or engines:
        name = engine["engine_id"]
        [before] = client.workers(name)
        if before["state"] == "stopped":
            print(printable(f"{name} is stopped, and starts on demand."))
            continue
        client.call("POST", "/restart", id=name)
        print(printable(f"{name} is restarting."), flush=True)
        if wait:
            _wait_for_restart(client, before)


def _wait_for_restart(client: GatewayClient, before: Engine) -> None:
    name = before["engine_id"]

    def is_back(engine: Engine) -> bool:
        if engine["last_failure"] != before["last_failure"]:
            cause = printable(f"{name} has failed: {engine['last_failure']['cause']}")
            raise SetupError(cause, "No further worker was restarted.")
        was_starting = before["state"] == "starting"
        is_new_process = was_starting or engine["pid"] != before["pid"]
        return is_new_process and engine["state"] in ("ready", "asleep", "stopped")

    _wait_for(client, name, is_back)
    print(printable(f"{name} is back."), flush=True)


def _wait_for(client: GatewayClient, name: str, is_done: Callable[[Engine], bool]) -> None:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while not is_done(client.workers(name)[0]):
        if time.monotonic() > deadline:
            raise SetupError(f"{name} took over {MAX_WAIT_SECONDS} s.", "See `kvgate status`.")
        time.sleep(_POLL_SECONDS)


def _send(
    client: GatewayClient, path: str, target: str | None, outcome: str, level: int | None = None
) -> None:
    ids = [engine["engine_id"] for engine in client.workers(None)]
    if not target or target in ids:
        _send_to_each(client, path, [target] if target else ids, outcome, level)
    else:
        client.call("POST", path, model=target, level=level)
        print(printable(f"{target} is {outcome}."))


def _send_to_each(
    client: GatewayClient, path: str, ids: list[str], outcome: str, level: int | None = None
) -> None:
    """Call `path` for each worker. One worker's refusal does not hold the others back."""
    refusals = []
    for name in ids:
        try:
            client.call("POST", path, id=name, level=level)
        except Refusal as refusal:
            refusals.append(str(refusal))
        else:
            print(printable(f"{name} is {outcome}."))
    if refusals:
        raise SetupError("\n".join(dict.fromkeys(refusals)), "")
