"""What one line of a file asks for, by the names that people give its fields."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines.errors import SetupError
from gateway.ingress.relayed_routes import ROUTES

MAX_ID_LENGTH = 512
CHAT = "/v1/chat/completions"

# Of each kind, the first that is present counts.
PROMPT_NAMES = ("prompt", "prompts", "question", "input", "text")
ID_NAMES = ("custom_id", "id")
SYSTEM_NAMES = ("system", "system_prompt")
_OPTIONS = (  # their order is part of a job's identity
    *("model", "max_tokens", "temperature", "top_p", "seed", "stop", "response_format", "tools"),
    *("max_completion_tokens", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "tool_choice", "reasoning_effort", "chat_template_kwargs"),
)
_URLS = [route.path for route in ROUTES if not route.multipart]


@dataclass(slots=True)
class Entry:
    line: int
    custom_id: str
    prompt: str | None = None
    system: str | None = None
    url: str = CHAT
    body: dict[str, Any] = field(default_factory=dict)
    unused: Collection[str] = ()  # fields of the line that are not sent


class BadLine(Exception):
    def at(self, path: Path, line: int) -> SetupError:
        return SetupError(f"{path}, line {line}: {self}.", "Mend or remove it.")


def plain(name: str) -> str:
    """A heading, however it was typed."""
    if name.isascii() and name.isidentifier():
        return name.lower()
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def from_json(line: int, value: Any) -> Entry:
    if not isinstance(value := {"prompt": value} if isinstance(value, str) else value, dict):
        raise BadLine("this is neither an object nor a string")
    fields = {plain(name): member for name, member in value.items() if member is not None}
    has_prompt = fields.keys() & {"messages", *PROMPT_NAMES}
    if isinstance(fields.get("body"), dict) or (fields.keys() & {"url", "body"} and not has_prompt):
        return _from_request(line, fields)
    options = {name: fields.pop(name) for name in _OPTIONS if name in fields}
    entry = from_fields(line, fields)
    entry.body |= options
    return entry


def from_fields(line: int, fields: dict[str, Any]) -> Entry:
    """It takes from `fields` those that it uses."""
    entry = Entry(line, _take_id(line, fields), system=_take(fields, SYSTEM_NAMES) or None)
    if not isinstance(entry.system, str | None):
        raise BadLine("its system must be text")
    is_chat = isinstance(fields.get("messages"), list) and fields["messages"]
    prompt = fields.pop("messages") if is_chat else _take(fields, PROMPT_NAMES)
    if isinstance(prompt, list) and prompt and all(isinstance(turn, dict) for turn in prompt):
        entry.body["messages"] = prompt
    elif isinstance(prompt, str) and prompt.strip():
        entry.prompt = prompt
    else:
        raise BadLine("it has no text as its prompt, and no messages")
    entry.unused = [name for name, value in fields.items() if value != ""]
    return entry


def _from_request(line: int, fields: dict[str, Any]) -> Entry:
    """OpenAI's batch format."""
    method, url, body = fields.pop("method", "POST"), fields.pop("url", ""), fields.pop("body", "")
    if url not in _URLS or str(method).upper() != "POST":
        raise BadLine(f"it must POST to a url among {', '.join(_URLS[:4])} and their like")
    if not (isinstance(body, dict) and body):
        raise BadLine("its body must be an object with the request in it")
    return Entry(line, _take_id(line, fields), url=url, body=body, unused=fields)


def _take_id(line: int, fields: dict[str, Any]) -> str:
    if (given := _take(fields, ID_NAMES)) in (None, ""):
        return f"line-{line}"
    if type(given) not in (str, int) or len(str(given)) > MAX_ID_LENGTH:
        raise BadLine(f"its id must be a whole number, or up to {MAX_ID_LENGTH} characters")
    return str(given)


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)
