"""Has a worker count the prompt of a /v1/responses request whose client has left.

That API gives its counts only at the end, and a guess from the body's size misses all that the chat
template adds. vLLM has no route that counts such a request, so /tokenize gets it as a chat.
"""

import json
from contextlib import suppress
from typing import Any

from engines.vllm.client import EngineClient, EngineFault
from gateway.proxy.continuation.continuation import RunParser
from gateway.proxy.continuation.splice import CannotContinue, Json, expecting_shape
from gateway.proxy.continuation.tokenizer import template_variables

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


async def count_prompt(engine: EngineClient, body: bytes, run_parser: RunParser) -> int | None:
    """Return the prompt's tokens, or None if the worker can't count them."""
    with suppress(EngineFault, CannotContinue), expecting_shape("the count"):
        if chat := await run_parser(as_chat, body):
            return int(json.loads((await engine.call("POST", "/tokenize", chat))[1])["count"])
    return None


def as_chat(body: bytes) -> Json | None:
    """Return the request for /tokenize, or None if the prompt has more than text and functions."""
    with suppress(CannotContinue), expecting_shape("the request"):
        request = json.loads(body)
        if request.get("previous_response_id"):
            return None
        instructions, items = request.get("instructions"), request["input"]
        messages = [{"role": "system", "content": instructions}] if instructions else []
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            _add(item, messages)
        effort = (request.get("reasoning") or {}).get("effort")
        chat = {"model": request.get("model"), "messages": messages}
        chat["chat_template_kwargs"] = template_variables(request, effort)
        return chat | {"tools": [_function(tool) for tool in request.get("tools") or ()] or None}
    return None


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
    return [{"type": "text", "text": part["text"]} for part in content]


def _function(tool: Json) -> Json:
    function = {name: tool[name] for name in _FUNCTION_FIELDS if name in tool}
    return {"type": tool["type"], "function": function}
