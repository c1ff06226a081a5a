"""Works out how many tokens a request could use, and how to set a lower limit on its output."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.errors import BadRequest
from gateway.request.fingerprint import Fingerprint
from gateway.request.presets import thinking_within
from gateway.request.prompt import BYTES_PER_TOKEN
from gateway.request.relayed_routes import DEFAULT_COMPLETION_TOKENS, Route

# A chat template is expected to add at most this many tokens to a prompt.
TEMPLATE_TOKENS = 128
# An image, a sound or a video is expected to take at most this many tokens.
MAX_MEDIA_TOKENS = 16_384
# No engine serves a larger `n`. Taken at its word, one could overflow a float or SQLite's integers.
MAX_CHOICES = 1 << 20

_LISTS_OF_TEXTS = (
    *("input", "texts", "inputs", "documents", "items", "text_2", "data_2", "questions"),
)
# In a request with several prompts, such as a rerank, the model reads these fields once for each.
_SHARED_TEXTS = ("query", "queries", "text_1", "data_1", "state", "input", "instructions")
# These fields can make the prompt far longer than the body, so a huge prompt is assumed.
_UNSEEN_PROMPT = ("previous_response_id", "chat_template")
_UNSEEN_PROMPT_TOKENS = 1 << 20


class TokenDemand(Struct, frozen=True):
    """The tokens that a request could use, which its key's token budget reserves in advance."""

    prompt_tokens: int = 0
    # This is an upper estimate of the prompt. It is worked out only for a key that has a budget.
    max_prompt_tokens: int = 0
    prompts: int = 1
    # The request generates this many answers: `n` for each of its prompts.
    sequences: int = 0
    # The client allows each answer this many tokens.
    output_limit: int | None = None
    # With `background: true`, the Responses API replies at once and generates afterwards.
    is_detached: bool = False
    limit_field: str = ""
    # vLLM refuses a request whose `min_tokens` or thinking budget is above its output limit, so
    # both are lowered together with that limit.
    min_tokens: object = None
    thinking: object = None

    def check(self) -> None:
        """Refuse a malformed limit. vLLM would too, but a budget must not depend on that."""
        if self.output_limit is not None and self.output_limit < 0:
            name = self.limit_field
            raise BadRequest(f"`{name}` must be a whole number, and not negative.", name)

    def fields_for(self, output_limit: int) -> dict[str, Any]:
        """Return the fields that lower the request's limit to this one."""
        fields = {self.limit_field: output_limit} | thinking_within(output_limit, self.thinking)
        if isinstance(self.min_tokens, int) and self.min_tokens > output_limit:
            fields["min_tokens"] = output_limit
        return fields


def demand_of(
    route: Route, fields: dict[str, Any], prompt: Fingerprint, body_bytes: int, has_budget: bool
) -> TokenDemand:
    tokens, prompts = prompt.tokens, _count_prompts(route, fields)
    if prompts > 1:
        # The fingerprint reads only one field, and may stop early, so it can miss some prompts.
        tokens = max(tokens, prompts, _all_prompts_tokens(fields, prompts))
    demand = TokenDemand(tokens, 0, prompts)
    if (name := route.limit_field) and fields:
        if fields.get("max_completion_tokens") is not None and route.path.startswith("/v1/chat/"):
            name = "max_completion_tokens"
        limit = fields.get(name)
        if limit is None and route.path == "/v1/completions":
            limit = DEFAULT_COMPLETION_TOKENS
        # In a beam search, `n` is the number of beams.
        choices = max(_count(fields.get("n")), _count(fields.get("best_of")))
        is_detached = fields.get("background") is True and route.path == "/v1/responses"
        limit = limit if limit is None or isinstance(limit, int) else -1
        demand = TokenDemand(tokens, 0, prompts, prompts * choices, limit, is_detached, name)
    if not has_budget:
        return demand
    # At worst, each byte of text is a token. Media are counted by number, whatever their size.
    most = max(tokens * BYTES_PER_TOKEN, 0 if prompt.media else body_bytes)
    most += prompts * TEMPLATE_TOKENS + prompt.media * MAX_MEDIA_TOKENS
    most += _UNSEEN_PROMPT_TOKENS if any(map(fields.get, _UNSEEN_PROMPT)) else 0
    min_tokens, thinking = fields.get("min_tokens"), fields.get("thinking")
    return replace(demand, max_prompt_tokens=most, min_tokens=min_tokens, thinking=thinking)


def _count_prompts(route: Route, fields: dict[str, Any]) -> int:
    if route.path == "/v1/completions":
        return max(1, _length(fields.get("prompt")) + _length(fields.get("prompt_embeds")))
    if route.path == "/v1/chat/completions/batch":
        return max(1, _length(fields.get("messages")))
    if route.limit_field:
        return 1
    if isinstance(questions := fields.get("questions"), dict):
        return max(1, len(questions))
    return max(1, *(_length(fields.get(name)) for name in _LISTS_OF_TEXTS))


def _all_prompts_tokens(fields: dict[str, Any], prompts: int) -> int:
    total = 0
    for name in {*_LISTS_OF_TEXTS, *_SHARED_TEXTS, "prompt", "messages"} & fields.keys():
        is_repeated = name in _SHARED_TEXTS and _length(fields[name]) == 1
        total += _text_bytes(fields[name]) * (prompts if is_repeated else 1)
    return total // BYTES_PER_TOKEN


def _text_bytes(value: object) -> int:
    match value:
        case str():
            return 0 if value.startswith("data:") and ";base64," in value[:100] else len(value)
        case dict():
            return sum(map(_text_bytes, value.values()))
        case list():
            return sum(map(_text_bytes, value))
    return BYTES_PER_TOKEN


def _length(prompts: object) -> int:
    """Count the prompts in a field. A list of token ids is one."""
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list | dict):
        return len(prompts)
    return int(bool(prompts))


def _count(value: object) -> int:
    return min(max(1, value), MAX_CHOICES) if isinstance(value, int) else 1
