"""Moves chunks between RAM and S3 without copying them in Python.

LMCache's own S3 adapter passes every byte through a Python callback that holds the GIL. That
limits it to about 2 GB/s, and stalls the server's lookups meanwhile. Here the socket reads into
and writes from the RAM tier directly. The objects' names and bytes are the same as LMCache's.
"""

import asyncio
import base64
import http.client
import ssl
import threading
import urllib.request
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote, unquote_to_bytes, urlsplit

from awscrt import auth
from awscrt import http as crt_http
from awscrt.exceptions import AwsCrtError

from .interfaces import StoreError

T = TypeVar("T")

# One connection to AWS carries about 90 MB/s, so an object is read as several ranges at once.
RANGE_BYTES = 10 << 20
SEND_BYTES = 4 << 20
SOCKET_SECONDS = 10
MAX_ERROR_BYTES = 1 << 16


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


class S3Store:
    """HEAD, GET and PUT each have their own threads, so none queues behind another kind."""

    def __init__(self, config: Mapping[str, Any], name_of: Callable[[Any], str]) -> None:
        """`config` has the keys of LMCache's S3 adapter, and `name_of` names a key's object."""
        self._endpoint: str = config["s3_endpoint"].removeprefix("s3://")
        self._name_of = name_of
        self._tls = None if config["disable_tls"] else ssl.create_default_context()
        self._proxy = Proxy.from_environment("https" if self._tls else "http", self._endpoint)
        self._region = config["s3_region"]
        self._credentials = auth.AwsCredentialsProvider.new_default_chain()
        self._threads = {
            method: ThreadPoolExecutor(config["s3_num_io_threads"], f"kvgate-s3-{method}")
            for method in ("HEAD", "GET", "PUT")
        }
        self._of_thread = threading.local()

    async def has(self, key: Hashable) -> bool:
        def read_reply(reply: http.client.HTTPResponse) -> bool:
            # Without the right to list the bucket, a missing object is answered with 403.
            return _expect(reply, 200, 403, 404) == 200

        return await self._call("HEAD", key, {}, None, read_reply)

    async def get(self, key: Hashable, buffer: Any) -> bool:
        whole = memoryview(buffer.byte_array).cast("B")
        ranges = (self._get_range(key, whole, start) for start in range(0, len(whole), RANGE_BYTES))
        # Every range must end before the buffer is given back, even if one of them fails.
        results = await asyncio.gather(*ranges, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return all(results)

    async def put(self, key: Hashable, buffer: Any) -> None:
        body = memoryview(buffer.byte_array).cast("B")
        headers = {"content-type": "application/octet-stream", "content-length": str(len(body))}
        # SOCKET_SECONDS limits the sending of each piece, so a slow link can still finish.
        pieces = [body[start : start + SEND_BYTES] for start in range(0, len(body), SEND_BYTES)]
        await self._call("PUT", key, headers, pieces, lambda reply: _expect(reply, 200, 201))

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    async def _get_range(self, key: Hashable, whole: memoryview, start: int) -> bool:
        """Return False if the object is missing, or is not exactly as long as the buffer."""
        part = whole[start : start + RANGE_BYTES]
        span = f"{start}-{start + len(part) - 1}"

        def read_reply(reply: http.client.HTTPResponse) -> bool:
            if reply.status != 206:
                _expect(reply, 403, 404, 416)
                return False
            if reply.getheader("content-range") != f"bytes {span}/{len(whole)}":
                return False
            if reply.readinto(part) != len(part):
                raise ConnectionError("the reply was cut short")
            return True

        return await self._call("GET", key, {"range": f"bytes={span}"}, None, read_reply)

    async def _call(
        self,
        method: str,
        key: Hashable,
        headers: Mapping[str, str],
        body: list[memoryview] | None,
        read_reply: Callable[[http.client.HTTPResponse], T],
    ) -> T:
        def call() -> T:
            path = "/" + quote(self._name_of(key))
            signed = self._sign(method, path, headers)
            if self._proxy and not self._tls:
                # Proxies tunnel only TLS. They forward a plain request that names its whole URL.
                path = f"http://{self._endpoint}{path}"
                signed |= self._proxy.headers
            connection = self._connection()
            is_reused = connection.sock is not None
            try:
                return _exchange(connection, method, path, signed, body, read_reply)
            except (ConnectionError, ssl.SSLEOFError):
                if not is_reused:
                    raise
            # The server had closed the idle connection.
            return _exchange(connection, method, path, signed, body, read_reply)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[method], call)
        except (OSError, http.client.HTTPException, AwsCrtError) as error:
            raise StoreError(f"S3 {method} failed: {error!r}") from None

    def _sign(self, method: str, path: str, headers: Mapping[str, str]) -> dict[str, str]:
        config = auth.AwsSigningConfig(
            algorithm=auth.AwsSigningAlgorithm.V4,
            signature_type=auth.AwsSignatureType.HTTP_REQUEST_HEADERS,
            credentials_provider=self._credentials,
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
        raise http.client.HTTPException(f"status {reply.status}")
    return reply.status
