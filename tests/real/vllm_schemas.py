"""Runs in the engine's Python. Checks the cases on standard input with vLLM's own classes."""

import copy
import json
import sys

from pydantic import TypeAdapter
from vllm.entrypoints.anthropic.protocol import (
    AnthropicCountTokensRequest,
    AnthropicMessagesRequest,
)
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import should_continue_final_message
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeRequest

SCHEMAS = {
    "/v1/chat/completions": TypeAdapter(ChatCompletionRequest),
    "/v1/completions": TypeAdapter(CompletionRequest),
    "/v1/messages": TypeAdapter(AnthropicMessagesRequest),
    "/v1/messages/count_tokens": TypeAdapter(AnthropicCountTokensRequest),
    "/v1/responses": TypeAdapter(ResponsesRequest),
    "/tokenize": TypeAdapter(TokenizeRequest),
    "/detokenize": TypeAdapter(DetokenizeRequest),
}
# A continuation may change these fields, and no others.
CHANGED = {
    *("messages", "prompt", "input", "add_generation_prompt", "continue_final_message", "echo"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens"),
    *("request_id", "store"),
}


def fields_of(request):
    fields = request.model_dump(exclude=CHANGED | set(request.model_extra or ()), warnings=False)
    if not fields.get("tools"):
        fields |= {"tools": None, "tool_choice": None, "parallel_tool_calls": None}
    return fields | {"stop": fields["stop"] or None}


def conversation_of(request):
    return json.loads(json.dumps(request.messages, default=list))


def check(case):
    requests = [SCHEMAS[path].validate_python(copy.deepcopy(body)) for path, body in case["sent"]]
    first, second = (request for request in requests if getattr(request, "stream", False))
    if isinstance(first, AnthropicMessagesRequest):
        first = AnthropicServingMessages.to_chat_completion_request(
            first,
            merge_inline_system=case["merges_system"],
            disabled_thinking_effort=case["effort_without_thinking"],
        )
        turns = conversation_of(second)[: -1 if second.continue_final_message else None]
        assert turns == conversation_of(first), (turns, conversation_of(first))
    if isinstance(first, ResponsesRequest) and first.input != second.input:
        assert should_continue_final_message(second.input)
    before, after = fields_of(first), fields_of(second)
    assert before == after, {
        name: (v, after[name]) for name, v in before.items() if v != after[name]
    }


if __name__ == "__main__":
    cases = json.load(sys.stdin)
    for case in cases:
        try:
            check(case)
        except Exception as error:
            error.add_note(json.dumps(case))
            raise
    print(f"checked {len(cases)}")
