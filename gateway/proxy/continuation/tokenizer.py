"""Asks the second worker how the output so far would enter its prompt.

The gateway has neither tokenizer nor chat template, and one event of a stream can hold many tokens.
"""

import json
from typing import Any

from gateway.proxy.continuation.requests import Plan
from gateway.proxy.continuation.splice import CannotContinue, Json, Output, Seam, expecting_shape
from gateway.proxy.upstream import Call, Upstream, UpstreamError

MAX_REPLY_BYTES = 16 << 20

_JSON = [(b"content-type", b"application/json")]


class NoTokenizer(Exception):
    """The worker does not serve the route, as when a proxy in front of it allows only /v1."""


class Tokenizer:
    def __init__(self, upstream: Upstream, model: str | None) -> None:
        self._upstream = upstream
        self._model = model

    async def tokenize(self, request: Json) -> list[int]:
        return list(await self._ask("/tokenize", request, "tokens"))

    async def measure(self, plan: Plan, output: Output) -> Seam:
        """Count the output's tokens. Raise CannotContinue if the chat template would change it."""
        before, after = await self.tokenize(plan.before), await self.tokenize(plan.after)
        seam = Seam(tokens=max(0, len(after) - len(before)))
        if "messages" in plan.after:
            prompt = await self._detokenize(after)
            _check_template(await self._detokenize(before), prompt, output)
            if not prompt[-1:].isspace():
                seam.trimmed = output.text[len(output.text.rstrip()) :]
        if output.reasoning:
            request = {"prompt": output.reasoning, "add_special_tokens": False}
            seam.reasoning_tokens = len(await self.tokenize(request))
        return seam

    async def _detokenize(self, tokens: list[int]) -> str:
        return str(await self._ask("/detokenize", {"tokens": tokens}, "prompt"))

    async def _ask(self, path: str, request: Json, field: str) -> Any:
        call = Call("POST", path, _JSON, json.dumps({"model": self._model} | request).encode())
        try:
            status, body = await self._fetch(call)
        except UpstreamError as error:
            # The client's request has not reached the worker, so it can't be the cause.
            raise UpstreamError(str(error), delivered=False) from error
        if status >= 500:
            raise UpstreamError(f"its {path} answers {status}", delivered=False)
        if status == 400:
            raise CannotContinue("its chat template can't continue a message")
        with expecting_shape(f"its reply to {path}"):
            if status != 200 or field not in (reply := json.loads(body)):
                raise NoTokenizer
            return reply[field]

    async def _fetch(self, call: Call) -> tuple[int, bytes]:
        connection = await self._upstream.send(call, new_connection=True)
        try:
            body = bytearray()
            while chunk := await connection.read():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise UpstreamError(f"its reply is over {MAX_REPLY_BYTES} bytes")
            return connection.status, bytes(body)
        finally:
            connection.close()


def _check_template(prompt_before: str, prompt_after: str, output: Output) -> None:
    """Check that the new prompt is the old one followed by the output, white space aside.

    Some templates close the assistant's turn anyway, and the model would then start again. Others
    drop the reasoning, or put an empty reasoning block before the text.
    """
    before, after, text, reasoning = (
        "".join(each.split())
        for each in (prompt_before, prompt_after, output.text, output.reasoning)
    )
    between = after.removeprefix(before).removesuffix(text)
    is_faithful = after == before + between + text and reasoning in between
    if not is_faithful or (between and not output.reasoning):
        raise CannotContinue("its chat template would change the output so far")
