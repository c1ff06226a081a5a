"""Prepares the continuation of one broken stream, and its request for a second worker.

The seam is the place where the first worker's output ends and the second one's begins.
"""

import asyncio
from functools import partial

from engines.vllm.client import EngineClient
from gateway.relay.answer import Transcript
from gateway.relay.continuation import requests
from gateway.relay.continuation.chunks import ChunkSplice
from gateway.relay.continuation.messages import MessageSplice
from gateway.relay.continuation.messages_as_chat import Rules
from gateway.relay.continuation.output import Output
from gateway.relay.continuation.requests import Builder, ResumePlan
from gateway.relay.continuation.responses import ResponseSplice
from gateway.relay.continuation.splice import CannotContinue, Json, Seam, Splice
from gateway.relay.continuation.tokenizer import NoTokenizer, Tokenizer
from gateway.relay.relay import RelayRequest
from gateway.request.parse_queue import ParseQueue
from gateway.request.relayed_routes import CHAT
from gateway.request.rewrite import Body

# Each route has a class that joins the two streams, and a function that builds the second request.
APIS: dict[str, tuple[type[Splice], Builder]] = {
    "/v1/chat/completions": (ChunkSplice, requests.chat),
    "/v1/completions": (ChunkSplice, requests.completion),
    "/v1/messages": (MessageSplice, requests.messages),
    "/v1/responses": (ResponseSplice, requests.response),
}


class Continuation:
    _output: Output
    _plan: ResumePlan

    def __init__(self, request: RelayRequest, splice: Splice, queue: ParseQueue) -> None:
        self.splice = splice
        self.route = CHAT if isinstance(splice, MessageSplice) else request.route
        self._request = request
        self._queue = queue

    @classmethod
    async def of(
        cls, request: RelayRequest, transcript: Transcript, queue: ParseQueue
    ) -> "Continuation":
        """Work out how to go on from what the client has been sent, or raise CannotContinue."""
        if not transcript.is_complete:
            raise CannotContinue("it is too long")
        new_splice, build = APIS[request.route.path]
        self = cls(request, splice := new_splice(), queue)
        for events in transcript.batches():
            splice.observe(events)
            # Let healthy streams run, since a crash leaves many long transcripts to parse at once.
            await asyncio.sleep(0)
        if splice.is_reasoning:
            raise CannotContinue("it broke during reasoning")
        self._output = splice.output(is_flushed=transcript.was_closing)
        # If the answer's text is complete, send the original request, just for its closing events.
        await self._make_plan(build, Output() if splice.has_finished else self._output)
        # Charge the new body to the memory budget, even if that is full: the answer is half sent.
        request.claim.add(len(self._plan.body))
        return self

    async def body_for(self, engine: EngineClient) -> Body:
        """Return the body to send to this second engine, and prepare the splice for its reply."""
        tokenizer = Tokenizer(engine, self._request.permit.record.model)
        await self._follow_rules_of(tokenizer)
        plan, output, fields = self._plan, self._output, dict(self.splice.request_fields)
        seam = self.splice.seam = await _measure_seam(plan, output, tokenizer)
        if self.splice.has_finished:
            seam.tokens, seam.is_at_end = output.steps[-1].tokens or output.text_events, True
        if plan.prompt_ids is not None:
            fields["prompt"] = plan.prompt_ids + await tokenizer.tokenize(plan.after)
        return Body(plan.body).adding(fields | self._limits_after(seam))

    async def _make_plan(self, build: Builder, output: Output) -> None:
        parser, request = partial(requests.plan, build=build, output=output), self._request
        self._plan = await self._queue.parse(parser, bytes(request.body), request.client.sender)

    async def _follow_rules_of(self, tokenizer: Tokenizer) -> None:
        """Rebuild a /v1/messages request, if its prompt depends on how this worker converts it."""
        has_system = self._plan.has_later_system_message
        variables = self._plan.variables_without_thinking
        if has_system or variables is not None:
            merges = has_system and await tokenizer.merges_system_messages()
            rules = Rules(merges)
            if variables is not None:
                rules = Rules(merges, await tokenizer.effort_without_thinking(variables))
            await self._make_plan(partial(requests.messages, rules=rules), self._output)

    def _limits_after(self, seam: Seam) -> Json:
        """Return `max_tokens` and `min_tokens`, less the tokens that were generated already."""
        plan, limits = self._plan, {}
        # Prefer the limit that the first worker reported, which may be the model's default.
        max_tokens = (seam.tokens and self.splice.max_tokens) or plan.max_tokens
        if max_tokens is not None:
            limits[plan.limit_field] = max_tokens - seam.tokens
            seam.is_at_end |= max_tokens <= seam.tokens
        if plan.min_tokens > seam.tokens:
            limits["min_tokens"] = plan.min_tokens - seam.tokens
        return {plan.limit_field: 1} if seam.is_at_end else limits


async def _measure_seam(plan: ResumePlan, output: Output, tokenizer: Tokenizer) -> Seam:
    """Work out how the output so far enters the second prompt, and how many tokens it counts as."""
    if not plan.text:
        return Seam(checks_prompt=True, scored=output.scored(output.steps))
    try:
        text, added_tokens = await _as_prompt(plan, output, tokenizer)
    except NoTokenizer:
        # Without /tokenize only plain text can go on. Reasoning needs a check that the template
        # keeps it, and a prompt of token ids needs the output's ids.
        if output.reasoning or plan.prompt_ids is not None:
            raise
        text, added_tokens = plan.text, None
    seam = Seam(stops=plan.stops, prompt_text=text)
    seam.checks_prompt = added_tokens is not None and "messages" in plan.after
    seam.repeated, seam.unsent = output.text[len(text) :], text[len(output.text) :]
    boundary = output.boundary(text, plan.held_chars)
    # If the text ends inside a token, that token is left for the second worker to count.
    if boundary and boundary.tokens is not None:
        seam.tokens = boundary.tokens
    elif added_tokens is None:
        # With no count from either worker, estimate one token for each event.
        seam.tokens = output.text_events
    else:
        fragment = text[boundary.chars :] if boundary else ""
        if plan.held_chars and not boundary:
            # No token boundary is known, so assume that the last word is the unfinished token.
            fragment = "".join(text.rpartition(" ")[1:])
        seam.tokens = max(0, added_tokens - len(await tokenizer.tokenize_text(fragment)))
    seam.added_tokens = seam.tokens if added_tokens is None else added_tokens
    seam.scored = boundary.scored_later if boundary else output.scored(output.steps)[seam.tokens :]
    seam.reasoning_tokens = len(await tokenizer.tokenize_text(output.reasoning))
    return seam


async def _as_prompt(plan: ResumePlan, output: Output, tokenizer: Tokenizer) -> tuple[str, int]:
    """Return the text as the prompt will have it, and the tokens that it adds to the prompt."""
    before, after = await tokenizer.tokenize(plan.before), await tokenizer.tokenize(plan.after)
    text = plan.text
    if "messages" in plan.after:
        prompt = await tokenizer.detokenize(after)
        added = text.removeprefix(plan.echo)
        _check_template(await tokenizer.detokenize(before), prompt, added, output.reasoning)
        if not prompt[-1:].isspace():
            text = text.rstrip()
    return text, len(after) - len(before)


def _check_template(*prompts_and_output: str) -> None:
    """Check that the new prompt is the old one followed by the output, white space aside.

    Some templates close the assistant's turn anyway, and the model would then start again. Others
    drop the reasoning, or put an empty reasoning block before the text.
    """
    before, after, text, reasoning = ("".join(each.split()) for each in prompts_and_output)
    between = after.removeprefix(before).removesuffix(text)
    is_faithful = after == before + between + text and reasoning in between
    if not is_faithful or (between and not reasoning):
        raise CannotContinue("its chat template would change the output so far")
