"""Fake engines that answer at once, so that a benchmark measures only the router."""

import asyncio
from dataclasses import replace

import msgspec
from aiohttp import web

from loadtests.engine import dialects
from loadtests.engine.batching import Sequence
from loadtests.engine.server import Engine, Options

EVENT_SECONDS = 0.02
_REPLY = dialects.Chat("chatcmpl-0", "sim", {}, Sequence(10, 2, generated=1))
_WHOLE = msgspec.json.encode(_REPLY.whole())
REPLY_BYTES = len(_WHOLE)


class _Options(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 1
    stream_options: dict[str, bool] = {}


async def _answer(request: web.Request) -> web.StreamResponse:
    raw = await request.read()
    options = msgspec.json.decode(raw, type=_Options) if len(raw) < 1000 else _Options()
    if not options.stream:
        return web.Response(body=_WHOLE, content_type="application/json")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    # A router that asks for token counts gets them, and so pays for reading them.
    reply = replace(_REPLY, body={"stream_options": options.stream_options})
    # vLLM writes its JSON without spaces.
    chunk = reply.delta(dialects.WORD).removeprefix(b"data: ")
    event = b"data: %b\n\n" % msgspec.json.format(chunk, indent=-1)
    for _ in range(options.max_tokens):
        await response.write(event)
        await asyncio.sleep(EVENT_SECONDS)
    await response.write_eof(reply.closing())
    return response


def instant_engines(count: int) -> list[Engine]:
    engines = [Engine(Options(remembered_requests=0)) for _ in range(count)]
    for engine in engines:
        engine.fault = _answer
    return engines
