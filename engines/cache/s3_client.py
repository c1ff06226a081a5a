"""The gateway's small S3 client, whose errors tell the user what to correct.

It builds and signs requests as the S3 client inside the engines does, so a wrong setting fails here
before any engine starts. Unlike boto3, it is asynchronous and adds little to the install.
"""

import asyncio
import hashlib
import os
import random
import socket
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

import httpx2

from engines.cache.aws_profile import Session
from engines.cache.options import S3Options
from engines.errors import SetupError, causes_of
from engines.transport import Transport

CALL_SECONDS = 4
MAX_REPLY_BYTES = 16 << 20
# A healthy S3 answers a few calls with 500 or 503. Each retry waits a random time, up to these.
RETRY_SECONDS = (0.1, 0.3, 1, 2, 4)
# Single sign-on credentials are fetched again this long before they expire. This must be under 15
# minutes, because the AWS CLI returns the old credentials while they have more than that left.
RENEW_SESSION_SECONDS = 600
_BUSY_STATUSES = (429, 500, 502, 503, 504)
# These errors mean that a connection broke, as opposed to a server that is down or silent.
_DROPPED = (httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError)

_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_PROXY = "Check HTTPS_PROXY or HTTP_PROXY, or add the S3 host to NO_PROXY."
_PATH_STYLE = "Write http(s)://HOST:PORT/BUCKET/PREFIX."
_REFUSALS = {
    "InvalidBucketName": ("reads the bucket from the path, and finds none there", _PATH_STYLE),
    "NoSuchBucket": ("has no such bucket", "Create it, or correct the URL."),
    "InvalidAccessKeyId": ("does not know the credentials", f"{_KEYS}."),
    "SignatureDoesNotMatch": ("finds the credentials' secret wrong", f"{_KEYS}."),
    "ExpiredToken": ("finds the credentials expired", "Renew AWS_SESSION_TOKEN."),
    "AccessDenied": (
        "denies these credentials access",
        "Allow them s3:GetObject, s3:PutObject, s3:DeleteObject and s3:ListBucket.",
    ),
    "AuthorizationHeaderMalformed": ("is in another region", "Set --s3-region."),
    "PermanentRedirect": ("is in another region", "Correct the URL, and --s3-region."),
    "RequestTimeTooSkewed": ("and this machine disagree on the time", "Set the clock."),
}


@dataclass(frozen=True)
class S3Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes

    @cached_property
    def xml(self) -> ElementTree.Element:
        """The parsed body, or an empty element if it is not XML, such as a proxy's error page."""
        with suppress(ElementTree.ParseError, LookupError, ValueError):
            return ElementTree.fromstring(self.body)
        return ElementTree.Element("empty")

    @property
    def code(self) -> str:
        """Return the code of an error, or "" if the reply has none."""
        code = "" if self.status < 300 else self.xml.findtext("{*}Code") or ""
        return code if code.isalnum() else ""


class S3Client:
    def __init__(self, options: S3Options) -> None:
        self.session: Session | None = None
        self._options = options
        self._credentials: Any = None
        self._tls: ssl.SSLContext | None = None
        self._http: httpx2.AsyncClient | None = None
        self._users = 0

    async def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: bytes = b"",
        *,
        tolerate: tuple[str, ...] = (),
        headers: Mapping[str, str] | None = None,
        seconds: float | None = None,
    ) -> S3Reply:
        """Send a signed request. An error raises SetupError, unless its code is in `tolerate`."""
        target = quote(path) + (f"?{urlencode(query, quote_via=quote)}" if query else "")
        signed = await self._sign(method, target, body, headers or {})
        url = f"{self._options.scheme}://{self._options.endpoint}{target}"
        for pause in (*RETRY_SECONDS, None):
            try:
                async with self.connections() as http, asyncio.timeout(seconds or CALL_SECONDS):
                    reply = await _read(http.stream(method, url, headers=signed, content=body))
                if reply.status not in _BUSY_STATUSES or pause is None:
                    break
            except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
                if pause is None or not isinstance(error, _DROPPED):
                    raise self.problem(*self._why_unreachable(error)) from None
            await asyncio.sleep(pause * random.uniform(0.5, 1))
        if reply.status < 300 or reply.code in tolerate:
            return reply
        raise self.problem(*self._why_refused(reply))

    @asynccontextmanager
    async def connections(self) -> AsyncIterator[httpx2.AsyncClient]:
        """Keep connections open for reuse while any task is inside this block."""
        tls = self._tls = self._tls or await asyncio.to_thread(self._load_authorities)
        http = self._http = self._http or httpx2.AsyncClient(
            transport=Transport(tls, proxy=self._proxy()), trust_env=False, timeout=None
        )
        self._users += 1
        try:
            yield http
        finally:
            self._users -= 1
            if not self._users:
                self._http = None
                await http.aclose()

    def problem(self, what: str, hint: str) -> SetupError:
        return SetupError(f"{self._options.url} {what}.", hint)

    async def _sign(
        self, method: str, target: str, body: bytes, headers: Mapping[str, str]
    ) -> list[tuple[str, str]]:
        is_expiring = self.session and self.session.expires_at < time.time() + RENEW_SESSION_SECONDS
        if self._credentials is None or is_expiring:
            self._credentials = await asyncio.to_thread(self._load_credentials)
        from awscrt import auth, exceptions, http

        fields = http.HttpHeaders([("host", self._options.endpoint), *headers.items()])
        config = auth.AwsSigningConfig(
            credentials_provider=self._credentials,
            region=self._options.region,
            service="s3",
            use_double_uri_encode=False,
            should_normalize_uri_path=False,
            signed_body_value=hashlib.sha256(body).hexdigest(),
            signed_body_header_type=auth.AwsSignedBodyHeaderType.X_AMZ_CONTENT_SHA_256,
        )
        signing = auth.aws_sign_request(http.HttpRequest(method, target, fields), config)
        try:
            async with asyncio.timeout(2 * CALL_SECONDS):
                return list((await asyncio.shield(asyncio.wrap_future(signing))).headers)
        except (exceptions.AwsCrtError, TimeoutError):
            hint = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            raise SetupError(f"There are no credentials for {self._options.url}.", hint) from None

    def _load_credentials(self) -> Any:
        """Build the provider of credentials. The default chain reads files under ~/.aws."""
        # awscrt is slow to import, and a gateway without a bucket never needs it.
        from awscrt.auth import AwsCredentialsProvider as Provider

        if given := self._options.credentials:
            return Provider.new_static(given["AWS_ACCESS_KEY_ID"], given["AWS_SECRET_ACCESS_KEY"])
        if self._options.uses_sign_on:
            self.session = Session.from_aws_cli()
            return Provider.new_static(*self.session.credentials)
        return Provider.new_default_chain()

    def _load_authorities(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._options.ca_file)
        except OSError:
            cause = f"Can't read certificates from {self._options.ca_file}."
            raise SetupError(cause, "Check AWS_CA_BUNDLE, or the profile's ca_bundle.") from None

    def _proxy(self) -> str | None:
        """Choose the proxy by urllib's rules, as the engines do. httpx2's rules differ a little."""
        url = urllib.request.getproxies().get(self._options.scheme)
        if not url or urllib.request.proxy_bypass(self._options.endpoint):
            return None
        if "://" in url and not url.startswith("http://"):
            raise self.problem("is behind a proxy whose URL does not begin with http://", _PROXY)
        return f"http://{url.removeprefix('http://')}"

    def _why_unreachable(self, error: Exception) -> tuple[str, str]:
        if isinstance(error, httpx2.ProxyError):
            return f"is behind a proxy that answers {str(error).partition(' ')[0]}", _PROXY
        if not isinstance(error, httpx2.ConnectError):
            return f"did not answer ({type(error).__name__})", "Check the port, TLS and firewall."
        causes = [each for each in causes_of(error) if isinstance(each, OSError) and each.errno]
        match causes[0] if causes else None:
            case ssl.SSLCertVerificationError(verify_message=why):
                hint = "It must cover the host, and AWS_CA_BUNDLE must name a private authority."
                return f"has a TLS certificate that is not trusted ({why})", hint
            case ssl.SSLError():
                return "does not speak TLS", "Write http:// if that is meant."
            case _ if self._proxy():
                return "is behind a proxy that can't be reached", _PROXY
            case socket.gaierror():
                hint = f"{_PATH_STYLE} For a bucket with dots in its name, give s3://BUCKET/PREFIX."
                return "can't be found: DNS does not know that name", hint
            case OSError(errno=int(number)):
                return f"can't be reached ({os.strerror(number)})", "Check the host and the port."
        return "can't be reached", "Check the host and the port."

    def _why_refused(self, reply: S3Reply) -> tuple[str, str]:
        region = reply.headers.get("x-amz-bucket-region") or reply.xml.findtext("{*}Region") or ""
        if region != self._options.region and region.replace("-", "").isalnum():
            return f"is in the region {region}", f"Set --s3-region {region}."
        if reply.status == httpx2.codes.PROXY_AUTHENTICATION_REQUIRED:
            return f"is behind a proxy that answers {reply.status}", _PROXY
        # If the URL lacks its bucket, the server takes kvgate's key prefix `_kvgate` for the
        # bucket.
        if (reply.xml.findtext("{*}BucketName") or "").startswith("_"):
            return _REFUSALS["InvalidBucketName"]
        if reply.code not in _REFUSALS and b"HTTPS" in reply.body and not self._options.tls:
            return "expects TLS", "Write https://, and leave out --s3-disable-tls."
        unknown = f"answers {reply.status} {reply.code}".strip(), "See the server's log."
        return _REFUSALS.get(reply.code, unknown)


async def _read(request: AbstractAsyncContextManager[httpx2.Response]) -> S3Reply:
    content = bytearray()
    async with request as response:
        async for piece in response.aiter_bytes():
            content += piece
            if len(content) > MAX_REPLY_BYTES:
                break
    return S3Reply(response.status_code, response.headers, bytes(content))
