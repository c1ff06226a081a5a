"""Turns one line of a batch's input into a request, accepting the usual names for its fields."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config.files import LineError
from gateway.ingress.relayed_routes import JSON_PATHS

MAX_ID_LENGTH = 512
CHAT = "/v1/chat/completions"

# If a line has several names from one of these lists, the earliest in the list is used.
PROMPT_NAMES = ("prompt", "prompts", "question", "input", "text")
ID_NAMES = ("custom_id", "id")
SYSTEM_NAMES = ("system", "system_prompt")
# Keep these request options in this order. The order affects the hash that identifies a job, and an
# interrupted job resumes only if its hash is unchanged.
_OPTIONS = (
    *("model", "max_tokens", "temperature", "top_p", "seed", "stop", "response_format", "tools"),
    *("max_completion_tokens", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "tool_choice", "reasoning_effort", "chat_template_kwargs"),
)


@dataclass(slots=True)
class Entry:
    """One request as the input file gives it, before the command's defaults are added."""

    line: int
    custom_id: str
    prompt: str | None = None
    system: str | None = None
    url: str = CHAT
    body: dict[str, Any] = field(default_factory=dict)
    # These fields of the input line are not sent to the model.
    unused: Collection[str] = ()


class BadLine(Exception):
    """A fault in one line of a batch's input. The file and line number are added later."""

    def at(self, path: Path, line: int) -> LineError:
        return LineError(path, line, str(self), "Fix or remove it.")


def normalize_name(name: str) -> str:
    """Return a field or column name in lower snake case, so that "Custom ID" is `custom_id`."""
    if name.isascii() and name.isidentifier():
        return name.lower()
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def from_json(line: int, value: Any) -> Entry:
    """Build an entry from one JSON line: a prompt, an object with a prompt, or a full request."""
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise BadLine("this is neither an object nor a string")
    fields = {normalize_name(name): member for name, member in value.items() if member is not None}
    has_prompt = fields.keys() & {"messages", *PROMPT_NAMES}
    if isinstance(fields.get("body"), dict) or (fields.keys() & {"url", "body"} and not has_prompt):
        return _from_request(line, fields)
    options = {name: fields.pop(name) for name in _OPTIONS if name in fields}
    entry = from_fields(line, fields)
    entry.body |= options
    return entry


def from_api_line(line: int, value: Any, endpoint: str) -> Entry:
    """Build an entry from a line of a file for the Batches API, which takes no other spellings."""
    if not isinstance(value, dict):
        raise BadLine("this is not an object")
    if value.get("custom_id") in (None, ""):
        raise BadLine("it has no custom_id")
    if value.get("url") != endpoint:
        raise BadLine(f"its url must be the batch's endpoint, {endpoint}")
    return _from_request(line, value)


def from_fields(line: int, fields: dict[str, Any]) -> Entry:
    """Build an entry from named fields, and remove the fields that it uses from `fields`."""
    entry = Entry(line, _pop_id(line, fields), system=_pop(fields, SYSTEM_NAMES) or None)
    if not isinstance(entry.system, str | None):
        raise BadLine("its system must be text")
    if isinstance(fields.get("messages"), list) and fields["messages"]:
        prompt = fields.pop("messages")
    else:
        prompt = _pop(fields, PROMPT_NAMES)
    if isinstance(prompt, list) and prompt and all(isinstance(turn, dict) for turn in prompt):
        entry.body["messages"] = prompt
    elif isinstance(prompt, str) and prompt.strip():
        entry.prompt = prompt
    else:
        raise BadLine("it has no text as its prompt, and no messages")
    entry.unused = [name for name, value in fields.items() if value != ""]
    return entry


def _from_request(line: int, fields: dict[str, Any]) -> Entry:
    """Build an entry from a line in OpenAI's batch format."""
    method = fields.pop("method", "POST")
    url = fields.pop("url", "")
    body = fields.pop("body", "")
    if url not in JSON_PATHS or str(method).upper() != "POST":
        raise BadLine(f"it must POST to a url such as {', '.join(JSON_PATHS[:4])}")
    if not (isinstance(body, dict) and body):
        raise BadLine("its body must be an object with the request in it")
    return Entry(line, _pop_id(line, fields), url=url, body=body, unused=fields)


def _pop_id(line: int, fields: dict[str, Any]) -> str:
    given = _pop(fields, ID_NAMES)
    if given in (None, ""):
        return f"line-{line}"
    if type(given) not in (str, int) or len(str(given)) > MAX_ID_LENGTH:
        raise BadLine(f"its id must be a whole number, or up to {MAX_ID_LENGTH} characters")
    return str(given)


def _pop(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove and return the first of the named fields that is present, or return None."""
    return next((fields.pop(name) for name in names if name in fields), None)
