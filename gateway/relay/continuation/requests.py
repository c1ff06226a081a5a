"""Builds the request that makes a second worker go on from the output so far.

These functions parse the client's whole body, so for a large one they run in a helper process.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.relay.continuation import messages_as_chat
from gateway.relay.continuation.messages_as_chat import Rules
from gateway.relay.continuation.output import MAX_STOP_CHARS, Output
from gateway.relay.continuation.splice import CannotContinue, Json, expecting_shape
from gateway.relay.continuation.tokenizer import QUESTION, template_variables
from gateway.request.parse import parse
from gateway.request.relayed_routes import DEFAULT_COMPLETION_TOKENS

# To count the tokens that the output adds to a prompt, only this much of its end is tokenized.
_PROMPT_TAIL_CHARS = 256

_GRAMMARS = (
    *("structured_outputs", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# With one of these options, the reply or the prompt would differ from that of an unbroken stream.
_UNSUPPORTED = (
    *("prompt_embeds", "return_token_ids", "truncate_prompt_tokens", "enable_response_messages"),
)
_CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


@dataclass(slots=True)
class ResumePlan:
    """A request for the second worker, without the fields that need the output's token count."""

    body: bytes = b""
    # This is the output so far, which the second worker continues.
    text: str = ""
    # If the client asked for `echo`, `text` begins with this copy of the prompt.
    echo: str = ""
    stops: list[str] = field(default_factory=list)
    # vLLM holds back this many characters of its output, in case they begin a stop string.
    held_chars: int = 0
    # Each API has its own name for `max_tokens`, such as `max_output_tokens`.
    limit_field: str = "max_tokens"
    max_tokens: int | None = None
    min_tokens: int = 0
    # /tokenize gets a prompt without and with the output, to count the tokens that the output adds.
    before: Json = field(default_factory=dict)
    after: Json = field(default_factory=dict)
    # If the client gave its prompt as token ids, the output's ids must be appended to these.
    prompt_ids: list[int] | None = None
    # On /v1/messages, workers differ in where they put a system message that is not the first.
    has_later_system_message: bool = False
    # With thinking disabled, these template variables help to find the worker's `reasoning_effort`.
    variables_without_thinking: Json | None = None


# A builder changes the client's request into the second worker's, and fills in the plan.
Builder = Callable[[Json, Output, ResumePlan], Json]


def plan(raw: bytes, build: Builder, output: Output, max_values: int = sys.maxsize) -> ResumePlan:
    """Return the plan for continuing the request in `raw`, or raise CannotContinue."""
    with expecting_shape("the request"):
        result = ResumePlan()
        request = build(parse(raw, max_values), output, result)
        if (limit := request.pop(result.limit_field, None)) is not None:
            result.max_tokens = int(limit)
        result.min_tokens = int(request.pop("min_tokens", None) or 0)
        result.body = json.dumps(request, ensure_ascii=False).encode(errors="surrogatepass")
        return result


def chat(request: Json, output: Output, plan: ResumePlan) -> Json:
    if request.get("max_completion_tokens") is not None:
        # vLLM ignores `max_tokens` if `max_completion_tokens` is set.
        plan.limit_field = "max_completion_tokens"
        request.pop("max_tokens", None)
    if not _resumes(request, output, plan):
        return request
    turns, has_prefill = request["messages"], request.get("continue_final_message")
    if not (has_prefill or request.get("add_generation_prompt", True)):
        raise CannotContinue("it has no generation prompt")
    if request.pop("echo", None) and turns[-1]["role"] == "assistant":
        _note_echo(turns[-1].get("content") or "", plan)
    prefill = turns.pop() if has_prefill else None
    turns.append(_assistant_message(plan, output, prefill))
    _add_chat_stand_ins(plan, request, request.get("reasoning_effort"), prefill, turns[-1])
    return request | _CONTINUE


def messages(request: Json, output: Output, plan: ResumePlan, rules: Rules | None = None) -> Json:
    plan.has_later_system_message = any(turn["role"] == "system" for turn in request["messages"])
    if messages_as_chat.disables_thinking(request):
        plan.variables_without_thinking = template_variables(request, None)
    return chat(messages_as_chat.as_chat(request, rules or Rules()), output, plan)


def completion(request: Json, output: Output, plan: ResumePlan) -> Json:
    if request.get("max_tokens") is None:
        request["max_tokens"] = DEFAULT_COMPLETION_TOKENS
    prompt = request["prompt"]
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise CannotContinue("it has several choices")
        [prompt] = prompt
    if not _resumes(request, output, plan):
        return request
    if request.pop("echo", None):
        _note_echo(prompt, plan)
    text, tail = plan.text.removeprefix(plan.echo), ""
    if isinstance(prompt, list):
        plan.prompt_ids = prompt
        del request["prompt"]
    else:
        request["prompt"], tail = prompt + text, prompt[-_PROMPT_TAIL_CHARS:]
    common = {"add_special_tokens": False}
    plan.before, plan.after = (common | {"prompt": each} for each in (tail, tail + text))
    return request


def response(request: Json, output: Output, plan: ResumePlan) -> Json:
    plan.limit_field = "max_output_tokens"
    if request.get("background"):
        raise CannotContinue("it has `background`")
    if not _resumes(request, output, plan):
        return request
    items, prefill = request["input"], None
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if items and _is_unfinished(items[-1]):
        if (last := items.pop()).get("role") != "assistant":
            raise CannotContinue("it continues reasoning")
        content = last["content"]
        prefill = {"role": "assistant", "content": content}
        if not isinstance(content, str):
            prefill["content"] = content[0]["text"]
    if output.reasoning:
        thought = {"type": "reasoning_text", "text": output.reasoning}
        items.append({"id": "rs_0", "type": "reasoning", "summary": [], "content": [thought]})
    message = _assistant_message(plan, output, prefill)
    # vLLM continues the last message, and starts no new turn, if its status is `in_progress`.
    part = {"type": "output_text", "text": message["content"], "annotations": []}
    item = {"id": "msg_0", "type": "message", "role": "assistant", "status": "in_progress"}
    items.append(item | {"content": [part]})
    effort = (request.get("reasoning") or {}).get("effort")
    _add_chat_stand_ins(plan, request, effort, prefill, message)
    # The second worker would store only its own part of the text, so it must store nothing.
    return request | {"input": items, "store": False}


def _resumes(request: Json, output: Output, plan: ResumePlan) -> bool:
    """Set `plan.text`. Return False if no text was sent yet, so the request can just be repeated.

    Raise CannotContinue if the second worker can't pick up where the first has stopped.
    """
    if (request.get("n") or 1) > 1 or request.get("use_beam_search"):
        raise CannotContinue("it has several choices")
    if not output.text:
        return False
    if _has_grammar(request):
        raise CannotContinue("it has a grammar")
    for name in _UNSUPPORTED:
        if request.get(name):
            raise CannotContinue(f"it has `{name}`")
    if request.get("include_reasoning") is False:
        raise CannotContinue("its reasoning is hidden")
    stop = request.get("stop") or []
    plan.stops = [stop] if isinstance(stop, str) else list(stop)
    if sum(map(len, plan.stops)) > MAX_STOP_CHARS:
        raise CannotContinue(f"its stop strings have over {MAX_STOP_CHARS} characters")
    if plan.stops and not request.get("include_stop_str_in_output"):
        plan.held_chars = max(map(len, plan.stops)) - 1
    plan.text = output.to_resume(plan.held_chars)
    return True


def _has_grammar(request: Json) -> bool:
    formats = (request.get("response_format"), (request.get("text") or {}).get("format"))
    return (
        any(request.get(name) for name in _GRAMMARS)
        or any(each and each["type"] != "text" for each in formats)
        or request.get("tool_choice") not in (None, "auto", "none")
    )


def _is_unfinished(item: Json) -> bool:
    may_be = item.get("type", "message") in ("message", "reasoning")
    return may_be and item.get("status") in ("in_progress", "incomplete")


def _note_echo(prompt: object, plan: ResumePlan) -> None:
    if not (isinstance(prompt, str) and plan.text.startswith(prompt)):
        raise CannotContinue("its `echo` is not the text of its prompt")
    plan.echo = prompt


def _assistant_message(plan: ResumePlan, output: Output, prefill: Json | None) -> Json:
    message = {"role": "assistant"} | (prefill or {})
    content, text = message.get("content") or "", plan.text.removeprefix(plan.echo)
    if isinstance(content, str):
        message["content"] = content + text
    else:
        # Extend the last content part, since a template may put a line break before a new one.
        message["content"] = [*content[:-1], content[-1] | {"text": content[-1]["text"] + text}]
    if output.reasoning:
        message["reasoning"] = message["reasoning_content"] = output.reasoning
    return message


def _add_chat_stand_ins(
    plan: ResumePlan, request: Json, effort: str | None, prefill: Json | None, message: Json
) -> None:
    """Build a tiny chat for /tokenize. The output adds as many tokens to it as to the real one."""
    common = {
        "chat_template": request.get("chat_template"),
        "chat_template_kwargs": template_variables(request, effort),
    }
    plan.before = common | {"messages": [QUESTION]}
    if prefill:
        plan.before = common | _CONTINUE | {"messages": [QUESTION, prefill]}
    plan.after = common | _CONTINUE | {"messages": [QUESTION, message]}
