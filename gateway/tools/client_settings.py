"""Writes the settings with which coding agents and Open WebUI use a gateway."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# Agents ask for this many output tokens, if they are not told that the model has fewer.
MAX_OUTPUT_TOKENS = 32_000
# vLLM refuses a request whose prompt and output limit together are over the context.
OUTPUT_SHARE = 1 / 4
_CLAUDE_CODE_MODELS = ("MODEL", *(f"DEFAULT_{name}_MODEL" for name in ("OPUS", "SONNET", "HAIKU")))


@dataclass(frozen=True)
class Connection:
    url: str
    key: str
    model: str
    context_tokens: int
    output_tokens: int

    @classmethod
    def to(cls, url: str, key: str | None, card: Mapping[str, Any]) -> "Connection":
        """`card` is the model's entry in /v1/models, which must have its `max_model_len`."""
        context_tokens = int(card["max_model_len"])
        ceiling = card.get("max_tokens") or MAX_OUTPUT_TOKENS
        output_tokens = min(ceiling, int(OUTPUT_SHARE * context_tokens))
        return cls(url, key or "none", card["id"], context_tokens, output_tokens)

    @property
    def input_tokens(self) -> int:
        return self.context_tokens - self.output_tokens


@dataclass(frozen=True)
class Client:
    settings: Callable[[Connection], str]
    # What the user does with the settings.
    instruction: str
    sends_tools: bool = True
    # With a shorter context, the client's own prompt leaves too little room for work.
    min_context_tokens: int = 0


def claude_code_model_variables(connection: Connection) -> dict[str, str]:
    return {
        **{f"ANTHROPIC_{name}": connection.model for name in _CLAUDE_CODE_MODELS},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(connection.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(connection.output_tokens),
    }


def _claude_code(connection: Connection) -> str:
    address = {"ANTHROPIC_BASE_URL": connection.url, "ANTHROPIC_AUTH_TOKEN": connection.key}
    # Claude Code would send a key for Anthropic's own API to the gateway too.
    return _exports(address | claude_code_model_variables(connection)) + "\nunset ANTHROPIC_API_KEY"


def _codex(connection: Connection) -> str:
    settings = {
        "model": connection.model,
        "model_provider": "kvgate",
        "model_context_window": connection.context_tokens,
        "model_auto_compact_token_limit": connection.input_tokens,
        # vLLM has no search tool.
        "web_search": "disabled",
    }
    provider = {
        "name": "kvgate",
        "base_url": f"{connection.url}/v1",
        "wire_api": "responses",
        "experimental_bearer_token": connection.key,
    }
    return f"{_toml(settings)}\n\n[model_providers.kvgate]\n{_toml(provider)}"


def _opencode(connection: Connection) -> str:
    limit = {"context": connection.context_tokens, "output": connection.output_tokens}
    provider = {
        "name": "kvgate",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{connection.url}/v1", "apiKey": connection.key},
        "models": {connection.model: {"name": connection.model, "limit": limit}},
    }
    model = f"kvgate/{connection.model}"
    settings = {"model": model, "small_model": model, "provider": {"kvgate": provider}}
    return json.dumps(settings, indent=2)


def _aider(connection: Connection) -> str:
    model = f"openai/{connection.model}"
    metadata = {
        "max_input_tokens": connection.input_tokens,
        "max_output_tokens": connection.output_tokens,
        "max_tokens": connection.output_tokens,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    address = {
        "AIDER_OPENAI_API_BASE": f"{connection.url}/v1",
        "AIDER_OPENAI_API_KEY": connection.key,
    }
    lines = [
        _exports(address | {"AIDER_MODEL": model}),
        # aider reads a model's limits only from a file.
        'export AIDER_MODEL_METADATA_FILE="$(mktemp)"',
        f'printf %s {shlex.quote(json.dumps({model: metadata}))} > "$AIDER_MODEL_METADATA_FILE"',
    ]
    return "\n".join(lines)


def _open_webui(connection: Connection) -> str:
    return _exports(
        {
            "OPENAI_API_BASE_URL": f"{connection.url}/v1",
            "OPENAI_API_KEY": connection.key,
            "DEFAULT_MODELS": connection.model,
            "ENABLE_OLLAMA_API": "false",
        }
    )


def _exports(variables: Mapping[str, str]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


def _toml(values: Mapping[str, object]) -> str:
    # JSON's strings and numbers are valid TOML.
    pairs = ((name, json.dumps(value, ensure_ascii=False)) for name, value in values.items())
    return "\n".join(f"{name} = {value}" for name, value in pairs)


CLIENTS = {
    "claude-code": Client(
        _claude_code, "Run these lines in your shell, then `claude`.", min_context_tokens=48_000
    ),
    "codex": Client(
        _codex,
        "Put this at the top of ~/.codex/config.toml, then run `codex`.",
        min_context_tokens=24_000,
    ),
    "opencode": Client(
        _opencode,
        "Save this as ~/.config/opencode/opencode.json, then run `opencode`.",
        min_context_tokens=24_000,
    ),
    "aider": Client(_aider, "Run these lines in your shell, then `aider`.", sends_tools=False),
    "open-webui": Client(
        _open_webui,
        "Start Open WebUI with these variables, or add the URL and the key under Admin Panel, "
        "Settings, Connections. From a container, use this machine's name in the URL.",
    ),
}
