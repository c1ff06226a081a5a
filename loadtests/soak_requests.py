"""The requests of the soak test, and how each answer is checked."""

import json
from dataclasses import dataclass
from random import Random
from typing import Any

from loadtests.engine.dialects import Json, numbers
from loadtests.workloads import text

CHAT = "/v1/chat/completions"
LARGE_BODY_BYTES = 2_000_000
# The simulator repeats a request's id in each event. With this one, a reply outgrows the kernel's
# socket buffers, so the gateway has to hold it for a slow reader.
_LONG_ID = "x" * 50_000

_SHARES = {
    "unstreamed": 0.45,
    "short stream": 0.36,
    "long stream": 0.145,
    # Several of these are in flight at any moment, so that most kills break a stream.
    "very long stream": 0.005,
    "leaves": 0.03,
    "large body": 0.007,
    "slow reader": 0.003,
}
_TOKENS = {
    "long stream": 40,
    "very long stream": 1000,
    "large body": 40,
    "slow reader": 120,
    "leaves": 5000,
}


@dataclass(frozen=True)
class Question:
    kind: str
    path: str
    body: Json
    tokens: int

    def fault_in(self, answer: bytes) -> str | None:
        """Say what is wrong with an answer that had status 200, if anything is."""
        if not self.body["stream"]:
            events = [json.loads(answer)]
        elif answer.endswith(b"[DONE]\n\n") or self.path in ("/v1/messages", "/v1/responses"):
            lines = (line for line in answer.split(b"\n") if line.startswith(b"data: {"))
            events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
        else:
            return "no end"
        if any("error" in event for event in events):
            return "an error event"
        if "".join(map(_text_in, events)) != numbers(0, self.tokens):
            return "wrong text"
        wholes = [event.get("response") or event.get("message") or event for event in events]
        if len({whole["id"] for whole in wholes if "id" in whole}) != 1:
            return "several ids"
        usage: Json = next((whole["usage"] for whole in reversed(wholes) if "usage" in whole), {})
        if usage.get("completion_tokens", usage.get("output_tokens")) != self.tokens:
            return "wrong usage"
        return None


def draw_question(random: Random) -> Question:
    [kind] = random.choices(list(_SHARES), list(_SHARES.values()))
    tokens = _TOKENS.get(kind, 4)
    content = text(random.randrange(300), 600) + text(random.random(), 40) + "?"
    messages = [{"role": "user", "content": content}]
    usage = {"stream_options": {"include_usage": True}}
    bodies: dict[str, Json] = {
        CHAT: {"messages": messages, "max_tokens": tokens, **usage},
        "/v1/completions": {"prompt": content, "max_tokens": tokens, **usage},
        "/v1/messages": {"messages": messages, "max_tokens": tokens},
        "/v1/responses": {"input": messages, "max_output_tokens": tokens, "store": False},
    }
    path = CHAT if kind in ("unstreamed", "slow reader") else random.choice(list(bodies))
    body = bodies[path] | {"stream": kind != "unstreamed"}
    if kind == "large body":
        body["padding"] = "x" * LARGE_BODY_BYTES
    elif kind == "slow reader":
        body["request_id"] = _LONG_ID
    return Question(kind, path, body, tokens)


def _text_in(event: Any) -> str:
    match event:
        case {"choices": [{"message": {"content": piece}} | {"delta": {"content": piece}}]}:
            return str(piece)
        case {"choices": [{"text": piece}]} | {"delta": {"text": piece}} | {"delta": str(piece)}:
            return str(piece)
    return ""
