"""Asks the second worker how a request would become its prompt.

The gateway has neither tokenizer nor chat template, and one event of a stream can hold many tokens.
"""

import json
from contextlib import suppress
from typing import TypeVar

import msgspec

from engines.vllm.client import EngineClient, EngineFault
from gateway.errors import UpstreamError
from gateway.relay.continuation.splice import CannotContinue, Json, expecting_shape

QUESTION = {"role": "user", "content": "Hi"}
_EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")

T = TypeVar("T")


class NoTokenizer(CannotContinue):
    """The worker has no /tokenize or the like, as when a proxy in front of it allows only /v1."""


class TemplateRefuses(CannotContinue):
    """The worker answers 400, as it does if its chat template raises an error."""


def template_variables(request: Json, effort: str | None) -> Json:
    """Express a `reasoning_effort` as template variables, since /tokenize has no such field."""
    variables = request.get("chat_template_kwargs") or {}
    if not effort:
        return variables
    return {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": effort}


class Tokenizer:
    def __init__(self, engine: EngineClient, model: str | None) -> None:
        self._engine = engine
        self._model = model

    async def tokenize(self, request: Json) -> list[int]:
        return await self._ask("/tokenize", request, "tokens", list[int])

    async def tokenize_text(self, text: str) -> list[int]:
        return await self.tokenize({"prompt": text, "add_special_tokens": False}) if text else []

    async def detokenize(self, tokens: list[int]) -> str:
        return await self._ask("/detokenize", {"tokens": tokens}, "prompt", str)

    async def merges_system_messages(self) -> bool:
        """Return whether /v1/messages moves a later system message into the first one.

        vLLM decides that by its chat template and its flags. No route reports it, but it shows in
        the count of tokens for a short conversation.
        """
        # The two system messages hold the halves of a word, so joining them lowers the count.
        first, later = "Hel", "lo, and welcome"
        turns = [QUESTION, {"role": "assistant", "content": "Yes?"}]
        apart = [*turns, {"role": "system", "content": later}, QUESTION]
        tokens = await self._count({"system": first, "messages": apart})
        return tokens == await self._count(
            {"system": first + later, "messages": [*turns, QUESTION]}
        )

    async def effort_without_thinking(self, variables: Json) -> str:
        """Return the `reasoning_effort` that /v1/messages uses if thinking is disabled."""
        request = {"messages": [QUESTION], "chat_template_kwargs": variables}
        count = await self._count(request | {"thinking": {"type": "disabled"}})
        effort_by_prompt: dict[tuple[int, ...], str] = {}
        for effort in _EFFORTS:
            with suppress(TemplateRefuses):
                with_effort = {"chat_template_kwargs": template_variables(request, effort)}
                if len(prompt := await self.tokenize(request | with_effort)) == count:
                    effort_by_prompt.setdefault(tuple(prompt), effort)
        if len(effort_by_prompt) != 1:
            raise CannotContinue("it does not show which effort it uses when thinking is disabled")
        return effort_by_prompt.popitem()[1]

    async def _count(self, request: Json) -> int:
        return await self._ask("/v1/messages/count_tokens", request, "input_tokens", int)

    async def _ask(self, path: str, request: Json, field: str, kind: type[T]) -> T:
        try:
            request = {"model": self._model} | request
            status, body = await self._engine.call("POST", path, request, seconds=None)
        except EngineFault as error:
            # The client's request has not been sent yet, so it must not be blamed for the fault.
            raise UpstreamError(str(error), delivered=False) from error
        if status >= 500:
            raise UpstreamError(f"its {path} answers {status}", delivered=False)
        if status == 400:
            raise TemplateRefuses("its chat template can't continue a message")
        with expecting_shape(f"its reply to {path}"):
            if status != 200 or field not in (reply := json.loads(body)):
                raise NoTokenizer(f"it has no {path}")
            return msgspec.convert(reply[field], kind)
