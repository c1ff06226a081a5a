"""Builds the request that makes a second worker go on from the output so far.

These functions parse the client's whole body, so for a large one they run in a helper process.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.proxy.continuation.messages_as_chat import as_chat
from gateway.proxy.continuation.splice import CannotContinue, Json, Output, expecting_shape

# vLLM's /v1/completions stops after this many tokens if the request has no `max_tokens`.
DEFAULT_COMPLETION_TOKENS = 16
# This bounds the time that it takes to compare the stop strings with the end of the text.
MAX_STOP_CHARS = 4096
# The tokens that a text adds to a prompt depend only on the last characters of that prompt.
_PROMPT_TAIL_CHARS = 256

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens")
_GRAMMARS = (
    *("structured_outputs", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# With one of these options, the reply or the prompt would differ from that of an unbroken stream.
_UNSUPPORTED = (
    *("echo", "use_beam_search", "prompt_embeds", "return_token_ids", "truncate_prompt_tokens"),
    *("background", "previous_response_id", "enable_response_messages"),
)
_CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


@dataclass(slots=True)
class Plan:
    """A request for the second worker, less the fields that depend on a count of tokens."""

    body: bytes = b""
    # The client's limits on the output's tokens, by their fields' names.
    limits: dict[str, int] = field(default_factory=dict)
    # Two requests for /tokenize: a short prompt like the client's, without and with the output.
    before: Json = field(default_factory=dict)
    after: Json = field(default_factory=dict)
    # If the client gave its prompt as token ids, the output's ids must be appended to these.
    prompt_ids: list[int] | None = None


Builder = Callable[[Json, Output], tuple[Json, Plan]]


def plan(raw: bytes, build: Builder, output: Output) -> Plan | str:
    """Return the plan for continuing the request in `raw`, or the reason why there is none."""
    try:
        with expecting_shape("the request"):
            request, result = build(json.loads(raw), output)
            for name in _LIMITS:
                if request.get(name) is not None:
                    result.limits[name] = int(request.pop(name))
            result.body = json.dumps(request, ensure_ascii=False).encode(errors="surrogatepass")
            return result
    except CannotContinue as reason:
        return str(reason)


def chat(request: Json, output: Output) -> tuple[Json, Plan]:
    _check(request, output)
    has_prefill = request.get("continue_final_message")
    if not (has_prefill or request.get("add_generation_prompt", True)):
        raise CannotContinue("it has no generation prompt")
    if not output.text:
        return request, Plan()
    prefill = request["messages"].pop() if has_prefill else None
    message = _assistant_message(output, prefill)
    request["messages"].append(message)
    stand_ins = _chat_stand_ins(request, request.get("reasoning_effort"), prefill, message)
    return request | _CONTINUE, stand_ins


def messages(request: Json, output: Output) -> tuple[Json, Plan]:
    as_chat_request = as_chat(request)
    if output.reasoning and as_chat_request.get("reasoning_effort") == "none":
        # Older versions of vLLM ignore `thinking`.
        del as_chat_request["reasoning_effort"]
    return chat(as_chat_request, output)


def completion(request: Json, output: Output) -> tuple[Json, Plan]:
    _check(request, output)
    request.setdefault("max_tokens", DEFAULT_COMPLETION_TOKENS)
    prompt = request["prompt"]
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise CannotContinue("it has several choices")
        [prompt] = prompt
    common = {"add_special_tokens": False}
    if isinstance(prompt, list):
        del request["prompt"]
        return request, Plan(after=common | {"prompt": output.text}, prompt_ids=prompt)
    request["prompt"] = prompt + output.text
    tail = prompt[-_PROMPT_TAIL_CHARS:]
    before, after = (common | {"prompt": text} for text in (tail, tail + output.text))
    return request, Plan(before=before, after=after)


def response(request: Json, output: Output) -> tuple[Json, Plan]:
    if not output.text:
        if request.get("background"):
            raise CannotContinue("it has `background`")
        return request, Plan()
    _check(request, output)
    if "message.output_text.logprobs" in (request.get("include") or ()):
        raise CannotContinue("it asks for logprobs")
    items = request["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if items and items[-1].get("status") in ("in_progress", "incomplete"):
        raise CannotContinue("it continues a message itself")
    if output.reasoning:
        thought = {"type": "reasoning_text", "text": output.reasoning}
        items.append({"id": "rs_0", "type": "reasoning", "summary": [], "content": [thought]})
    # vLLM continues a last message that is in progress.
    part = {"type": "output_text", "text": output.text, "annotations": []}
    item = {"id": "msg_0", "type": "message", "role": "assistant", "status": "in_progress"}
    items.append(item | {"content": [part]})
    effort = (request.get("reasoning") or {}).get("effort")
    stand_ins = _chat_stand_ins(request, effort, None, _assistant_message(output, None))
    # The second worker would store only its own part of the text, so it must store nothing.
    return request | {"input": items, "store": False}, stand_ins


def _check(request: Json, output: Output) -> None:
    """Raise CannotContinue if the second worker can't pick up where the first has stopped."""
    if (request.get("n") or 1) > 1 or (request.get("best_of") or 1) > 1:
        raise CannotContinue("it has several choices")
    if _has_grammar(request):
        raise CannotContinue("it has a grammar")
    for name in _UNSUPPORTED:
        if request.get(name):
            raise CannotContinue(f"it has `{name}`")
    if request.get("include_reasoning") is False:
        raise CannotContinue("its reasoning is hidden")
    _check_stop_strings(request.get("stop") or [], output.text)


def _check_stop_strings(stop: str | list[str], text: str) -> None:
    """An engine looks for stop strings only in its own output, so it would miss one on the seam."""
    stops = [stop] if isinstance(stop, str) else stop
    if sum(map(len, stops)) > MAX_STOP_CHARS:
        raise CannotContinue(f"its stop strings have over {MAX_STOP_CHARS} characters")
    if any(text.endswith(each[:length]) for each in stops for length in range(1, len(each))):
        raise CannotContinue("the text ends in what may be the start of a stop string")


def _has_grammar(request: Json) -> bool:
    formats = (request.get("response_format"), (request.get("text") or {}).get("format"))
    return (
        any(request.get(name) for name in _GRAMMARS)
        or any(each and each["type"] != "text" for each in formats)
        or request.get("tool_choice") not in (None, "auto", "none")
    )


def _assistant_message(output: Output, prefill: Json | None) -> Json:
    message = {"role": "assistant", "content": ""} | (prefill or {})
    message["content"] = message["content"] + output.text
    if output.reasoning:
        message["reasoning"] = message["reasoning_content"] = output.reasoning
    return message


def _chat_stand_ins(request: Json, effort: str | None, prefill: Json | None, message: Json) -> Plan:
    """Describe a one-line conversation, to which the output adds what it adds to the client's."""
    variables = request.get("chat_template_kwargs") or {}
    # /tokenize has no `reasoning_effort`, so set the template's variables as vLLM would from it.
    if effort:
        variables = {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": effort}
    common = {"chat_template": request.get("chat_template"), "chat_template_kwargs": variables}
    question = {"role": "user", "content": "Hi"}
    before = common | {"messages": [question]}
    if prefill:
        before = common | _CONTINUE | {"messages": [question, prefill]}
    return Plan(before=before, after=common | _CONTINUE | {"messages": [question, message]})
