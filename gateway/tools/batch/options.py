"""Lists the options of vLLM's chat API that a line of a batch may have beside its prompt."""

from typing import Any

import msgspec

_Json = list[Any] | dict[str, Any]

# Keep the order, and add at the end. The order affects the hash that identifies a job, and an
# interrupted job resumes only if its hash is unchanged.
FORMAT_1_OPTIONS: dict[str, Any] = {
    "model": str,
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "seed": int,
    "stop": str | list[str],
    "response_format": _Json,
    "tools": _Json,
    "max_completion_tokens": int,
    "top_k": int,
    "min_p": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "repetition_penalty": float,
    "tool_choice": str | dict[str, Any],
    "reasoning_effort": str,
    "chat_template_kwargs": _Json,
}
OPTIONS = FORMAT_1_OPTIONS | {
    "n": int,
    "logprobs": bool,
    "top_logprobs": int,
    "prompt_logprobs": int,
    "logprob_token_ids": _Json,
    "logit_bias": _Json,
    "structured_outputs": _Json,
    "parallel_tool_calls": bool,
    "thinking_token_budget": int,
    "include_reasoning": bool,
    "min_tokens": int,
    "ignore_eos": bool,
    "stop_token_ids": _Json,
    "include_stop_str_in_output": bool,
    "allowed_token_ids": _Json,
    "bad_words": _Json,
    "repetition_detection": _Json,
    "use_beam_search": bool,
    "length_penalty": float,
    "echo": bool,
    "skip_special_tokens": bool,
    "spaces_between_special_tokens": bool,
    "add_special_tokens": bool,
    "add_generation_prompt": bool,
    "continue_final_message": bool,
    "truncate_prompt_tokens": int,
    "truncation_side": str,
    "chat_template": str,
    "media_io_kwargs": _Json,
    "mm_processor_kwargs": _Json,
    "return_token_ids": bool,
    "return_tokens_as_token_ids": bool,
    "cache_salt": str,
    "vllm_xargs": _Json,
}
_EXAMPLES: dict[Any, str] = {
    int: "a whole number",
    float: "a number such as 0.7",
    bool: "true or false",
}


def from_cell(name: str, cell: str) -> Any:
    """Return the value of an option in a table. Raise ValueError with what it should be."""
    kind, text = OPTIONS[name], cell.strip()
    if kind is str or (name in ("stop", "tool_choice") and not text.startswith(('["', '{"'))):
        # A space may be part of a stop string.
        return cell if name == "stop" else text
    if kind in _EXAMPLES:
        # A spreadsheet writes TRUE, and pandas writes 5.0 in a column of whole numbers with gaps.
        text = text.lower().removesuffix(".0")
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError(_EXAMPLES.get(kind, "JSON")) from None
