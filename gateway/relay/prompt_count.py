"""Asks a worker for a prompt's token count, if the client left before any reply gave it.

A guess from the body's size misses what the chat template adds, and is several times too low for
dense text. A key could then exceed its budget by abandoning requests.
"""

import json
import sys
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from engines.vllm.client import EngineClient, EngineFault
from gateway.errors import BadRequest
from gateway.relay.continuation.splice import CannotContinue, Json, expecting_shape
from gateway.relay.continuation.tokenizer import template_variables
from gateway.relay.relay import RelayRequest
from gateway.request.parse import parse
from gateway.request.parse_queue import ParseQueue

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
_CHAT_FIELDS = ("model", "messages", "tools", "add_generation_prompt", "continue_final_message")
_TOKENIZE = "/tokenize"


class _Question(NamedTuple):
    path: str
    body: Json
    # This stored response's conversation comes before the prompt.
    previous_response_id: str | None = None


async def count_prompt(
    request: RelayRequest, engine: EngineClient, queue: ParseQueue
) -> int | None:
    """Return the prompt's tokens, or None if the worker can't count them."""
    with suppress(EngineFault, CannotContinue, BadRequest), expecting_shape("the count"):
        parser = partial(_question, request.route.path)
        question = await queue.parse(parser, bytes(request.body), request.client.sender)
        reply = json.loads((await engine.call("POST", question.path, question.body))[1])
        tokens = int(reply["count"] if question.path == _TOKENIZE else reply["input_tokens"])
        if earlier := question.previous_response_id:
            stored = await engine.call("GET", f"/v1/responses/{earlier}")
            usage = json.loads(stored[1])["usage"]
            tokens += int(usage["input_tokens"]) + int(usage["output_tokens"])
        return tokens
    return None


def _question(route: str, body: bytes, max_values: int = sys.maxsize) -> _Question:
    request = parse(body, max_values)
    if route == "/v1/messages":
        return _Question("/v1/messages/count_tokens", request)
    if route == "/v1/responses":
        return _Question(_TOKENIZE, as_chat(request), request.get("previous_response_id"))
    if "messages" in request and route != "/v1/completions":
        chat = {name: request[name] for name in _CHAT_FIELDS if name in request}
        variables = template_variables(request, request.get("reasoning_effort"))
        return _Question(_TOKENIZE, chat | {"chat_template_kwargs": variables})
    # For a prompt of token ids, `join` raises TypeError and the estimate stays, as it is exact.
    texts = request.get("prompt") or request["input"]
    text = texts if isinstance(texts, str) else "\n".join(texts)
    return _Question(_TOKENIZE, {"model": request.get("model"), "prompt": text})


def as_chat(request: Json) -> Json:
    """vLLM has no route that counts a request of /v1/responses, so /tokenize gets it as a chat."""
    instructions, items = request.get("instructions"), request["input"]
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _add(item, messages)
    effort = (request.get("reasoning") or {}).get("effort")
    chat = {"model": request.get("model"), "messages": messages}
    chat["chat_template_kwargs"] = template_variables(request, effort)
    functions = [tool for tool in request.get("tools") or () if tool["type"] == "function"]
    return chat | {"tools": list(map(_function, functions)) or None}


def _add(item: Json, messages: list[Json]) -> None:
    """Add an item to the conversation. The items of one assistant's turn share a message."""
    kind = item.get("type", "message")
    if kind == "function_call_output":
        content = _text(item["output"])
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        return
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _text(item["content"])})
        return
    field = {"message": "content", "reasoning": "reasoning", "function_call": "tool_calls"}[kind]
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (field in last and field != "tool_calls"):
        messages.append(last := {"role": "assistant"})
    if field == "tool_calls":
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": item["call_id"], "type": "function", "function": function}
        last.setdefault(field, []).append(call)
    else:
        content = item.get("content") or item.get("summary") or ""
        last[field] = content if isinstance(content, str) else content[0]["text"]


def _text(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return list(map(_part, content))


def _part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return {"type": "text", "text": part["text"]}


def _function(tool: Json) -> Json:
    function = {name: tool[name] for name in _FUNCTION_FIELDS if name in tool}
    return {"type": tool["type"], "function": function}
