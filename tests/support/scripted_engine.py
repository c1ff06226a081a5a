"""An engine that always tells one story, and streams it with all of vLLM's awkward details.

Tokens split words and characters, stop strings hold text back, and the model ends with a token that
has no text. It goes on from any start of the story.
"""

from itertools import accumulate
from typing import NamedTuple

from aiohttp import web

from loadtests.engine.dialects import event
from tests.support.faults import EVENT_STREAM

TOKENS = [b"Once", b" upon", b" a", b" ti", b"me", b",", b" \xe6\x9d", b"\xb1", b" had", b" ", b"7"]
TOKENS += [b" cats", b".", b"\n\n", b"They", b" sle", b"pt", b" END", b" well", b"."]
STORY = b"".join(TOKENS)
TOKEN_ENDS = list(accumulate(map(len, TOKENS)))
VOCABULARY = sorted({*TOKENS, *(bytes([byte]) for byte in range(256))}, key=len, reverse=True)
TURN = "<assistant>"
CONTEXT_TOKENS = 4096


class Step(NamedTuple):
    text: str
    token: str
    count: int
    finish: str | None
    stop: str | None


def tokenize(text):
    rest, ids = text.encode(), []
    while rest:
        ids.append(next(id for id, token in enumerate(VOCABULARY) if rest.startswith(token)))
        rest = rest[len(VOCABULARY[ids[-1]]) :]
    return ids


def detokenize(ids):
    return b"".join(VOCABULARY[id] for id in ids).decode()


def text_in(content):
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content or () if "text" in part["type"])


def generate(begun, limit, body):
    stops = body.get("stop") or body.get("stop_sequences") or []
    stops = [stops] if isinstance(stops, str) else stops
    keeps_stop = body.get("include_stop_str_in_output")
    held = 0 if keeps_stop else max(map(len, stops), default=1) - 1
    assert STORY.startswith(begun.encode()), begun
    start, text, sent = len(begun.encode()), "", 0
    ends = [end for end in TOKEN_ENDS if end > start]
    for count, end in enumerate([*ends, None], 1):
        before, finish, stop = text, None if end else "stop", None
        if end and not STORY[start:end].decode(errors="replace").endswith("\ufffd"):
            text = STORY[start:end].decode()
        token = text[len(before) :] if end else "</s>"
        if count > (body.get("min_tokens") or 0):
            for stop in (
                each for each in stops if each in text[max(0, len(before) - len(each) + 1) :]
            ):
                text, finish = text[: text.rindex(stop) + len(stop) * bool(keeps_stop)], "stop"
        finish = finish or ("length" if count == limit else None)
        shown = len(text) if finish else max(sent, len(text) - held)
        yield Step(text[sent:shown], token, count, finish, stop)
        sent = shown
        if finish:
            return


class ScriptedEngine:
    """Use it as a simulated engine's `fault`."""

    def __init__(self, *, merges_system=False, trims=False, effort_without_thinking="none"):
        self.merges_system, self.trims = merges_system, trims
        self.effort_without_thinking = effort_without_thinking
        # The next stream breaks after this many events.
        self.breaks_after = None
        self.event_count = 0
        self.prompts = []

    async def __call__(self, request):
        body = await request.json()
        if request.path == "/detokenize":
            return web.json_response({"prompt": detokenize(body["tokens"])})
        prompt = self.render(request.path, body)
        if request.path in ("/tokenize", "/v1/messages/count_tokens"):
            ids = tokenize(prompt)
            return web.json_response({"tokens": ids, "count": len(ids), "input_tokens": len(ids)})
        if not body.get("stream"):
            return None
        self.prompts.append(prompt)
        events = list(self._events(request.path, body, prompt))
        if body.get("stop") or body.get("stop_sequences"):
            # In Anthropic's API and Responses, only the first closing event shows that the delta
            # before it has released the text that was held back. vLLM sends the two at once.
            for at, each in enumerate(events):
                if each.startswith(
                    (b"event: content_block_stop", b"event: response.output_text.done")
                ):
                    events[at - 1 : at + 1] = [events[at - 1] + each]
                    break
        count, self.breaks_after, self.event_count = self.breaks_after, None, len(events)
        response = web.StreamResponse(headers=EVENT_STREAM)
        await response.prepare(request)
        await response.write(b"".join(events[:count]))
        if count:
            request.transport.close()
        return response

    def render(self, path, body):
        """The chat template shows the effort, and the text of system and user messages."""
        if "prompt" in body:
            prompt = body["prompt"]
            prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
            return prompt if isinstance(prompt, str) else detokenize(prompt)
        turns = body.get("messages") or body["input"]
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else list(turns)
        begun = ""
        if body.get("continue_final_message") or turns[-1].get("status") == "in_progress":
            begun = text_in(turns.pop()["content"])
        turns.insert(
            0, {"role": "system", "content": body.get("system") or body.get("instructions")}
        )
        turns = [(t["role"], text_in(t.get("content"))) for t in turns if "role" in t]
        effort = body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort")
        effort = effort or (body.get("chat_template_kwargs") or {}).get("reasoning_effort")
        if path.startswith("/v1/messages"):
            effort = (body.get("output_config") or {}).get("effort")
            if (body.get("thinking") or {}).get("type") == "disabled":
                effort = self.effort_without_thinking
            if self.merges_system:
                system = "".join(text for role, text in turns if role == "system")
                turns = [("system", system), *(turn for turn in turns if turn[0] != "system")]
        shown = (f"<{role}>{text}" for role, text in turns if text and role in ("system", "user"))
        # Each effort has its own length, so that a count of tokens tells them apart.
        mark = "!" * [None, "none", "low", "medium", "high", "xhigh", "max"].index(effort)
        return mark + "".join(shown) + TURN + (begun.rstrip() if self.trims else begun)

    def _events(self, path, body, prompt):
        prompt_tokens = len(tokenize(prompt))
        names, default, write = {
            "/v1/chat/completions": (("max_completion_tokens", "max_tokens"), None, chunks),
            "/v1/completions": (("max_tokens",), 16, chunks),
            "/v1/messages": (("max_tokens",), None, message_events),
            "/v1/responses": (("max_output_tokens",), None, response_events),
        }[path]
        limit = next((body[name] for name in names if body.get(name) is not None), default)
        limit = int(limit or CONTEXT_TOKENS - prompt_tokens)
        assert limit >= max(1, body.get("min_tokens") or 0)
        steps = list(generate(prompt.partition(TURN)[2], limit, body))
        return write(body, steps, prompt_tokens, limit)


def chunks(body, steps, prompt_tokens, _limit):
    def chunk(choices, count):
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
        usage["total_tokens"] = prompt_tokens + count
        return event({"id": f"id{prompt_tokens}", "choices": choices, "usage": usage})

    is_chat, offset = "messages" in body, 0
    if is_chat:
        yield chunk([{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}], 0)
    for step in steps:
        if is_chat:
            choice = {"delta": {"content": step.text}}
            logprobs = {"content": [{"token": step.token, "logprob": -1.0}]}
        else:
            is_echoed = step.count == 1 and body.get("echo")
            choice = {"text": body["prompt"] + step.text if is_echoed else step.text}
            logprobs = {"tokens": [step.token], "token_logprobs": [-1.0], "text_offset": [offset]}
            offset += len(step.token)
        choice["logprobs"] = logprobs if body.get("logprobs") else None
        yield chunk([choice | {"stop_reason": step.stop, "finish_reason": step.finish}], step.count)
    yield chunk([], steps[-1].count)
    yield event("[DONE]")


def message_events(_body, steps, prompt_tokens, _limit):
    def typed(kind, **fields):
        return event({"type": kind, **fields}, kind)

    last, usage = steps[-1], {"input_tokens": prompt_tokens, "output_tokens": 0}
    yield typed("message_start", message={"id": "first", "usage": usage})
    yield typed("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for step in filter(lambda step: step.text, steps):
        yield typed("content_block_delta", index=0, delta={"type": "text_delta", "text": step.text})
    yield typed("content_block_stop", index=0)
    reason = "max_tokens" if last.finish == "length" else "end_turn"
    ending = {"stop_reason": "stop_sequence" if last.stop else reason, "stop_sequence": last.stop}
    yield typed("message_delta", delta=ending, usage=usage | {"output_tokens": last.count})
    yield typed("message_stop")


def response_events(body, steps, prompt_tokens, limit):
    numbers = iter(range(1000))

    def typed(kind, **fields):
        kind = f"response.{kind}"
        return event({**fields, "sequence_number": next(numbers), "type": kind}, kind)

    def scored(step, **more):
        return [{"token": step.token, "logprob": -1.0, **more}] * bool(body.get("include"))

    last, shown = steps[-1], [step for step in steps if step.text]
    status = "incomplete" if last.finish == "length" else "completed"
    response = {"id": "resp_1", "max_output_tokens": limit, "status": "in_progress", "output": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant"}
    at = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    logprobs = [each for step in shown for each in scored(step, bytes=list(step.token.encode()))]
    text = "".join(step.text for step in steps)
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs or None}
    yield typed("created", response=response)
    yield typed("in_progress", response=response)
    yield typed("output_item.added", output_index=0, item=item)
    yield typed("content_part.added", part={"text": ""}, **at)
    for step in shown:
        yield typed("output_text.delta", delta=step.text, logprobs=scored(step), **at)
    item = item | {"status": status, "content": [part]}
    yield typed("output_text.done", text=text, logprobs=[], **at)
    yield typed("content_part.done", part=part, **at)
    yield typed("output_item.done", item=item, output_index=0)
    usage = {"input_tokens": prompt_tokens, "output_tokens": last.count}
    usage["total_tokens"] = prompt_tokens + last.count
    if status == "incomplete":
        response["incomplete_details"] = {"reason": "max_output_tokens"}
    yield typed(status, response=response | {"status": status, "output": [item], "usage": usage})
