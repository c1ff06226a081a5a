"""Fetches a request's media, so that a client can't make an engine connect where it likes.

An engine would fetch any address that it can reach, such as the host's own services or a cloud's
metadata. Checking a URL and passing it on would not do, since the engine would resolve the name
again, and follow redirects.
"""

import asyncio
import base64
import re
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

import httpx2

from engines.transport import Transport
from gateway import __version__
from gateway.errors import BadRequest, BodyTooLarge, RequestError
from gateway.http.budget import MemoryClaim
from gateway.request.rewrite import Replacement

ANY_PUBLIC_HOST = "*"
FETCH_SECONDS = 30
MAX_URLS = 256
MAX_REDIRECTS = 10
CONNECTIONS = 8
# Base64 turns three bytes into four, so pieces of this size can be encoded one by one.
_PIECE_BYTES = 3 << 16
_tls_context = cache(ssl.create_default_context)
_NAT64 = IPv6Network("64:ff9b::/96")


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast
    # These forms of IPv6 address lead to the IPv4 address inside them.
    inner = address.ipv4_mapped or address.sixtofour
    if address in _NAT64:
        inner = IPv4Address(address.packed[-4:])
    return is_public(inner) if inner else address.is_global and address in IPv6Network("2000::/3")


def is_allowed(host: str, address: IPv4Address | IPv6Address, allowed: Sequence[str]) -> bool:
    """Return whether `allowed` lists the name, address or network. `*` is any public address."""
    for entry in allowed:
        with suppress(ValueError):
            if address in ip_network(entry, strict=False):
                return True
    return host in map(str.lower, allowed) or (ANY_PUBLIC_HOST in allowed and is_public(address))


class MediaFetch:
    def __init__(self, allowed: Sequence[str], max_bytes: int, claim: MemoryClaim) -> None:
        self._allowed = allowed
        self._bytes_left = max_bytes
        self._claim = claim
        self._connections = asyncio.Semaphore(CONNECTIONS)

    async def contents(self, urls: Sequence[tuple[str, Replacement]]) -> tuple[Replacement, ...]:
        """Return the replacement of each URL by a `data:` URL with its content."""
        if len(urls) > MAX_URLS:
            raise BadRequest(f"A request may have up to {MAX_URLS} media URLs.")
        try:
            async with asyncio.timeout(FETCH_SECONDS), asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._data_url(url)) for url, _ in urls]
        except TimeoutError:
            raise BadRequest(f"The request's media did not arrive in {FETCH_SECONDS} s.") from None
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first if isinstance(first, RequestError) else errors from None
        fetched = zip(urls, tasks, strict=True)
        return tuple(place._replace(value=task.result()) for (_, place), task in fetched)

    async def _data_url(self, given: str) -> bytes:
        try:
            url = httpx2.URL(given)
            async with self._connections:
                for _ in range(1 + MAX_REDIRECTS):
                    async with self._get(url) as reply:
                        if reply.status_code == 200:
                            return await self._encoded(reply)
                        if not reply.has_redirect_location:
                            raise _Unusable(f"its server answers {reply.status_code}")
                        url = url.join(reply.headers["location"])
            raise _Unusable(f"it has more than {MAX_REDIRECTS} redirects")
        except (_Unusable, httpx2.HTTPError, httpx2.InvalidURL, ValueError, OSError) as error:
            failure = f"fetching it failed ({type(error).__name__})"
            reason = error if isinstance(error, _Unusable) else failure
            raise BadRequest(f"The media URL {given[:200]!a} can't be used: {reason}.") from None

    @asynccontextmanager
    async def _get(self, url: httpx2.URL) -> AsyncIterator[httpx2.Response]:
        """GET from the IP address that was checked. A second DNS lookup could give another."""
        if (url.port or 0) >= 1 << 16:
            raise _Unusable("its port is out of range")
        host = url.raw_host.decode()
        found = await _resolve(host) if host and url.scheme in ("http", "https") else []
        if not (addresses := [each for each in found if is_allowed(host, each, self._allowed)]):
            # An unknown name gets the same error, so that a client can't discover internal names.
            raise _Unusable("it leads to no address that this key may fetch from (media_hosts)")
        proxy = None if proxy_bypass(host) else getproxies().get(url.scheme)
        tls = await asyncio.to_thread(_tls_context)
        headers = {"host": url.netloc.decode(), "user-agent": f"kvgate/{__version__}"}
        headers |= {"accept": "*/*", "accept-encoding": "identity"}
        if url.userinfo:
            credentials = base64.b64encode(f"{url.username}:{url.password}".encode())
            headers["authorization"] = f"Basic {credentials.decode()}"
        options = {"sni_hostname": host, "timeout": httpx2.Timeout(FETCH_SECONDS).as_dict()}
        async with Transport(verify=tls, proxy=proxy) as transport:
            # As a browser does, try the next address if nothing listens at one.
            for address in addresses:
                pinned = url.copy_with(host=str(address))
                request = httpx2.Request("GET", pinned, headers=headers, extensions=options)
                try:
                    reply = await transport.handle_async_request(request)
                    break
                except httpx2.ConnectError:
                    if address is addresses[-1]:
                        raise
            async with aclosing(reply):
                yield reply

    async def _encoded(self, reply: httpx2.Response) -> bytes:
        """Return the reply's content as a JSON string that holds a `data:` URL."""
        if reply.headers.get("content-encoding", "identity") != "identity":
            raise _Unusable("its server compresses it, although it was asked not to")
        # The media type goes into JSON unescaped, so an odd one is replaced. So is `video/jpeg`,
        # which would make vLLM read the content as a list of frames.
        kind = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not re.fullmatch(r"[a-z]+/[a-z0-9.+-]+", kind) or kind == "video/jpeg":
            kind = "application/octet-stream"
        pieces = [f'"data:{kind};base64,'.encode()]
        async for piece in reply.aiter_raw(_PIECE_BYTES):
            pieces.append(base64.b64encode(piece))
            self._bytes_left -= len(pieces[-1])
            if self._bytes_left < 0:
                raise BodyTooLarge("With its media, the body is larger than max_body_size.")
            self._claim.require(len(pieces[-1]))
        return b"".join([*pieces, b'"'])


class _Unusable(Exception):
    """A URL's content can't be had. The message is shown to the client."""


async def _resolve(host: str) -> list[IPv4Address | IPv6Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return [ip_address(address[0]) for *_, address in found]
