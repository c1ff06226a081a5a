"""Ways for a simulated engine to answer badly."""

import asyncio

from aiohttp import web

EVENT_STREAM = {"content-type": "text/event-stream"}


async def hang_up(request):
    request.transport.abort()
    return web.Response()


def answer(status=200, body=b"", **headers):
    async def fault(_request):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return web.Response(status=status, body=body, headers=named)

    return fault


def stream(*steps, then="end", headers=EVENT_STREAM):
    """Write each bytes and wait for each event in `steps`; then "end" well, or "abort"."""

    async def fault(request):
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        for step in steps:
            await (step.wait() if isinstance(step, asyncio.Event) else response.write(step))
            await asyncio.sleep(0.02)
        if then == "abort":
            request.transport.abort()
        return response

    return fault
