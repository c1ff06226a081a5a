"""Fake engines that answer at once, so that a benchmark measures only the router."""

import asyncio

import msgspec
from aiohttp import web

from loadtests.engine import dialects
from loadtests.engine.batching import Sequence
from loadtests.engine.server import Engine, Options

EVENT_SECONDS = 0.02
_REPLY = dialects.Chat("chatcmpl-0", "sim", {}, Sequence(10, 2, generated=1))
_WHOLE, _EVENT = msgspec.json.encode(_REPLY.whole()), _REPLY.delta(dialects.WORD)
REPLY_BYTES = len(_WHOLE)


class _Options(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 1


async def _answer(request: web.Request) -> web.StreamResponse:
    raw = await request.read()
    options = msgspec.json.decode(raw, type=_Options) if len(raw) < 1000 else _Options()
    if not options.stream:
        return web.Response(body=_WHOLE, content_type="application/json")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(options.max_tokens):
        await response.write(_EVENT)
        await asyncio.sleep(EVENT_SECONDS)
    await response.write_eof(_REPLY.closing())
    return response


def instant_engines(count: int) -> list[Engine]:
    engines = [Engine(Options(remembered_requests=0)) for _ in range(count)]
    for engine in engines:
        engine.fault = _answer
    return engines
