"""The HTTP client that carries requests to one worker."""

from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from yarl import URL

from engines.endpoint import Endpoint

Headers = list[tuple[bytes, bytes]]


class UpstreamError(Exception):
    def __init__(self, why: str, *, delivered: bool = True) -> None:
        super().__init__(why)
        self.delivered = delivered  # whether the engine may have seen the request


@dataclass(frozen=True, slots=True)
class Call:
    method: str
    target: str  # path and query
    headers: Sequence[tuple[bytes, bytes]]
    body: bytes


class Reply:
    """Owns its connection until closed. Closing it early makes the engine drop the request."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers: Headers = [(name.lower(), value) for name, value in response.raw_headers]
        self._response = response

    async def read(self) -> bytes:
        """Whatever has arrived, or b"" at the end."""
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, OSError) as error:
            raise UpstreamError("its reply broke off") from error

    def close(self) -> None:
        self._response.release()


class Upstream:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url = endpoint.url
        self._pooled = endpoint.session()
        self._unpooled = endpoint.session(reuse=False)

    async def send(self, call: Call, *, new_connection: bool = False) -> Reply:
        session = self._unpooled if new_connection else self._pooled
        try:
            response = await session.request(
                call.method,
                URL(self._url + call.target, encoded=True),
                headers=[(n.decode(), v.decode(errors="replace")) for n, v in call.headers],
                data=call.body or None,
                skip_auto_headers=("content-type",),
                allow_redirects=False,
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise UpstreamError("it can't be reached", delivered=False) from error
        except (aiohttp.ClientError, OSError) as error:
            raise UpstreamError("it closed the connection") from error
        return Reply(response)

    async def close(self) -> None:
        await self._pooled.close()
        await self._unpooled.close()
