"""Turns one line of a batch's input into a request, accepting the usual names for its fields."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config.files import LineError
from gateway.ingress.relayed_routes import JSON_PATHS, with_version

MAX_ID_LENGTH = 512
CHAT = "/v1/chat/completions"

# If a line has several names from one of these lists, the earliest in the list is used.
PROMPT_NAMES = ("prompt", "prompts", "question", "input", "text")
# In Alpaca's and Dolly's rows, this field says what to do with the text in one of the others.
INSTRUCTION = "instruction"
INPUT_NAMES = ("input", "context")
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
    # kvgate 0.1.0 sent only this part of the prompt. A job that it began goes on in the same way.
    first_release_prompt: str | None = None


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
    has_prompt = fields.keys() & {"messages", INSTRUCTION, *PROMPT_NAMES}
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
    if with_version(value.get("url")) != with_version(endpoint):
        raise BadLine(f"its url must be the batch's endpoint, {endpoint}")
    return _from_request(line, value)


def from_fields(line: int, fields: dict[str, Any]) -> Entry:
    """Build an entry from named fields, and remove the fields that it uses from `fields`."""
    entry = Entry(line, _pop_id(line, fields), system=_pop(fields, SYSTEM_NAMES) or None)
    if not isinstance(entry.system, str | None):
        raise BadLine("its system must be text")
    if isinstance(fields.get("messages"), list) and fields["messages"]:
        prompt = fields.pop("messages")
    elif _is_instruction_row(fields):
        given = next((fields[name] for name in PROMPT_NAMES if name in fields), None)
        entry.first_release_prompt = given if isinstance(given, str) and given.strip() else None
        parts = (fields.pop(INSTRUCTION), _pop(fields, INPUT_NAMES) or "")
        prompt = "\n\n".join(part for part in parts if part.strip())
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


def _is_instruction_row(fields: dict[str, Any]) -> bool:
    instruction = fields.get(INSTRUCTION)
    text = next((fields[name] for name in INPUT_NAMES if name in fields), "")
    prompt_name = next((name for name in PROMPT_NAMES if name in fields), "input")
    is_text = isinstance(instruction, str) and instruction.strip() and isinstance(text, str)
    return bool(is_text) and prompt_name == "input"


def _from_request(line: int, fields: dict[str, Any]) -> Entry:
    """Build an entry from a line in OpenAI's batch format."""
    method = fields.pop("method", "POST")
    url = with_version(fields.pop("url", ""))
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
