"""The command `kvgate connect`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from engines.errors import SetupError
from engines.text import printable
from gateway.api.client_settings import CLIENTS, ModelAccess
from gateway.cli.options import URL, argument, option
from gateway.config.keys import inference_key_of
from gateway.http.gateway_client import GatewayClient, Refusal
from gateway.tools.app_key import for_people
from gateway.tools.find_gateway import find_gateway, local_record
from gateway.tools.terminal import remark


def connect(
    client: str = argument(..., f"One of {', '.join(CLIENTS)}."),
    model: str | None = option(None, "A model, alias or preset. Default: the first one listed."),
    url: str | None = URL,
) -> None:
    """Print the settings that make a coding agent or Open WebUI work with the gateway."""
    if not (app := CLIENTS.get(client)):
        raise SetupError(f"kvgate has no settings for {client!a}.", f"Name {', '.join(CLIENTS)}.")
    gateway = find_gateway(url)
    gateway = for_people(gateway, client) if app.serves_people else _without_admin_rights(gateway)
    access = ModelAccess.to(gateway.url, gateway.key, _card(gateway, model))
    limits = f"{access.context_tokens:,} tokens, of which {access.output_tokens:,} for output"
    remark(f"{access.model} has a context of {limits}.")
    if warning := app.warning_about(access):
        remark(f"Warning: {warning}")
    if app.sends_tools and _lacks_tool_parser(gateway, access.model):
        access = replace(access, takes_tools=False)
        effect = (
            "these settings switch tools off" if app.serves_people else "this client can't work"
        )
        remark(f"Warning: the engine has no tool parser, so {effect}.")
        remark("Add --enable-auto-tool-choice --tool-call-parser NAME (hermes suits Qwen).")
    remark(app.instruction)
    remark("")
    print(app.settings(access))


def _without_admin_rights(gateway: GatewayClient) -> GatewayClient:
    """Swap an admin's key for its inference key, which is safe to give to another program."""
    if not gateway.key or gateway.call("GET", "/v1/me")["role"] != "admin":
        return gateway
    for key in filter(None, [gateway.key, (local_record(gateway.url) or {}).get("key")]):
        client = replace(gateway, key=inference_key_of(key))
        with suppress(Refusal):
            client.call("GET", "/v1/models")
            return client
    raise SetupError(
        "This is an admin's key, and the gateway has no inference key that stands for it.",
        "Make one with `kvgate key new NAME`, and set it as KVGATE_API_KEY for this command.",
    )


def _card(gateway: GatewayClient, model: str | None) -> dict[str, Any]:
    cards = [gateway.model(model)] if model else gateway.call("GET", "/v1/models")["data"]
    if not cards:
        raise SetupError("The gateway serves this key no model.", "See `kvgate status`.")
    card, name = cards[0], cards[0]["id"]
    if not card.get("max_model_len"):
        # A model that starts on demand tells its context length only once a request has started it.
        remark(f"Waiting for {name} to start.")
        gateway.call("POST", "/tokenize", {"model": name, "prompt": "Hi"})
        card = gateway.model(name)
    if not card.get("max_model_len"):
        cause = printable(f"The engine of {name} has not told its context length.")
        raise SetupError(cause, "Check that it is vLLM, or set the client up by hand.")
    return dict(card)


def _lacks_tool_parser(gateway: GatewayClient, model: str) -> bool:
    """Send a request with a tool, and return whether vLLM refuses it for lack of a tool parser."""
    function = {"name": "noop", "parameters": {"type": "object", "properties": {}}}
    tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "auto"}
    chat = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    probing = replace(gateway, more_headers={"x-kvgate-probe": "1"})
    try:
        probing.call("POST", "/v1/chat/completions", chat | tools)
    except Refusal as refusal:
        if "--tool-call-parser" in refusal.cause:
            return True
        remark(f"Warning: a test request with a tool was refused: {refusal.cause}")
    return False
