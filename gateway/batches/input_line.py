"""Turns one line of a batch's input into a request, accepting the usual names for its fields."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config.files import LineError
from gateway.request.relayed_routes import JSON_PATHS, with_version

MAX_ID_LENGTH = 512
CHAT = "/v1/chat/completions"

# The (name, value) pairs of one CSV row or one JSON line.
Row = Sequence[tuple[str, Any]]

# Data sets name the same field in different ways, so each of these lists holds synonyms.
PROMPT_NAMES = ("prompt", "prompts", "question", "input", "text")
ID_NAMES = ("custom_id", "id")
SYSTEM_NAMES = ("system", "system_prompt")
# Alpaca, Dolly and SQuAD have these two fields. Their text is put in front of the prompt.
INSTRUCTION = "instruction"
CONTEXT = "context"

_OPTIONS_BY_TYPE: dict[Any, str] = {
    str: "model reasoning_effort truncation_side chat_template cache_salt",
    int: """max_tokens max_completion_tokens min_tokens seed top_k n top_logprobs prompt_logprobs
        thinking_token_budget truncate_prompt_tokens""",
    float: """temperature top_p min_p presence_penalty frequency_penalty repetition_penalty
        length_penalty""",
    bool: """logprobs parallel_tool_calls include_reasoning ignore_eos include_stop_str_in_output
        use_beam_search echo skip_special_tokens spaces_between_special_tokens add_special_tokens
        add_generation_prompt continue_final_message return_token_ids return_tokens_as_token_ids""",
    list | dict: """response_format tools chat_template_kwargs logprob_token_ids logit_bias
        structured_outputs stop_token_ids allowed_token_ids bad_words repetition_detection
        media_io_kwargs mm_processor_kwargs vllm_xargs""",
    str | list[str]: "stop",
    str | dict: "tool_choice",
}
# These are the options of vLLM's chat API that a line may have beside its prompt, with their types.
OPTIONS = {name: kind for kind, names in _OPTIONS_BY_TYPE.items() for name in names.split()}

# For each route that generates text, how it renames the chat options such as --max-tokens.
_FIELD_NAMES = {
    CHAT: {},
    "/v1/completions": {},
    "/v1/responses": {"max_tokens": "max_output_tokens", "system": "instructions"},
    "/v1/messages": {"stop": "stop_sequences", "system": "system"},
}


@dataclass(frozen=True)
class Defaults:
    """The command line's system prompt and sampling options, for requests that set none."""

    system: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class InputEntry:
    """One request as the input file gives it."""

    line: int
    custom_id: str
    prompt: str | None = None
    system: str | None = None
    url: str = CHAT
    body: dict[str, Any] = field(default_factory=dict)
    # The names of the line's fields that are left out of the request.
    unused: Collection[str] = ()
    row: Row = ()
    # Only `format_1.py` reads the next two fields, to resume a job that an older release began.
    fields: Mapping[str, Any] = field(default_factory=dict)
    is_table_row: bool = False

    def body_to_send(self, defaults: Defaults) -> dict[str, Any]:
        """Return the request's body, with the defaults filled in and streaming switched off."""
        body = {name: value for name, value in self.body.items() if not name.startswith("stream")}
        if body.get("background"):
            body["background"] = False
        if not body.get("model"):
            body.pop("model", None)
        if self.prompt:
            body["messages"] = [{"role": "user", "content": self.prompt}]
        if (names := _FIELD_NAMES.get(self.url)) is None:
            return body
        sampling = {names.get(name, name): value for name, value in defaults.sampling.items()}
        # A null in the request does not override the command line's value.
        body = sampling | {k: v for k, v in body.items() if v is not None or k not in sampling}
        system, messages = self.system or defaults.system, body.get("messages")
        if system and "system" in names:
            body.setdefault(names["system"], system)
        elif system and isinstance(messages, list) and not _has_system_turn(messages):
            body["messages"] = [{"role": "system", "content": system}, *messages]
        return body


@dataclass
class BadLine(Exception):
    """A fault in one line of a batch's input. Its `code` and `param` are those of OpenAI's API."""

    problem: str
    code: str = "invalid_request"
    param: str | None = None
    hint: str = "Fix or remove it."


@contextmanager
def at_line(path: Path, line: int) -> Iterator[None]:
    """Turn a BadLine into an error that names its file and line."""
    try:
        yield
    except BadLine as fault:
        raise LineError(path, line, fault.problem, fault.hint) from None


def normalize_name(name: str) -> str:
    """Return a field or column name in lower snake case, so that "Custom ID" is `custom_id`."""
    if name.isascii() and name.isidentifier():
        return name.lower()
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def json_row(text: str) -> Row:
    value = _parse(text)
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise BadLine("this is neither an object nor a string")
    return list(value.items())


def from_json(line: int, row: Row, ignored: Collection[str] = ()) -> InputEntry:
    """Build an entry from a JSON line: a prompt, an object with a prompt, or a full request."""
    fields = filled(((normalize_name(name), member) for name, member in row), ignored)
    has_prompt = fields.keys() & {"messages", INSTRUCTION, *PROMPT_NAMES}
    if isinstance(fields.get("body"), dict) or (fields.keys() & {"url", "body"} and not has_prompt):
        return _from_request(line, fields)
    return from_fields(line, fields)


def from_api_line(line: int, text: str, endpoint: str) -> InputEntry:
    """Build an entry from a line of a Batches API file, which must be in OpenAI's exact format."""
    if not isinstance(fields := _parse(text), dict):
        raise BadLine("this is not an object", "invalid_json_line")
    for name in ("custom_id", "url", "body"):
        if fields.get(name) in (None, ""):
            raise BadLine(f"it has no {name}", "missing_required_parameter", name)
    if with_version(fields["url"]) != with_version(endpoint):
        raise BadLine(f"its url must be the batch's endpoint, {endpoint}", "url_mismatch", "url")
    return _from_request(line, fields)


def filled(named: Iterable[tuple[str, Any]], ignored: Collection[str]) -> dict[str, Any]:
    """Return the fields that have a value and are not ignored."""
    fields: dict[str, Any] = {}
    for name, value in named:
        is_blank = isinstance(value, str) and not value.strip() and name not in OPTIONS
        if value is None or is_blank or name in ignored:
            continue
        if name in fields and fields[name] != value:
            raise BadLine(f"two of its fields are named {name[:40]}")
        fields[name] = value
    return fields


def from_fields(line: int, fields: Mapping[str, Any]) -> InputEntry:
    """Build a chat from a prompt or messages, and the fields beside it."""
    rest = dict(fields)
    if has_worked_example(fields):
        del rest["text"]
    entry = InputEntry(
        line, _pop_id(line, rest), system=_pop(rest, SYSTEM_NAMES) or None, fields=fields
    )
    if not isinstance(entry.system, str | None):
        raise BadLine("its system must be text")
    name = next((name for name in ("messages", *PROMPT_NAMES) if name in rest), "")
    turns = rest.get(name)
    if turns and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        entry.body["messages"] = rest.pop(name)
        if entry.system and _has_system_turn(turns):
            raise BadLine("it has a system, and a system turn in its messages too")
    else:
        entry.prompt = _pop_prompt(rest)
    entry.body |= {name: rest.pop(name) for name in sorted(rest.keys() & OPTIONS)}
    entry.unused = rest.keys()
    return entry


def id_of(line: int, row: Row, ignored: Collection[str]) -> str:
    named = ((normalize_name(label), value) for label, value in row)
    return _pop_id(line, filled((each for each in named if each[0] in ID_NAMES), ignored)).strip()


def has_worked_example(fields: Mapping[str, Any]) -> bool:
    """Return whether `text` repeats the question with its answer, as it does in Alpaca's rows."""
    match fields:
        case {"text": str(text), "instruction": str(asked), "output": str(answer)}:
            has_question = asked in text or str(fields.get("input", asked)) in text
            return has_question and text.rstrip().endswith(answer.rstrip())
    return False


def _parse(text: str) -> Any:
    # Data sets that Python wrote may hold NaN or lone surrogates, which msgspec would refuse.
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = f"this is not JSON ({getattr(error, 'msg', 'too large')})"
        hint = "Write one whole object on each line."
        raise BadLine(problem, "invalid_json_line", hint=hint) from None


def _from_request(line: int, fields: dict[str, Any]) -> InputEntry:
    """Build an entry from a line in OpenAI's batch format."""
    method, url = fields.pop("method", "POST"), with_version(fields.pop("url", ""))
    if url not in JSON_PATHS or str(method).upper() != "POST":
        raise BadLine(f"it must POST to a url such as {', '.join(JSON_PATHS[:4])}", param="method")
    if not (isinstance(body := fields.pop("body", ""), dict) and body):
        raise BadLine("its body must be an object with the request in it", param="body")
    return InputEntry(line, _pop_id(line, fields), url=url, body=body, unused=fields.keys())


def _has_system_turn(messages: list[Any]) -> bool:
    return any(isinstance(m, dict) and m.get("role") in ("system", "developer") for m in messages)


def _pop_prompt(fields: dict[str, Any]) -> str:
    """Remove the instruction, the context and the prompt, and return them as one text."""
    own = [name for name in PROMPT_NAMES if name in fields]
    names = [name for name in (INSTRUCTION, CONTEXT, *own[:1]) if name in fields]
    if names in ([], [CONTEXT]):
        raise BadLine("it has no text as its prompt, and no messages")
    if wrong := [name for name in names if not isinstance(fields[name], str)]:
        raise BadLine(f"its {wrong[0]} must be text")
    return "\n\n".join(map(fields.pop, names))


def _pop_id(line: int, fields: dict[str, Any]) -> str:
    if (given := _pop(fields, ID_NAMES)) is None:
        return f"line-{line}"
    if type(given) not in (str, int) or len(str(given)) > MAX_ID_LENGTH:
        problem = f"its id must be a whole number, or up to {MAX_ID_LENGTH} characters"
        raise BadLine(problem, param="custom_id")
    return str(given)


def _pop(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)
