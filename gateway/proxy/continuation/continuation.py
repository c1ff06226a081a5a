"""Prepares the continuation of one broken stream, and its request for a second worker."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gateway.proxy.continuation import requests
from gateway.proxy.continuation.chunks import ChunkSplice
from gateway.proxy.continuation.messages import MessageSplice
from gateway.proxy.continuation.requests import Builder, Plan
from gateway.proxy.continuation.responses import ResponseSplice
from gateway.proxy.continuation.splice import CannotContinue, Json, Seam, Splice
from gateway.proxy.continuation.tokenizer import NoTokenizer, Tokenizer
from gateway.proxy.continuation.transcript import Transcript
from gateway.proxy.json_splice import append_fields
from gateway.proxy.upstream import Call

# Applies a function to a request's body, away from the event loop if the body is large.
RunParser = Callable[[Callable[[bytes], Plan | str], bytes], Awaitable[Plan | str]]


class _Api(NamedTuple):
    splice: type[Splice]
    build: Builder
    # The route to which the second worker's request goes.
    path: str


APIS = {
    "/v1/chat/completions": _Api(ChunkSplice, requests.chat, "/v1/chat/completions"),
    "/v1/completions": _Api(ChunkSplice, requests.completion, "/v1/completions"),
    "/v1/messages": _Api(MessageSplice, requests.messages, "/v1/chat/completions"),
    "/v1/responses": _Api(ResponseSplice, requests.response, "/v1/responses"),
}


@dataclass(slots=True)
class Continuation:
    splice: Splice
    plan: Plan
    call: Call

    @classmethod
    async def prepare(
        cls, route: str, call: Call, transcript: Transcript, run_parser: RunParser
    ) -> "Continuation":
        """Work out how to continue the client's call, or raise CannotContinue."""
        if not transcript.is_complete:
            raise CannotContinue("it is too long")
        api = APIS[route]
        splice = api.splice()
        for events in transcript.batches():
            splice.observe(events)
            # A crash breaks many long streams at once, and the others must not wait for them all.
            await asyncio.sleep(0)
        if splice.is_reasoning:
            raise CannotContinue("it broke during reasoning")
        build = partial(requests.plan, build=api.build, output=splice.output)
        plan = await run_parser(build, call.body)
        if isinstance(plan, str):
            raise CannotContinue(plan)
        return cls(splice, plan, replace(call, target=api.path))

    async def call_for(self, tokenizer: Tokenizer) -> Call:
        """Return the request for the worker that has this tokenizer, and ready the splice."""
        fields = dict(self.splice.request_fields)
        if self.plan.prompt_ids is None:
            seam = await self._measure(tokenizer)
        else:
            ids = await self._output_ids(tokenizer)
            seam = Seam(tokens=len(ids))
            fields["prompt"] = self.plan.prompt_ids + ids
        fields |= self._limits_after(seam)
        self.splice.seam = seam
        # Only one copy of the body is kept. If this worker can't be reached, the next one's fields
        # are appended after these, and take their place.
        self.plan.body = append_fields(self.plan.body, fields)
        return replace(self.call, body=self.plan.body)

    async def _measure(self, tokenizer: Tokenizer) -> Seam:
        output = self.splice.output
        if not output.text:
            return Seam()
        try:
            return await tokenizer.measure(self.plan, output)
        except NoTokenizer:
            if output.reasoning:
                raise CannotContinue("it has no /tokenize to check the reasoning with") from None
            # Most events hold one token.
            return Seam(tokens=self.splice.text_events)

    async def _output_ids(self, tokenizer: Tokenizer) -> list[int]:
        try:
            return await tokenizer.tokenize(self.plan.after)
        except NoTokenizer:
            raise CannotContinue("it has no /tokenize for a prompt of token ids") from None

    def _limits_after(self, seam: Seam) -> Json:
        """Return what is left of the client's limits, and mark the seam if nothing is."""
        left = {name: limit - seam.tokens for name, limit in self.plan.limits.items()}
        minimum = left.pop("min_tokens", 0)
        if "max_completion_tokens" in left:
            # vLLM ignores `max_tokens` beside this field.
            left.pop("max_tokens", None)
        if self.splice.has_finished or min(left.values(), default=1) <= 0:
            seam.is_at_end = True
            return dict.fromkeys(left or ["max_tokens"], 1)
        if minimum > 0:
            left["min_tokens"] = minimum
        return left
