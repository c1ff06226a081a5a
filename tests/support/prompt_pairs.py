"""Pairs of requests that vLLM renders alike or differently.

tests/real/test_prefixes.py checks them against vLLM, and test_prompt.py against the fingerprint.
"""

import base64
import struct
import zlib
from typing import NamedTuple

from loadtests.workloads import text

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
RESPONSES, COMPLETIONS = "/v1/responses", "/v1/completions"
RULES, QUESTION, ANSWER, RESULT, THOUGHT, LAST = (text(seed, 100) for seed in range(6))
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=0a1b2;"
CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"properties": {"path": {"type": "string"}}, "type": "object"}


class Request(NamedTuple):
    path: str
    body: dict


def png(shade):
    """Return a grey square in base64."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">2I5B", 32, 32, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes([0, *[shade] * 32]) * 32))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")).decode()


def data_url(shade):
    return f"data:image/png;base64,{png(shade)}"


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def part(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


# Each conversation ends in a long turn, so that a difference before it falls in a hashed block.
def chat(*turns, **fields):
    return Request(CHAT, {"messages": [*turns, says("user", LAST)], **fields})


def messages(*turns, system=RULES, **fields):
    turns = [says("user", QUESTION), *turns, says("user", LAST)]
    return Request(MESSAGES, {"system": system, "messages": turns, "max_tokens": 1, **fields})


def responses(*items, **fields):
    items = [says("user", QUESTION), *items, says("user", LAST)]
    return Request(RESPONSES, {"instructions": RULES, "input": items, **fields})


def completion(prompt, **fields):
    return Request(COMPLETIONS, {"prompt": prompt, **fields})


def chat_tool(name="read", **fields):
    return {"type": "function", "function": {"name": name, "parameters": SCHEMA, **fields}}


def chat_call(arguments='{"path": "a"}', **fields):
    function = {"name": "read", "arguments": arguments}
    call = {"id": "call_1", "type": "function", "function": function, **fields}
    return says("assistant", None, tool_calls=[call])


def chat_image(shade, **fields):
    return says("user", [{"type": "image_url", "image_url": {"url": data_url(shade), **fields}}])


def tool(name, **fields):
    return {"name": name, "description": text(name, 30), "input_schema": SCHEMA, **fields}


def tool_use(**fields):
    return {"type": "tool_use", "id": "call_1", "name": "read", "input": {"path": "a"}, **fields}


def tool_result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "call_1", "content": content, **fields}


def tool_change(kind, **change):
    change["type"] = "tool_definition" if "definition" in change else "tool_reference"
    return says("system", [{"type": kind, "tool": change}])


def image(shade):
    source = {"type": "base64", "media_type": "image/png", "data": png(shade)}
    return {"type": "image", "source": source}


def thinking(words=THOUGHT, **fields):
    return {"type": "thinking", "thinking": words, **fields}


def after_tool_use(*blocks):
    return messages(says("assistant", [tool_use()]), says("user", list(blocks)))


def after_function_call(output, **fields):
    call = {"type": "function_call", "call_id": "call_1", "name": "read", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "call_1", "output": output}
    return responses(call | fields, result | fields)


def input_image(shade, detail="auto"):
    return {"type": "input_image", "image_url": data_url(shade), "detail": detail}


def after_reasoning(content=(), summary=()):
    item = {
        "type": "reasoning",
        "content": [part(words, "reasoning_text") for words in content],
        "summary": [part(words, "summary_text") for words in summary],
    }
    return responses(item, says("assistant", ANSWER))


PLAIN = chat(says("system", RULES), says("user", QUESTION))
IDS = list(range(100, 500))

ALIKE = {
    "chat and messages": (PLAIN, messages()),
    "chat and responses": (PLAIN, responses()),
    "sampling": (chat(), chat(temperature=0.3, seed=1, user="ann", stream=False)),
    "instructions in a chat": (chat(), chat(instructions=RULES)),
    "a billing block": (messages(), messages(system=[part(BILLING), part(RULES, **CACHED)])),
    "a billing block of two lines": (
        messages(),
        messages(system=[part(f"{BILLING}\nmore"), part(RULES)]),
    ),
    "only a billing block": (messages(system=None), messages(system=[part(BILLING)])),
    "a billing line in system": (messages(), messages(system=f"{BILLING}\n{RULES}")),
    "a billing message": (messages(), messages(says("system", BILLING))),
    "a billing line in a chat": (
        chat(says("system", RULES)),
        chat(says("system", f"{BILLING}\n{RULES}")),
    ),
    "a billing part in a chat": (
        chat(says("system", RULES)),
        chat(says("system", [part(BILLING), part(RULES)])),
    ),
    "a billing line in instructions": (responses(), responses(instructions=f"{BILLING}\n{RULES}")),
    "system in blocks": (messages(), messages(system=[part(RULES[:40]), part(RULES[40:])])),
    "a client's own fields": (
        chat(says("assistant", ANSWER)),
        chat(says("assistant", ANSWER, timestamp=5, provider_specific_fields={"a": 1})),
    ),
    "both names of reasoning": (
        chat(says("assistant", ANSWER, reasoning=THOUGHT)),
        chat(says("assistant", ANSWER, reasoning_content=THOUGHT)),
    ),
    "a refusal": (
        chat(says("assistant", ANSWER)),
        chat(says("assistant", [{"type": "refusal", "refusal": ANSWER}])),
    ),
    "a streamed call's index": (chat(chat_call()), chat(chat_call(index=0))),
    "no arguments": (chat(chat_call("{}")), chat(chat_call(""))),
    "a chat tool's unknown fields": (
        chat(tools=[chat_tool()]),
        chat(tools=[chat_tool(strict=None, origin="mcp") | CACHED]),
    ),
    "tool_choice": (chat(tools=[chat_tool()]), chat(tools=[chat_tool()], tool_choice="none")),
    "a tool's unknown fields": (
        messages(tools=[tool("a")]),
        messages(tools=[tool("a", type="custom", input_examples=[{}], **CACHED)]),
    ),
    "a tool added by value": (
        messages(tools=[tool("a"), tool("b")]),
        messages(tool_change("tool_addition", definition=tool("b")), tools=[tool("a")]),
    ),
    "a tool added by name": (
        messages(tools=[tool("a")]),
        messages(tool_change("tool_addition", name="a"), tools=[tool("a", defer_loading=True)]),
    ),
    "a tool removed": (
        messages(tools=[tool("a")]),
        messages(tool_change("tool_removal", name="b"), tools=[tool("a"), tool("b")]),
    ),
    "a signature": (
        messages(says("assistant", [thinking(), part(ANSWER)])),
        messages(says("assistant", [thinking(signature="s" * 900), part(ANSWER)])),
    ),
    "redacted thinking": (
        messages(says("assistant", ANSWER)),
        messages(says("assistant", [{"type": "redacted_thinking", "data": "x"}, part(ANSWER)])),
    ),
    "the order of a reply's blocks": (
        messages(says("assistant", [thinking(), part(ANSWER), tool_use()])),
        messages(says("assistant", [tool_use(caller={"type": "x"}), part(ANSWER), thinking()])),
    ),
    "text before a result": (
        after_tool_use(tool_result(RESULT), part(ANSWER)),
        after_tool_use(part(ANSWER), tool_result([part(RESULT)], is_error=True, **CACHED)),
    ),
    "a document in a result": (
        after_tool_use(tool_result(RESULT)),
        after_tool_use(tool_result([part(RESULT), {"type": "document", "source": {"data": "x"}}])),
    ),
    "an item's id and status": (
        after_function_call(RESULT),
        after_function_call(RESULT, id="item_1", status="completed", phase="commentary"),
    ),
    "an output in parts": (
        after_function_call(f"{RESULT}\n{ANSWER}"),
        after_function_call([part(RESULT, "input_text"), part(ANSWER, "input_text")]),
    ),
    "a summary beside reasoning": (after_reasoning([THOUGHT]), after_reasoning([THOUGHT], ["So."])),
    "a summary for reasoning": (after_reasoning([THOUGHT]), after_reasoning(summary=[THOUGHT])),
    "a returned reply's later parts": (
        responses(says("assistant", ANSWER)),
        responses(
            says("assistant", [part(ANSWER, "output_text"), part("more", "output_text")])
            | {"type": "message"}
        ),
    ),
    "the default for special tokens": (chat(), chat(add_special_tokens=False)),
    "a batch of one": (completion(QUESTION), completion([QUESTION])),
    "a start that is cut off": (
        completion(IDS[100:]),
        completion(IDS, truncate_prompt_tokens=300),
    ),
    "an end that is cut off": (
        completion(IDS[:300]),
        completion(IDS, truncate_prompt_tokens=300, truncation_side="right"),
    ),
    "a turn that is cut off": (
        chat(says("user", QUESTION), truncate_prompt_tokens=80),
        chat(says("user", ANSWER), truncate_prompt_tokens=80),
    ),
    "an image's detail": (chat(chat_image(1)), chat(chat_image(1, detail="high"))),
    "an image without a type": (
        chat(chat_image(1)),
        chat(says("user", [{"image_url": data_url(1)}])),
    ),
    "an image's uuid": (
        chat(says("user", [{"type": "image_url", "image_url": {"url": data_url(1)}, "uuid": "a"}])),
        chat(says("user", [{"type": "image_url", "image_url": {"url": data_url(2)}, "uuid": "a"}])),
    ),
    "an image before a result's text": (
        after_tool_use(tool_result([part(RESULT), image(1)])),
        after_tool_use(tool_result([image(1) | CACHED, part(RESULT)])),
    ),
    "the detail of an output's image": (
        after_function_call([input_image(1)]),
        after_function_call([input_image(1, "high")]),
    ),
}

DIFFERENT = {
    "a salt": (chat(), chat(cache_salt="a")),
    "a role": (chat(says("user", RULES)), chat(says("system", RULES))),
    "a name": (chat(says("user", QUESTION)), chat(says("user", QUESTION, name="ann"))),
    "a user who quotes the billing line": (
        chat(says("user", QUESTION)),
        chat(says("user", f"{BILLING}\n{QUESTION}")),
    ),
    "what follows a billing line": (
        chat(says("system", [part(BILLING), part(RULES)])),
        chat(says("system", [part(f"{BILLING}\nmore"), part(RULES)])),
    ),
    "an empty system message": (chat(), chat(says("system", BILLING))),
    "reasoning": (
        chat(says("assistant", ANSWER)),
        chat(says("assistant", ANSWER, reasoning_content=THOUGHT)),
    ),
    "thinking": (
        messages(says("assistant", [thinking(), part(ANSWER)])),
        messages(says("assistant", [thinking(RESULT), part(ANSWER)])),
    ),
    "returned reasoning": (after_reasoning([THOUGHT]), after_reasoning([RESULT])),
    "arguments": (chat(chat_call()), chat(chat_call('{"path": "b"}'))),
    "an argument named cache_control": (
        messages(says("assistant", [tool_use(input={"cache_control": 1})])),
        messages(says("assistant", [tool_use(input={"cache_control": 2})])),
    ),
    "a result": (after_tool_use(tool_result(RESULT)), after_tool_use(tool_result(ANSWER))),
    "an output": (after_function_call(RESULT), after_function_call(ANSWER)),
    "the order of tools": (
        chat(tools=[chat_tool("a"), chat_tool("b")]),
        chat(tools=[chat_tool("b"), chat_tool("a")]),
    ),
    "a later change of tools": (
        messages(tools=[tool("a"), tool("b")]),
        messages(tool_change("tool_removal", name="a"), tools=[tool("a"), tool("b")]),
    ),
    "documents": (
        chat(documents=[{"title": "a", "text": RESULT}]),
        chat(documents=[{"title": "a", "text": ANSWER}]),
    ),
    "a template's variable": (chat(), chat(chat_template_kwargs={"date_string": "1 May"})),
    "a template": (chat(), chat(chat_template="{{ messages | tojson }}")),
    "truncation": (completion(IDS), completion(IDS, truncate_prompt_tokens=300)),
    "an image": (chat(chat_image(1)), chat(chat_image(2))),
    "a result's image": (
        after_tool_use(tool_result([image(1)])),
        after_tool_use(tool_result([image(2)])),
    ),
    "an output's image": (
        after_function_call([input_image(1)]),
        after_function_call([input_image(2)]),
    ),
}
