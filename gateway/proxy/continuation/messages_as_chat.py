"""Turns a request for /v1/messages into the chat completion that vLLM runs for it."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.proxy.continuation.splice import CannotContinue, Json

_SAME_IN_BOTH = (
    *("model", "max_tokens", "temperature", "top_p", "top_k", "cache_salt"),
    *("chat_template_kwargs", "kv_transfer_params", "vllm_xargs"),
)
# vLLM leaves this block of Claude Code's system prompt out.
_BILLING_HEADER = "x-anthropic-billing-header"


def as_chat(request: Json) -> Json:
    chat = {name: request[name] for name in _SAME_IN_BOTH if request.get(name) is not None}
    chat |= {"stream": True, "stream_options": {"include_usage": True}}
    chat["messages"] = list(_conversation(request))
    if stop := request.get("stop_sequences"):
        chat["stop"] = stop
    output_config = request.get("output_config") or {}
    if output_config.get("format"):
        raise CannotContinue("it has a grammar")
    if effort := output_config.get("effort"):
        chat["reasoning_effort"] = effort
    if (request.get("thinking") or {}).get("type") == "disabled":
        chat["reasoning_effort"] = "none"
    if tools := request.get("tools"):
        choice = request.get("tool_choice") or {"type": "auto"}
        if choice["type"] not in ("auto", "none"):
            raise CannotContinue("it has a grammar")
        chat["tools"] = [_tool(tool) for tool in tools]
        chat["tool_choice"] = choice["type"]
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    return chat


def _tool(tool: Json) -> Json:
    # vLLM adds the type to a schema that has none.
    parameters = tool["input_schema"] | {"type": tool["input_schema"].get("type", "object")}
    function = {"name": tool["name"], "description": tool.get("description")}
    optional = {name: tool[name] for name in ("strict", "defer_loading") if name in tool}
    return {"type": "function", "function": function | {"parameters": parameters} | optional}


def _conversation(request: Json) -> Iterator[Json]:
    # Every chat template takes a system message in first place, but not all take a later one.
    turns = request["messages"]
    systems = [request.get("system"), *(t["content"] for t in turns if t["role"] == "system")]
    texts = (block["text"] for system in systems for block in _blocks(system))
    if system := "".join(text for text in texts if not text.startswith(_BILLING_HEADER)):
        yield {"role": "system", "content": system}
    for turn in turns:
        if turn["role"] != "system":
            yield from _messages(turn)


def _messages(turn: Json) -> Iterator[Json]:
    """Yield the chat messages for one turn: first its tool results, and then the rest of it."""
    message: Json = {"role": turn["role"]}
    parts = []
    for block in _blocks(turn["content"]):
        match block["type"]:
            case "text":
                parts.append({"type": "text", "text": block["text"]})
            case "image":
                parts.append(_image(block))
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                function = {"name": block["name"], "arguments": json.dumps(block["input"])}
                call = {"id": block["id"], "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case "tool_result":
                yield from _tool_result(block)
            case "redacted_thinking":
                pass
            case _:
                raise CannotContinue("a message has a block of an unknown type")
    if parts:
        is_one_text = len(parts) == 1 and "text" in parts[0]
        message["content"] = parts[0]["text"] if is_one_text else parts
    if parts or turn["role"] == "assistant":
        yield message


def _tool_result(result: Json) -> Iterator[Json]:
    blocks = _blocks(result.get("content"))
    if any(block["type"] not in ("text", "image") for block in blocks):
        raise CannotContinue("a tool result has a block of an unknown type")
    text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
    yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": text}
    if images := [_image(block) for block in blocks if block["type"] == "image"]:
        yield {"role": "user", "content": images}


def _image(block: Json) -> Json:
    source = block["source"]
    if source.get("type") == "url":
        url = source["url"]
    else:
        url = f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def _blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content or ())
