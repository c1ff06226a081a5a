"""A real worker is killed in the middle of streams, which end as if it had not been."""

import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from tests.real.conftest import START_SECONDS
from tests.support.processes import wait_for

pytestmark = pytest.mark.real

TOKENS = 48
PROMPT = "Tell me a long story about a lighthouse keeper."
QUESTION = [{"role": "user", "content": PROMPT}]
GREEDY = {"model": "smol", "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def sdk(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key, max_retries=0)


def collect(stream, seen):
    for event in stream:
        seen.append(event)
    return seen


def chat(gateway, seen):
    create = sdk(gateway).chat.completions.create
    *chunks, last = collect(create(messages=QUESTION, max_tokens=TOKENS, **GREEDY, **STREAM), seen)
    assert len({(chunk.id, chunk.created) for chunk in seen}) == 1
    assert sum(bool(chunk.choices[0].delta.role) for chunk in chunks) == 1
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    usage = last.usage
    return text, chunks[-1].choices[0].finish_reason, usage.prompt_tokens, usage.completion_tokens


def completion(gateway, seen):
    create = sdk(gateway).completions.create
    stream = create(prompt="Once upon a time", max_tokens=TOKENS, **GREEDY, **STREAM)
    *chunks, last = collect(stream, seen)
    assert len({(chunk.id, chunk.created) for chunk in seen}) == 1
    text, usage = "".join(chunk.choices[0].text for chunk in chunks), last.usage
    return text, chunks[-1].choices[0].finish_reason, usage.prompt_tokens, usage.completion_tokens


def message(gateway, seen):
    client = anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0)
    call = {"type": "tool_use", "id": "t1", "name": "topic", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "The sea"}
    with client.messages.stream(
        model="smol",
        system=[{"type": "text", "text": "You tell stories."}],
        messages=[
            {"role": "user", "content": "Pick a topic."},
            {"role": "assistant", "content": [{"type": "text", "text": "I will."}, call]},
            {"role": "user", "content": [result, {"type": "text", "text": PROMPT}]},
        ],
        tools=[{"name": "topic", "input_schema": {"type": "object"}}],
        max_tokens=TOKENS,
        extra_body={"temperature": 0},
    ) as stream:
        collect((event for event in stream if event.type != "text"), seen)
        final = stream.get_final_message()
    [block], usage = final.content, final.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return block.text, final.stop_reason, usage.input_tokens + cached, usage.output_tokens


def response(gateway, seen):
    with sdk(gateway).responses.stream(input=PROMPT, max_output_tokens=TOKENS, **GREEDY) as stream:
        first, *events, last = collect(stream, seen)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    final = last.response
    assert (final.id, final.output_text) == (first.response.id, text)
    return text, final.status, final.usage.input_tokens, final.usage.output_tokens


READERS = [chat, completion, message, response]


@pytest.fixture(scope="module")
def unbroken(real_gateway):
    with ThreadPoolExecutor(len(READERS)) as pool:
        return list(pool.map(lambda read: read(real_gateway, []), READERS))


@pytest.mark.parametrize("victim", ["api-server", "core"])
def test_the_text_is_that_of_an_unbroken_run(real_gateway, unbroken, victim):
    gateway = real_gateway
    wait_for(lambda: {engine["state"] for engine in gateway.engines} == {"ready"}, START_SECONDS)
    doomed, spare = gateway.engines
    process = psutil.Process(doomed["pid"])
    if victim == "core":
        [process] = [p for p in process.children(recursive=True) if "EngineCor" in p.name()]
    seen, began = [[] for _ in READERS], time.time()
    gateway.post({}, f"/drain?id={spare['engine_id']}")
    with ThreadPoolExecutor(len(READERS)) as pool:
        results = pool.map(lambda read, events: read(gateway, events), READERS, seen)
        wait_for(lambda: min(map(len, seen)) > 10, 300)
        gateway.post({}, f"/resume?id={spare['engine_id']}")
        process.kill()
        assert list(results) == unbroken

    def attempts():
        recent = gateway.call("/status").json["recent"]
        return [record["attempts"] for record in recent if record["time"] > began]

    wait_for(lambda: len(attempts()) == len(READERS))
    assert attempts() == [2] * len(READERS)
