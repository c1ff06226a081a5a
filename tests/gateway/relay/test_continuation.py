"""A stream whose worker fails goes on, and the client can't tell."""

import asyncio
import json
import os
import signal

import anthropic
import pytest
from aiohttp import web

from gateway.http import sse
from loadtests.engine import dialects
from loadtests.engine.dialects import event, numbers
from loadtests.engine.prompts import render, render_messages
from tests.support import faults
from tests.support.cluster import CHAT, KEY, chat, until
from tests.support.processes import LAUNCH

TOKENS = 60
WHOLE_TEXT = numbers(0, TOKENS)
QUESTION = [{"role": "user", "content": "Count."}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
USAGE = {"stream_options": {"include_usage": True}}


async def read_chat(gateway):
    stream = await gateway.sdk().chat.completions.create(
        model="sim", messages=QUESTION, tools=TOOLS, max_tokens=TOKENS, stream=True, **USAGE
    )
    *chunks, last = [chunk async for chunk in stream]
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    [finish] = [each for chunk in chunks if (each := chunk.choices[0].finish_reason)]
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, finish, last.usage.prompt_tokens, last.usage.completion_tokens


async def read_completion(gateway):
    stream = await gateway.sdk().completions.create(
        model="sim", prompt="Count.", max_tokens=TOKENS, stream=True, **USAGE
    )
    *chunks, last = [chunk async for chunk in stream]
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    [finish] = [each for chunk in chunks if (each := chunk.choices[0].finish_reason)]
    text = "".join(chunk.choices[0].text for chunk in chunks)
    return text, finish, last.usage.prompt_tokens, last.usage.completion_tokens


async def read_message(gateway):
    client = anthropic.AsyncAnthropic(base_url=gateway.url, api_key=KEY, max_retries=0)
    async with client.messages.stream(model="sim", messages=QUESTION, max_tokens=TOKENS) as stream:
        message = await stream.get_final_message()
    usage = message.usage
    prompt_tokens = usage.input_tokens + (usage.cache_read_input_tokens or 0)
    text = "".join(block.text for block in message.content)
    return text, message.stop_reason, prompt_tokens, usage.output_tokens


async def read_response(gateway):
    responses = gateway.sdk().responses
    async with responses.stream(model="sim", input=QUESTION, max_output_tokens=TOKENS) as stream:
        events = [each async for each in stream]
    first, last = events[0].response, events[-1].response
    assert first.id == last.id
    assert [each.sequence_number for each in events] == list(range(len(events)))
    [item_id] = {each.item_id for each in events if hasattr(each, "item_id")}
    assert [item.id for item in last.output] == [item_id]
    text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    assert text == last.output_text
    kinds = [each.type for each in events if each.type != "response.output_text.delta"]
    return text, kinds, last.usage.input_tokens, last.usage.output_tokens


READERS = [read_chat, read_completion, read_message, read_response]


async def start(cluster, count=2, tokens_per_event=1, **settings):
    """Only the first engine is slow, so that there is time to break its stream."""
    options = {"counts": True, "tokens_per_event": tokens_per_event}
    engines = await cluster.engines(1, **options)
    engines += await cluster.engines(count - 1, speed=20, **options)
    return await cluster.gateway(engines, **settings), engines


async def mid_stream(engine):
    await until(lambda: engine.engine.core.batcher.generated_tokens > 12)


async def crash(engine):
    await engine.crash()


async def core_dies(engine):
    engine.engine.core.die()


async def aborts(engine):
    engine.engine.core.batcher.paused = True
    engine.engine.core.abort_all()


async def hangs(engine):
    engine.engine.core.thawed.clear()


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("fail", [crash, core_dies, aborts, hangs])
async def test_the_client_gets_what_an_unbroken_stream_gives(cluster, read, fail):
    stall_timeout = 1 if fail is hangs else 60
    gateway, [first, second] = await start(cluster, tokens_per_event=3, stall_timeout=stall_timeout)
    reading = asyncio.create_task(read(gateway))
    await mid_stream(first)
    await fail(first)
    continued = await reading
    assert 0 < second.engine.core.batcher.generated_tokens < TOKENS
    assert continued == await read(gateway)
    assert (continued[0], continued[3]) == (WHOLE_TEXT, TOKENS)
    await until(lambda: gateway.service.observer.recent and gateway.is_idle)
    record = gateway.service.observer.recent[0]
    assert (record.attempts, record.error, record.output_tokens) == (2, None, TOKENS)


@pytest.mark.parametrize("read", READERS)
async def test_a_stream_can_break_after_any_event(cluster, read, monkeypatch):
    monkeypatch.setattr(f"{__name__}.TOKENS", 3)
    monkeypatch.setattr("gateway.relay.answer.BATCH_BYTES", 400)
    gateway, [engine] = await start(cluster, 1)
    unbroken = await read(gateway)
    sent = engine.received[0]
    events = sse.split((await gateway.post(sent.body, sent.path)).body)
    for count in range(1, len(events)):
        engine.engine.fault = once(faults.stream(b"".join(events[:count]), then="abort"))
        assert await read(gateway) == unbroken, count


def once(fault):
    faults_left = [fault]

    async def first_time(request):
        return await faults_left.pop()(request) if faults_left else None

    return first_time


async def test_an_attached_worker_that_comes_back_continues_its_own_stream(cluster):
    gateway, [engine] = await start(cluster, 1)
    reading = asyncio.create_task(read_chat(gateway))
    await mid_stream(engine)
    await engine.crash()
    await until(lambda: not gateway.worker(engine).may_queue_for)
    await engine.start()
    assert (await reading)[0] == WHOLE_TEXT


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_launched_worker_that_is_killed_finishes_after_its_restart(
    cluster, kvgate, streamed
):
    process = await asyncio.to_thread(kvgate(*LAUNCH, "--workers", "1", "--sim-counts").ready)
    client = await cluster.client(process.url, process.key)
    request = asyncio.create_task(client.post(chat(stream=streamed, max_tokens=200)))
    while not (worker := (await client.get("/engines")).json[0])["load"]:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.3)
    os.kill(worker["pid"], signal.SIGKILL)
    answer = await request
    text = text_of(answer) if streamed else answer.json["choices"][0]["message"]["content"]
    assert text == numbers(0, 200)
    assert (await client.get("/engines")).json[0]["restarts"] == 1


def chunk(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return event({"id": "first", "choices": [choice]})


def events_of(answer):
    data = map(sse.data_of, sse.split(answer.body))
    return [json.loads(each) for each in data if each not in (b"", b"[DONE]")]


def text_of(answer):
    choices = [choice for each in events_of(answer) for choice in each["choices"]]
    return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)


def generation_requests(engine):
    return [json.loads(each.body) for each in engine.received if each.path.startswith("/v1/")]


def replies(**by_route):
    """A fault that answers the routes with these last names, and leaves the others be."""

    async def fault(request):
        reply = by_route.get(request.path.rpartition("/")[2])
        return await reply(request) if reply else None

    return fault


async def break_after(cluster, events, body, path=CHAT, second_fault=None, **settings):
    gateway, [first, second] = await start(cluster, **settings)
    first.engine.fault = faults.stream(*events, then="abort")
    second.engine.fault = second_fault
    return await gateway.post(body | {"stream": True}, path), generation_requests(second)


TEXT = [chunk(role="assistant", content=""), chunk(content=" 000"), chunk(content=" 001")]
TOOL_CALL = chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "f"}}])


@pytest.mark.parametrize(
    ("events", "fields", "reason"),
    [
        ([*TEXT, TOOL_CALL], {}, "a tool call has begun"),
        ([chunk(reasoning="Hm")], {}, "during reasoning"),
        ([chunk(reasoning_content="Hm")], {}, "during reasoning"),
        (TEXT, {"include_reasoning": False}, "reasoning is hidden"),
        (TEXT, {"n": 2}, "several choices"),
        (TEXT, {"response_format": {"type": "json_object"}}, "a grammar"),
        (TEXT, {"structured_outputs": {"regex": ".*"}}, "a grammar"),
        (TEXT, {"tools": TOOLS, "tool_choice": "required"}, "a grammar"),
        (TEXT, {"return_token_ids": True}, "`return_token_ids`"),
        (TEXT, {"messages": 7}, "unknown form"),
        ([b"data: what\n\n"], {}, "unknown form"),
    ],
)
async def test_what_cannot_be_continued_ends_in_an_error(cluster, caplog, events, fields, reason):
    answer, sent = await break_after(cluster, events, chat(max_tokens=5) | fields)
    *before, last = sse.split(answer.body)
    assert (before, sent) == (events, [])
    assert json.loads(sse.data_of(last))["error"]["code"] == "worker_failed"
    assert reason in caplog.text


async def test_a_stop_string_across_the_break_is_not_passed_over(cluster):
    answer, _ = await break_after(cluster, TEXT, chat(max_tokens=5, stop=["x", "01 002"]))
    assert b" 002" not in answer.body
    assert "across the break" in events_of(answer)[-1]["error"]["message"]


async def test_the_mere_start_of_a_stop_string_is_no_obstacle(cluster):
    answer, _ = await break_after(cluster, TEXT, chat(max_tokens=5, stop=["01 x"]))
    assert text_of(answer).startswith(numbers(0, 5))


@pytest.mark.parametrize(
    "fields", [{"include_reasoning": False}, {"response_format": {"type": "json_object"}}]
)
async def test_a_stream_without_text_simply_starts_again(cluster, fields):
    answer, [sent] = await break_after(cluster, TEXT[:1], chat(max_tokens=5, **fields))
    assert (text_of(answer), sent["messages"]) == (numbers(0, 5), chat()["messages"])


async def test_the_setting_turns_it_off(cluster):
    answer, sent = await break_after(cluster, TEXT, chat(), no_stream_continuation=True)
    assert (events_of(answer)[-1]["error"]["code"], sent) == ("worker_failed", [])


async def test_the_engines_own_error_ends_a_stream_that_cannot_go_on(cluster):
    events = [*TEXT, TOOL_CALL + event(dialects.DEAD), sse.DONE]
    answer, _ = await break_after(cluster, events, chat())
    assert answer.body == b"".join(events)


async def test_an_overlong_stream_is_not_kept(cluster, monkeypatch):
    monkeypatch.setattr("gateway.relay.answer.BATCH_BYTES", 10)
    monkeypatch.setattr("gateway.relay.answer.MAX_COMPRESSED_BYTES", 100)
    answer, sent = await break_after(cluster, TEXT, chat())
    assert ("error" in events_of(answer)[-1], sent) == (True, [])


async def test_a_stream_that_breaks_twice_is_not_sent_to_a_third_worker(cluster):
    gateway, engines = await start(cluster, 3)
    for engine in engines:
        engine.engine.fault = replies(completions=faults.stream(*TEXT, then="abort"))
    answer = await gateway.post(chat(stream=True, max_tokens=9))
    assert "failed mid-reply" in events_of(answer)[-1]["error"]["message"]
    assert sorted(len(generation_requests(engine)) for engine in engines) == [0, 1, 1]


async def test_the_second_request_keeps_the_clients_fields_and_what_is_left_of_its_limits(cluster):
    fields = {"max_completion_tokens": 7, "min_tokens": 5, "stop": "x", "unknown": ["é"]}
    answer, [sent] = await break_after(cluster, TEXT, chat(**fields))
    assert text_of(answer) == numbers(0, 7)
    assert sent == {
        **fields,
        "model": "sim",
        "messages": [*chat()["messages"], {"role": "assistant", "content": " 000 001"}],
        "stream": True,
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_completion_tokens": 5,
        "min_tokens": 3,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }


async def test_a_clients_own_prefill_is_extended(cluster):
    body = chat("hi", " 999", max_tokens=3, continue_final_message=True)
    answer, [sent] = await break_after(cluster, TEXT, body)
    assert (text_of(answer), sent["messages"][1]["content"]) == (numbers(0, 3), " 999 000 001")


@pytest.mark.parametrize(
    ("prompt", "continued"),
    [("a", "a 000"), (["a"], "a 000"), ([1, 2], [1, 2, int.from_bytes(b" 000")])],
)
async def test_a_completion_has_sixteen_tokens_by_default(cluster, prompt, continued):
    events = [event({"id": "first", "choices": [{"text": " 000"}]})]
    _, [sent] = await break_after(cluster, events, {"prompt": prompt}, "/v1/completions")
    assert (sent["prompt"], sent["max_tokens"]) == (continued, 15)


async def test_events_are_counted_if_the_worker_has_no_tokenizer(cluster):
    fault = replies(tokenize=faults.answer(404))
    answer, _ = await break_after(cluster, TEXT, chat(max_tokens=5), second_fault=fault)
    assert text_of(answer) == numbers(0, 5)


async def test_a_tokenizer_that_answers_null_ends_the_stream_in_an_error(cluster):
    fault = replies(tokenize=faults.answer(body=b'{"tokens": null}'))
    answer, sent = await break_after(cluster, TEXT, chat(max_tokens=5), second_fault=fault)
    assert (events_of(answer)[-1]["error"]["code"], sent) == ("worker_failed", [])


def with_template(template, **other_replies):
    """An engine with this chat template, for which each character is a token."""

    async def tokenize(request):
        body = await request.json()
        text = body.get("prompt") or "<user>Hi<assistant>"
        if body.get("continue_final_message"):
            text += template(body["messages"][-1])
        return web.json_response({"tokens": list(map(ord, text))})

    async def detokenize(request):
        return web.json_response({"prompt": "".join(map(chr, (await request.json())["tokens"]))})

    return replies(tokenize=tokenize, detokenize=detokenize, **other_replies)


@pytest.mark.parametrize(
    ("template", "reasoning", "is_continued"),
    [
        ("{content}", "", True),
        ("{content}<end><assistant>", "", False),
        ("<think></think>{content}", "", False),
        ("<think>\n{reasoning}\n</think>\n\n{content}", "Hm.\n", True),
        ("<think></think>{content}", "Hm.\n", False),
        ("{content}", "Hm.\n", False),
    ],
)
async def test_only_a_template_that_keeps_the_output_may_continue_it(
    cluster, template, reasoning, is_continued
):
    events = [chunk(reasoning=reasoning), *TEXT]
    fault = with_template(template.format_map)
    answer, sent = await break_after(cluster, events, chat(max_tokens=50), second_fault=fault)
    assert bool(sent) == answer.body.endswith(sse.DONE) == is_continued


async def test_only_the_reasoning_before_the_break_is_counted_as_reasoning(cluster):
    usage = {"prompt_tokens": 50, "completion_tokens": 1}
    usage["completion_tokens_details"] = {"reasoning_tokens": 1}
    rest = [chunk("stop", content="!"), event({"choices": [], "usage": usage}), sse.DONE]
    fault = with_template("<{reasoning}>{content}".format_map, completions=faults.stream(*rest))
    events = [chunk(reasoning="Hm."), chunk(content="Hi")]
    body = chat(max_tokens=50, stream_options={"include_usage": True})
    answer, _ = await break_after(cluster, events, body, second_fault=fault)
    assert events_of(answer)[-1]["usage"] == {
        "prompt_tokens": 43,
        "completion_tokens": 8,
        "total_tokens": 51,
        "completion_tokens_details": {"reasoning_tokens": 3},
    }


@pytest.mark.parametrize("trims", [True, False])
async def test_white_space_that_the_template_trims_is_not_doubled(cluster, trims):
    rest = [chunk(content="\n"), chunk(content="\nb")] if trims else [chunk(content="b")]
    fault = with_template(
        lambda message: message["content"].strip() if trims else message["content"],
        completions=faults.stream(*rest, sse.DONE),
    )
    body = chat(max_tokens=9)
    answer, [sent] = await break_after(cluster, [chunk(content="a\n\n")], body, second_fault=fault)
    assert (text_of(answer), sent["max_tokens"]) == ("a\n\nb", 8 if trims else 6)


async def test_text_that_the_second_worker_takes_for_reasoning_is_an_error(cluster):
    fault = replies(completions=faults.stream(chunk(reasoning=" 002"), sse.DONE))
    answer, _ = await break_after(cluster, TEXT, chat(max_tokens=9), second_fault=fault)
    assert "for reasoning" in events_of(answer)[-1]["error"]["message"]


async def test_a_message_goes_on_as_a_chat_and_can_end_in_a_tool_call(cluster):
    gateway, [first, second] = await start(cluster)
    rest = [chunk(content="!"), TOOL_CALL]
    rest += [chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": '{"a": 1}'}}])]

    async def go_on(request):
        usage = {"prompt_tokens": len(render(await request.json())) // 4, "completion_tokens": 5}
        usage["prompt_tokens_details"] = {"cached_tokens": 3, "created_cache_tokens": 9999}
        return await faults.stream(*rest, event({"choices": [], "usage": usage}), sse.DONE)(request)

    second.engine.fault = replies(completions=go_on)
    use = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "42"}
    client = anthropic.AsyncAnthropic(base_url=gateway.url, api_key=KEY, max_retries=0)
    async with client.messages.stream(
        model="sim",
        max_tokens=500,
        system=[{"type": "text", "text": t} for t in ("x-anthropic-billing-header: 1", "Be kind.")],
        messages=[
            *QUESTION,
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
        ],
        tools=[{"name": "f", "input_schema": {"type": "object"}}],
    ) as stream:
        await mid_stream(first)
        await first.crash()
        message = await stream.get_final_message()
    text, call = message.content
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "f", {"a": 1})
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (0, 3)
    first_prompt = render_messages(generation_requests(first)[0])
    assert message.usage.cache_creation_input_tokens == len(first_prompt) // 4 - 3
    [sent] = generation_requests(second)
    assert [(each["role"], each.get("content")) for each in sent["messages"]] == [
        ("system", "Be kind."),
        ("user", "Count."),
        ("assistant", None),
        ("tool", "42"),
        ("user", "Go on."),
        ("assistant", text.text.removesuffix("!")),
    ]
    assert (sent["tools"][0]["function"]["name"], sent["tool_choice"]) == ("f", "auto")


async def test_a_response_whose_text_was_complete_can_end_in_a_tool_call(cluster):
    gateway, [first, second] = await start(cluster)
    call = {"id": "fc", "type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    rest = [
        {"type": "response.output_item.added", "output_index": 0, "item": call},
        {"type": "response.output_item.done", "output_index": 0, "item": call},
        {"type": "response.completed", "response": {"id": "second", "output": [call]}},
    ]
    second.engine.fault = replies(responses=faults.stream(*(event(e, e["type"]) for e in rest)))
    body = {"input": "Count.", "max_output_tokens": 500, "stream": True}
    request = asyncio.create_task(gateway.post(body, "/v1/responses"))
    await mid_stream(first)
    await first.crash()
    *_, message_done, call_added, _, completed = events_of(await request)
    assert (message_done["output_index"], call_added["output_index"]) == (0, 1)
    assert completed["response"]["output"] == [message_done["item"], call]
    assert generation_requests(second)[0]["store"] is False


async def test_a_response_that_breaks_before_its_first_token_is_stored_under_its_id(cluster):
    gateway, [first, _] = await start(cluster)
    first.engine.core.thawed.clear()
    stream = await gateway.sdk().responses.create(input="Count.", stream=True)
    created = await anext(stream)
    await first.crash()
    assert [each async for each in stream][-1].response.output_text == numbers(0, 4)
    stored = await gateway.sdk().responses.retrieve(created.response.id)
    assert stored.output_text == numbers(0, 4)
