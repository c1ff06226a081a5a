"""The prompt of an abandoned /v1/responses stream is charged as its worker counts it."""

import pytest
from aiohttp import web

from tests.support.cluster import FOREVER, until


@pytest.mark.parametrize("has_tokenizer", [True, False])
async def test_the_worker_counts_what_its_template_adds(cluster, has_tokenizer):
    async def tokenize(request):
        if request.path != "/tokenize":
            return None
        assert (await request.json())["messages"] == [{"role": "user", "content": "Hi"}]
        return web.json_response({"count": 40}) if has_tokenizer else web.Response(status=404)

    gateway, [engine] = await cluster.start(1)
    engine.engine.fault = tokenize
    body = {"input": "Hi", "stream": True, "max_output_tokens": FOREVER}
    async with gateway.open("POST", "/v1/responses", body) as reply:
        await reply.content.readuntil(b"output_text.delta")
    await until(lambda: gateway.service.observer.recent)
    prompt_tokens = gateway.service.observer.recent[0].prompt_tokens
    assert prompt_tokens == 40 if has_tokenizer else 0 < prompt_tokens < 40
