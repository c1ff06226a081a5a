"""httpx2's asynchronous transport, with workarounds for two bugs in anyio and uvloop."""

import asyncio

import anyio
import httpx2


class Transport(httpx2.AsyncHTTPTransport):
    """Never loses a cancellation, and raises httpx2.ReadError if a new connection is reset."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        # httpx2 connects through anyio, which can swallow a Task.cancel() that comes just as the
        # connection opens. anyio's own CancelScope is reliable, so a cancellation is passed on
        # through one.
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
            # If a server resets a connection as it opens, uvloop drops the socket. anyio then calls
            # getpeername() on None.
            if error.name != "getpeername":
                raise
            raise httpx2.ReadError("The connection was reset.", request=request) from error
        # The scope has absorbed its own cancellation, and there is no response to return.
        raise asyncio.CancelledError
