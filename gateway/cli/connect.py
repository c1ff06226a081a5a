"""The `kvgate connect` command."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from engines.errors import SetupError
from engines.text import printable
from gateway.cli.common_options import UrlOption
from gateway.tools.client import GatewayClient, Refusal
from gateway.tools.client_settings import CLIENTS, Client, Connection


def connect(
    client: Annotated[str, typer.Argument(help=f"One of {', '.join(CLIENTS)}.")],
    model: Annotated[
        str | None, typer.Option(help="A model, alias or preset. Default: the first one listed.")
    ] = None,
    url: UrlOption = None,
) -> None:
    """Print the settings that make a coding agent or Open WebUI work with the gateway."""
    if not (chosen := CLIENTS.get(client)):
        raise SetupError(f"kvgate has no settings for {client!a}.", f"Name {', '.join(CLIENTS)}.")
    gateway = GatewayClient.find(url).for_inference()
    connection = Connection.to(gateway.url, gateway.key, _card(gateway, model))
    limits = (
        f"{connection.context_tokens:,} tokens, of which {connection.output_tokens:,} for output"
    )
    notes = [
        f"{connection.model} has a context of {limits}.",
        *_warnings(gateway, chosen, connection),
    ]
    print(*map(printable, [*notes, chosen.instruction, ""]), sep="\n", file=sys.stderr)
    print(chosen.settings(connection))


def _card(gateway: GatewayClient, model: str | None) -> dict[str, Any]:
    cards = [gateway.model(model)] if model else gateway.call("GET", "/v1/models")["data"]
    if not cards:
        raise SetupError("The gateway serves this key no model.", "See `kvgate status`.")
    card, name = cards[0], cards[0]["id"]
    if not card.get("max_model_len"):
        # A model that starts on demand tells its context length only once a request has started it.
        print(printable(f"Waiting for {name} to start."), file=sys.stderr)
        gateway.call("POST", "/tokenize", json.dumps({"model": name, "prompt": "Hi"}).encode())
        card = gateway.model(name)
    if not card.get("max_model_len"):
        cause = printable(f"The engine of {name} has not told its context length.")
        raise SetupError(cause, "Check that it is vLLM, or set the client up by hand.")
    return dict(card)


def _warnings(gateway: GatewayClient, client: Client, connection: Connection) -> Iterator[str]:
    if connection.context_tokens < client.min_context_tokens:
        needed = f"{client.min_context_tokens:,}"
        yield f"Warning: this client needs about {needed} tokens. Raise --max-model-len."
    if client.sends_tools and (problem := _tool_problem(gateway, connection.model)):
        yield f"Warning: {problem}"


def _tool_problem(gateway: GatewayClient, model: str) -> str | None:
    """Offer the model a tool, as the client will, and say what is wrong if that is refused."""
    function = {"name": "noop", "parameters": {"type": "object", "properties": {}}}
    request = {
        "model": model,
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "auto",
        "max_tokens": 1,
    }
    try:
        gateway.call("POST", "/v1/chat/completions", json.dumps(request).encode())
    except Refusal as refusal:
        if "--tool-call-parser" not in refusal.cause:
            return f"a test request with a tool was refused: {refusal.cause}"
        return (
            "the engine has no tool parser, so this client can't work. Start kvgate with "
            "--enable-auto-tool-choice --tool-call-parser NAME (hermes suits Qwen)."
        )
    return None
