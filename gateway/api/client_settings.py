"""Writes the settings with which coding agents and Open WebUI use a gateway."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# A coding agent gets this output limit, unless a preset or a short context calls for another.
MAX_OUTPUT_TOKENS = 32_000
# At most this share of the context is set aside for output, since vLLM refuses a request whose
# prompt and `max_tokens` together exceed the context.
OUTPUT_SHARE = 1 / 4
# Below this context, Open WebUI's built-in tools are turned off: they add 5,000 tokens to a chat.
OPEN_WEBUI_TOOLS_CONTEXT_TOKENS = 16_000
_CLAUDE_CODE_MODELS = ("MODEL", *(f"DEFAULT_{name}_MODEL" for name in ("OPUS", "SONNET", "HAIKU")))


@dataclass(frozen=True)
class ModelAccess:
    """Holds what a client must know to use one model of a gateway."""

    url: str
    key: str
    model: str
    context_tokens: int
    output_tokens: int
    # Without a tool parser, vLLM refuses a chat that offers tools.
    takes_tools: bool = True

    @classmethod
    def to(cls, url: str, key: str | None, card: Mapping[str, Any]) -> "ModelAccess":
        """`card` is the model's entry in /v1/models, which must have its `max_model_len`."""
        context_tokens = int(card["max_model_len"])
        ceiling = card.get("max_tokens") or MAX_OUTPUT_TOKENS
        output_tokens = min(ceiling, int(OUTPUT_SHARE * context_tokens))
        return cls(url, key or "none", card["id"], context_tokens, output_tokens)

    @property
    def input_tokens(self) -> int:
        return self.context_tokens - self.output_tokens


@dataclass(frozen=True)
class ClientApp:
    settings: Callable[[ModelAccess], str]
    # This tells the user what to do with the settings.
    instruction: str
    sends_tools: bool = True
    # The app has many users and names one in each request, so its key needs `per_user`.
    serves_people: bool = False
    # With a shorter context, the client's own prompt leaves too little room for work.
    min_context_tokens: int = 0

    def warning_about(self, access: ModelAccess) -> str | None:
        if access.context_tokens < (needed := self.min_context_tokens):
            return f"This client needs about {needed:,} tokens of context. Raise --max-model-len."
        return None


def claude_code_model_variables(access: ModelAccess) -> dict[str, str]:
    return {
        **{f"ANTHROPIC_{name}": access.model for name in _CLAUDE_CODE_MODELS},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(access.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(access.output_tokens),
    }


def _claude_code(access: ModelAccess) -> str:
    address = {"ANTHROPIC_BASE_URL": access.url, "ANTHROPIC_AUTH_TOKEN": access.key}
    # If ANTHROPIC_API_KEY stayed set, Claude Code would send that key to the gateway too.
    return _exports(address | claude_code_model_variables(access)) + "\nunset ANTHROPIC_API_KEY"


def _codex(access: ModelAccess) -> str:
    settings = {
        "model": access.model,
        "model_provider": "kvgate",
        "model_context_window": access.context_tokens,
        "model_auto_compact_token_limit": access.input_tokens,
        # vLLM has no search tool.
        "web_search": "disabled",
    }
    provider = {
        "name": "kvgate",
        "base_url": f"{access.url}/v1",
        "wire_api": "responses",
        "experimental_bearer_token": access.key,
    }
    return f"{_toml(settings)}\n\n[model_providers.kvgate]\n{_toml(provider)}"


def _opencode(access: ModelAccess) -> str:
    limit = {"context": access.context_tokens, "output": access.output_tokens}
    provider = {
        "name": "kvgate",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{access.url}/v1", "apiKey": access.key},
        "models": {access.model: {"name": access.model, "limit": limit}},
    }
    model = f"kvgate/{access.model}"
    settings = {"model": model, "small_model": model, "provider": {"kvgate": provider}}
    return json.dumps(settings, indent=2)


def _aider(access: ModelAccess) -> str:
    model = f"openai/{access.model}"
    metadata = {
        "max_input_tokens": access.input_tokens,
        "max_output_tokens": access.output_tokens,
        "max_tokens": access.output_tokens,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    address = {
        "AIDER_OPENAI_API_BASE": f"{access.url}/v1",
        "AIDER_OPENAI_API_KEY": access.key,
    }
    lines = [
        _exports(address | {"AIDER_MODEL": model}),
        # By default aider's repository map changes with each message, which defeats prefix caching.
        _exports({"AIDER_MAP_REFRESH": "files"}),
        # aider reads a model's limits only from a file.
        'export AIDER_MODEL_METADATA_FILE="$(mktemp)"',
        f'printf %s {shlex.quote(json.dumps({model: metadata}))} > "$AIDER_MODEL_METADATA_FILE"',
    ]
    return "\n".join(lines)


def _open_webui(access: ModelAccess) -> str:
    variables = {
        "OPENAI_API_BASE_URL": f"{access.url}/v1",
        "OPENAI_API_KEY": access.key,
        # Open WebUI then marks its own requests, such as for a chat's title, so they can wait.
        "OPENAI_API_CONFIGS": json.dumps({"0": {"headers": {"X-OpenWebUI-Task": "{{TASK}}"}}}),
        "ENABLE_FORWARD_USER_INFO_HEADERS": "true",
        # Without this, Open WebUI shows a model only to its admins, until one of them shares it.
        "BYPASS_MODEL_ACCESS_CONTROL": "true",
        "DEFAULT_MODELS": access.model,
        "ENABLE_OLLAMA_API": "false",
    }
    if not access.takes_tools or access.context_tokens < OPEN_WEBUI_TOOLS_CONTEXT_TOKENS:
        variables["DEFAULT_MODEL_METADATA"] = json.dumps({"capabilities": {"builtin_tools": False}})
    return _exports(variables)


def _exports(variables: Mapping[str, str]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


def _toml(values: Mapping[str, object]) -> str:
    # JSON's strings and numbers are valid TOML.
    pairs = ((name, json.dumps(value, ensure_ascii=False)) for name, value in values.items())
    return "\n".join(f"{name} = {value}" for name, value in pairs)


CLIENTS = {
    "claude-code": ClientApp(
        _claude_code, "Run these lines in your shell, then `claude`.", min_context_tokens=48_000
    ),
    "codex": ClientApp(
        _codex,
        "Put this at the top of ~/.codex/config.toml, then run `codex`.",
        min_context_tokens=24_000,
    ),
    "opencode": ClientApp(
        _opencode,
        "Save this as ~/.config/opencode/opencode.json, then run `opencode`.",
        min_context_tokens=24_000,
    ),
    "aider": ClientApp(_aider, "Run these lines in your shell, then `aider`.", sends_tools=False),
    "open-webui": ClientApp(
        _open_webui,
        "Start Open WebUI with these variables. From a container, use this machine's name in the "
        "URL. If it has run before, also enter the URL, the key and the header under Admin Panel, "
        "Settings, Connections.",
        serves_people=True,
    ),
}
