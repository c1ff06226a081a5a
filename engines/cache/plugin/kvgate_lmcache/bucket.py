"""Moves chunks between RAM and S3 without copying them in Python.

LMCache's own S3 adapter passes every byte through a Python callback that holds the GIL. That
limits it to about 2 GB/s, and stalls the server's lookups meanwhile. Here the socket reads into
and writes from the RAM tier directly.
"""

import asyncio
import base64
import http.client
import json
import random
import secrets
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote, unquote_to_bytes, urlsplit

from awscrt import auth
from awscrt import http as crt_http
from awscrt.exceptions import AwsCrtError

from .interfaces import StoreError, WrongSize

T = TypeVar("T")

# One connection to AWS carries about 90 MB/s, so an object is read as several ranges at once.
RANGE_BYTES = 10 << 20
SEND_BYTES = 4 << 20
SOCKET_SECONDS = 10
MAX_ERROR_BYTES = 1 << 16
# A healthy S3 answers a few calls with 500 or 503. Each retry waits a random time, up to these.
RETRY_SECONDS = (0.01, 0.1, 0.5)
MAX_RECORDED_USES = 50_000
_BUSY_STATUSES = (429, 500, 502, 503, 504)


class _Busy(http.client.HTTPException):
    """The server asks for the call to be made again."""


@dataclass(frozen=True)
class Proxy:
    address: str
    headers: dict[str, str] = field(repr=False)

    @classmethod
    def from_environment(cls, scheme: str, endpoint: str) -> "Proxy | None":
        url = urllib.request.getproxies().get(scheme)
        if not url or urllib.request.proxy_bypass(endpoint):
            return None
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme != "http":
            raise ValueError(f"{scheme.upper()}_PROXY must be an http:// URL to be used for S3")
        headers = {}
        if parts.username:
            login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        host = parts.netloc.rpartition("@")[2]
        return cls(host if parts.port else f"{host}:80", headers)


class Bucket:
    """The S3 tier's client. HEAD, GET and PUT have separate threads, so uploads delay no load."""

    def __init__(
        self, settings: Mapping[str, Any], session: Callable[[], Sequence[str] | None]
    ) -> None:
        """`session` returns the credentials of a single sign-on, which awscrt can't find itself."""
        self._endpoint: str = settings["endpoint"]
        self._root: str = settings["root"]
        self._region = settings["region"]
        self._tls = (
            ssl.create_default_context(cafile=settings["ca_file"]) if settings["tls"] else None
        )
        self._proxy = Proxy.from_environment("https" if self._tls else "http", self._endpoint)
        self._session = session
        self._usual_credentials = auth.AwsCredentialsProvider.new_default_chain()
        self._threads = {
            method: ThreadPoolExecutor(settings["connections"], f"kvgate-s3-{method}")
            for method in ("HEAD", "GET", "PUT")
        }
        self._of_thread = threading.local()
        self._record_name = f"{settings['uses']}{secrets.token_hex(8)}.json"
        self._used_at: dict[str, float] = {}

    async def exists(self, name: str) -> bool:
        def read_reply(reply: http.client.HTTPResponse) -> bool:
            # Without the right to list the bucket, a missing object is answered with 403.
            return _expect(reply, 200, 403, 404) == 200

        return await self._call("HEAD", name, {}, None, read_reply)

    async def read(self, name: str, body: memoryview, trailer: memoryview | None = None) -> bool:
        starts = range(0, len(body), RANGE_BYTES)
        ranges = {start: [body[start : start + RANGE_BYTES]] for start in starts}
        if trailer is not None:
            ranges[starts[-1]].append(trailer)
        size_bytes = len(body) + len(trailer or b"")
        reads = (self._read_range(name, size_bytes, *one) for one in ranges.items())
        # Every range must end before the buffer is given back, even if one of them fails.
        results = await asyncio.gather(*reads, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return all(results)

    async def write(self, name: str, body: memoryview, trailer: bytes) -> None:
        size = str(len(body) + len(trailer))
        headers = {"content-type": "application/octet-stream", "content-length": size}
        # The socket's timeout applies to each send, so small pieces let a slow upload finish.
        pieces = [body[start : start + SEND_BYTES] for start in range(0, len(body), SEND_BYTES)]
        pieces.append(memoryview(trailer))
        await self._call("PUT", name, headers, pieces, lambda reply: _expect(reply, 200, 201))

    async def record_uses(self, used_at: Mapping[str, float]) -> int:
        """Upload a list of when this process last used each chunk, since S3 does not track reads.

        The gateway's eviction reads the list. It gives each use as an age, counted back from the
        list's own Last-Modified time, so this host's clock need not agree with S3's.
        """
        latest = sorted({**self._used_at, **used_at}.items(), key=lambda use: use[1])
        self._used_at, now = dict(latest[-MAX_RECORDED_USES:]), time.time()
        ages = {name: int(now - seconds) for name, seconds in self._used_at.items()}
        with suppress(StoreError):  # The next upload of the list includes these uses too.
            await self.write(self._record_name, memoryview(json.dumps(ages).encode()), b"")
        return len(ages)

    def v1_name(self, name: str) -> str:
        return name

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    async def _read_range(
        self, name: str, size_bytes: int, start: int, parts: list[memoryview]
    ) -> bool:
        span = f"{start}-{start + sum(map(len, parts)) - 1}"

        def read_reply(reply: http.client.HTTPResponse) -> bool:
            # For a range of an empty object, some servers answer 200 and others 416. Both go on to
            # raise WrongSize, while 403 and 404 mean that the object is missing.
            if reply.status != 206 and _expect(reply, 200, 403, 404, 416) in (403, 404):
                return False
            if reply.getheader("content-range") != f"bytes {span}/{size_bytes}":
                raise WrongSize
            if any(reply.readinto(part) != len(part) for part in parts):
                raise ConnectionResetError("the reply was cut short")
            return True

        return await self._call("GET", name, {"range": f"bytes={span}"}, None, read_reply)

    async def _call(
        self,
        method: str,
        name: str,
        headers: Mapping[str, str],
        body: list[memoryview] | None,
        read_reply: Callable[[http.client.HTTPResponse], T],
    ) -> T:
        def call() -> T:
            path = quote(self._root + name)
            signed = self._sign(method, path, headers)
            if self._proxy and not self._tls:
                # Plain HTTP is not tunnelled through a proxy. The request names its whole URL.
                path = f"http://{self._endpoint}{path}"
                signed |= self._proxy.headers
            for seconds in RETRY_SECONDS:
                # Retry after a reset too, since the server may have closed this idle connection.
                with suppress(_Busy, ConnectionResetError, BrokenPipeError, ssl.SSLEOFError):
                    return _exchange(self._connection(), method, path, signed, body, read_reply)
                time.sleep(random.uniform(0, seconds))
            return _exchange(self._connection(), method, path, signed, body, read_reply)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[method], call)
        except (OSError, http.client.HTTPException, AwsCrtError) as error:
            raise StoreError(f"S3 {method} failed: {error!r}") from None

    def _sign(self, method: str, path: str, headers: Mapping[str, str]) -> dict[str, str]:
        credentials = self._usual_credentials
        if session := self._session():
            credentials = auth.AwsCredentialsProvider.new_static(*session)
        config = auth.AwsSigningConfig(
            algorithm=auth.AwsSigningAlgorithm.V4,
            signature_type=auth.AwsSignatureType.HTTP_REQUEST_HEADERS,
            credentials_provider=credentials,
            region=self._region,
            service="s3",
            use_double_uri_encode=False,
            should_normalize_uri_path=False,
            signed_body_value=auth.AwsSignedBodyValue.UNSIGNED_PAYLOAD,
            signed_body_header_type=auth.AwsSignedBodyHeaderType.X_AMZ_CONTENT_SHA_256,
        )
        fields = crt_http.HttpHeaders([("host", self._endpoint), *headers.items()])
        signing = auth.aws_sign_request(crt_http.HttpRequest(method, path, fields), config)
        return dict(signing.result(SOCKET_SECONDS).headers)

    def _connection(self) -> http.client.HTTPConnection:
        """Return this thread's connection, which reopens by itself after it has been closed."""
        if not hasattr(self._of_thread, "connection"):
            self._of_thread.connection = self._new_connection()
        connection: http.client.HTTPConnection = self._of_thread.connection
        return connection

    def _new_connection(self) -> http.client.HTTPConnection:
        address = self._proxy.address if self._proxy else self._endpoint
        if not self._tls:
            return http.client.HTTPConnection(address, timeout=SOCKET_SECONDS)
        connection = http.client.HTTPSConnection(address, timeout=SOCKET_SECONDS, context=self._tls)
        if self._proxy:
            connection.set_tunnel(self._endpoint, headers=self._proxy.headers)
        return connection


def _exchange(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    headers: Mapping[str, str],
    body: list[memoryview] | None,
    read_reply: Callable[[http.client.HTTPResponse], T],
) -> T:
    """Make one request, and close the connection unless the reply was read to its end."""
    is_reusable = False
    try:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        result = read_reply(reply)
        is_reusable = reply.isclosed()
        return result
    finally:
        if not is_reusable:
            connection.close()


def _expect(reply: http.client.HTTPResponse, *statuses: int) -> int:
    reply.read(MAX_ERROR_BYTES)
    if reply.status not in statuses:
        kind = _Busy if reply.status in _BUSY_STATUSES else http.client.HTTPException
        raise kind(f"status {reply.status}")
    return reply.status
