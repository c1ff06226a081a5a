"""httpx2's asynchronous transport, with two faults of its dependencies mended."""

import asyncio

import anyio
import httpx2


class Transport(httpx2.AsyncHTTPTransport):
    """It can be cancelled at any moment, and a broken connection raises only httpx2's errors."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        # anyio swallows an asyncio cancellation that comes just as it connects. It never loses one
        # of its own, so the request runs in a task that is cancelled through a scope.
        scope = anyio.CancelScope()
        sending = asyncio.create_task(self._send(request, scope))
        try:
            await asyncio.wait([sending])
        except asyncio.CancelledError:
            scope.cancel()
            [outcome] = await asyncio.gather(sending, return_exceptions=True)
            if isinstance(outcome, httpx2.Response):
                await outcome.aclose()
            raise
        return sending.result()

    async def _send(self, request: httpx2.Request, scope: anyio.CancelScope) -> httpx2.Response:
        try:
            with scope:
                return await super().handle_async_request(request)
        except AttributeError as error:
            # uvloop drops the socket of a connection that is reset at once, as by a server that is
            # being killed. anyio then looks for that socket's address.
            if error.name != "getpeername":
                raise
            raise httpx2.ReadError("The connection was reset.", request=request) from error
        raise asyncio.CancelledError
