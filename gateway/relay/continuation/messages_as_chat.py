"""Turns a request for /v1/messages into the chat completion that vLLM runs for it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateway.relay.continuation.splice import CannotContinue, Json
from gateway.request.layout import BILLING_HEADER, tools_in_force

_SAME_IN_BOTH = (
    *("model", "max_tokens", "temperature", "top_p", "top_k", "watermarking", "cache_salt"),
    *("chat_template_kwargs", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
)


@dataclass(frozen=True, slots=True)
class Rules:
    """How a worker converts /v1/messages to a chat, where that depends on its flags or template."""

    merges_system_messages: bool = False
    effort_without_thinking: str = "none"


def disables_thinking(request: Json) -> bool:
    return bool((request.get("thinking") or {}).get("type") == "disabled")


def as_chat(request: Json, rules: Rules) -> Json:
    chat = {name: request[name] for name in _SAME_IN_BOTH if request.get(name) is not None}
    chat["stream"] = True
    chat["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    chat["messages"] = list(_conversation(request, rules.merges_system_messages))
    if stop := request.get("stop_sequences"):
        chat["stop"] = stop
    output_config = request.get("output_config") or {}
    choice = request.get("tool_choice") or {"type": "auto"}
    if (output_config.get("format") or {}).get("schema") or choice["type"] not in ("auto", "none"):
        raise CannotContinue("it has a grammar")
    effort = rules.effort_without_thinking if disables_thinking(request) else None
    if effort := effort or output_config.get("effort"):
        chat["reasoning_effort"] = effort
    if (thinking := request.get("thinking")) and thinking["type"] == "enabled":
        chat["thinking_token_budget"] = thinking["budget_tokens"]
    blocks = (block for turn in request["messages"] for block in _blocks(turn["content"]))
    changes = [block for block in blocks if block["type"] in ("tool_addition", "tool_removal")]
    if tools := tools_in_force(request.get("tools") or [], changes):
        chat["tools"] = [_function(tool) for tool in tools]
        chat["tool_choice"] = choice["type"]
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    return chat


def _function(tool: Json) -> Json:
    # Like vLLM, default the schema's `type` to "object".
    parameters = tool["input_schema"] | {"type": tool["input_schema"].get("type", "object")}
    function = {name: tool.get(name) for name in ("name", "description", "strict", "defer_loading")}
    return {"type": "function", "function": function | {"parameters": parameters}}


def _conversation(request: Json, merges_system_messages: bool) -> Iterator[Json]:
    system, turns = request.get("system"), request["messages"]
    first = system if isinstance(system, str) else _system_text(system)
    if merges_system_messages:
        first += "".join(_system_text(t["content"]) for t in turns if t["role"] == "system")
    if first:
        yield {"role": "system", "content": first}
    for turn in turns:
        if turn["role"] == "system":
            if not merges_system_messages and (text := _system_text(turn["content"])):
                yield {"role": "system", "content": text}
        elif isinstance(turn["content"], str):
            yield {"role": turn["role"], "content": turn["content"]}
        else:
            yield from _messages(turn)


def _system_text(content: Any) -> str:
    """Join a system prompt's text. Like vLLM, skip the billing header that Claude Code adds."""
    texts = (block.get("text") or "" for block in _blocks(content) if block["type"] == "text")
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _messages(turn: Json) -> Iterator[Json]:
    """Yield the chat messages for one turn: first its tool results, and then the rest of it."""
    message: Json = {"role": turn["role"]}
    parts = []
    for block in turn["content"]:
        match block["type"]:
            case "text" if block.get("text"):
                parts.append({"type": "text", "text": block["text"]})
            case "image" if block.get("source"):
                parts.append(_image(block))
            case "thinking" if block.get("thinking") is not None:
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                arguments = json.dumps(block.get("input") or {})
                function = {"name": block["name"], "arguments": arguments}
                call = {"id": block["id"], "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case "tool_result" if turn["role"] == "user":
                yield from _tool_result(block)
            case "text" | "image" | "thinking" | "redacted_thinking" | "tool_reference":
                pass
            case _:
                raise CannotContinue("a message has a block of an unknown type")
    if parts:
        is_one_text = len(parts) == 1 and "text" in parts[0]
        message["content"] = parts[0]["text"] if is_one_text else parts
    if parts or turn["role"] == "assistant":
        yield message


def _tool_result(result: Json) -> Iterator[Json]:
    def of_type(kind: str) -> list[Json]:
        return [block for block in _blocks(result.get("content")) if block.get("type") == kind]

    message = {"role": "tool", "tool_call_id": result.get("tool_use_id") or ""}
    yield message | {"content": "\n".join(block.get("text", "") for block in of_type("text"))}
    if images := of_type("image"):
        yield {"role": "user", "content": [_image(block) for block in images]}
    names = (block.get("tool_name") or block.get("name") for block in of_type("tool_reference"))
    if references := [{"type": "tool_reference", "name": name} for name in names if name]:
        yield message | {"content": references}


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
