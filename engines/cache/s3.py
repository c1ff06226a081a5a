"""A thin S3 client for probes and manifests, whose failures name their cause.

It exists so that a probe fails exactly where LMCache would. Like LMCache it signs with awscrt and
always puts the bucket in the host name, whereas boto3 falls back to path-style URLs and retries
silently. It is also asynchronous, and keeps boto3 out of the gateway's install.
"""

import asyncio
import hashlib
import secrets
import ssl
import urllib.request
from http import HTTPStatus
from urllib.parse import quote
from xml.etree import ElementTree

import aiohttp
from awscrt import auth, http
from awscrt.exceptions import AwsCrtError
from yarl import URL

from engines.cache.options import S3Options
from engines.errors import SetupError

CALL_SECONDS = 4
MAX_REPLY_BYTES = 1 << 20
# The prefix of kvgate's own S3 objects is not a valid bucket name. A server that reads the URL's
# path as BUCKET/KEY therefore refuses these objects, and does not create a bucket or write into
# somebody else's.
OWN_PREFIX = "_kvgate"

_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_PROXY = "Check HTTPS_PROXY or HTTP_PROXY, or add the S3 host to NO_PROXY."
_PATH_STYLE = (
    "reads the bucket from the path, but LMCache sends it in the host name",
    "Write s3://BUCKET.HOST, and turn on virtual-hosted buckets (for MinIO, set MINIO_DOMAIN).",
)
_REFUSALS = {
    "InvalidBucketName": _PATH_STYLE,
    "NoSuchBucket": ("has no such bucket", "Create it, or correct the first label of the URL."),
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


class S3Store:
    def __init__(self, options: S3Options) -> None:
        self.location = options.url
        self._options = options
        self._base = f"{'https' if options.tls else 'http'}://{options.endpoint}"
        self._credentials: auth.AwsCredentialsProvider | None = None
        self._tls: ssl.SSLContext | None = None

    async def probe(self) -> None:
        """Write, read and delete a small object, to check that the bucket can be used."""
        key, content = f"{OWN_PREFIX}/probe/{secrets.token_hex(16)}", secrets.token_bytes(1024)
        await self.call("PUT", key, body=content)
        try:
            intact = await self.read(key) == content
        finally:
            await self.call("DELETE", key)
        if not intact:
            raise self._problem("did not return what was just written", "Is it an S3 server?")

    async def read(self, key: str) -> bytes | None:
        status, body = await self.call("GET", key, tolerate=("NoSuchKey",))
        return body if status == 200 else None

    async def create(self, key: str, content: bytes) -> None:
        """Write an object, unless an object of that name exists."""
        if await self.read(key) is None:
            tolerate = ("PreconditionFailed", "ConditionalRequestConflict", "NotImplemented")
            _, body = await self.call("PUT", key, "", content, tolerate, {"if-none-match": "*"})
            if _code(body) == "NotImplemented":
                await self.call("PUT", key, body=content)

    async def holds(self, prefix: str) -> bool:
        """Return whether any object's name begins with `prefix`, or False if listing is denied."""
        query = f"list-type=2&max-keys=1&prefix={quote(prefix, safe='')}"
        status, body = await self.call("GET", "", query, tolerate=None)
        return status == 200 and _parse(body).find("{*}Contents") is not None

    async def expires(self) -> bool:
        """Return whether the bucket shows an enabled rule that expires objects."""
        _, body = await self.call("GET", "", "lifecycle=", tolerate=None)
        return any(
            rule.findtext("{*}Status") == "Enabled"
            and any(rule.findtext(f"{{*}}Expiration/{{*}}{when}") for when in ("Days", "Date"))
            for rule in _parse(body).iterfind("{*}Rule")
        )

    async def call(
        self,
        method: str,
        key: str,
        query: str = "",
        body: bytes = b"",
        tolerate: tuple[str, ...] | None = (),
        headers: dict[str, str] | None = None,
    ) -> tuple[int, bytes]:
        """Send a signed request, and return the reply's status and body.

        An error reply raises SetupError, unless its code is in `tolerate` or `tolerate` is None.
        """
        target = f"/{quote(key)}" + (f"?{query}" if query else "")
        signed = await self._sign(method, target, body, headers or {})
        try:
            status, content = await self._send(method, target, body, signed)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from None
        if status < 300 or tolerate is None or _code(content) in tolerate:
            return status, content
        raise self._refused(status, content)

    async def _sign(
        self, method: str, target: str, body: bytes, headers: dict[str, str]
    ) -> list[tuple[str, str]]:
        if self._credentials is None:
            self._credentials = await asyncio.to_thread(self._load_credentials)
        fields = http.HttpHeaders([("host", self._options.endpoint), *headers.items()])
        config = auth.AwsSigningConfig(
            algorithm=auth.AwsSigningAlgorithm.V4,
            signature_type=auth.AwsSignatureType.HTTP_REQUEST_HEADERS,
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
        except (AwsCrtError, TimeoutError):
            raise SetupError(
                f"There are no credentials for {self.location}.",
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
            ) from None

    def _load_credentials(self) -> auth.AwsCredentialsProvider:
        """Build the provider of credentials. The default chain reads files under ~/.aws."""
        if given := self._options.credentials:
            return auth.AwsCredentialsProvider.new_static(
                given["AWS_ACCESS_KEY_ID"], given["AWS_SECRET_ACCESS_KEY"]
            )
        return auth.AwsCredentialsProvider.new_default_chain()

    async def _send(
        self, method: str, target: str, body: bytes, headers: list[tuple[str, str]]
    ) -> tuple[int, bytes]:
        url = URL(self._base + target, encoded=True)
        if self._tls is None:
            # aiohttp's own context is made at import, before .env can set SSL_CERT_FILE.
            self._tls = await asyncio.to_thread(ssl.create_default_context)
        async with (
            asyncio.timeout(CALL_SECONDS),
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=self._tls), proxy=self._proxy(url.scheme)
            ) as session,
            session.request(
                method, url, headers=headers, data=body or None, allow_redirects=False
            ) as reply,
        ):
            content = b""
            while len(content) < MAX_REPLY_BYTES and (chunk := await reply.content.readany()):
                content += chunk
            return reply.status, content

    def _proxy(self, scheme: str) -> str | None:
        """The engines obey the proxy variables, in either case, so the probe must too."""
        url = urllib.request.getproxies().get(scheme)
        if not url or urllib.request.proxy_bypass(self._options.endpoint):
            return None
        return url if "://" in url else f"http://{url}"

    def _unreachable(self, error: Exception) -> SetupError:
        match error:
            case aiohttp.ClientHttpProxyError():
                return self._problem(f"is behind a proxy that answers {error.status}", _PROXY)
            case aiohttp.ClientProxyConnectionError():
                return self._problem("is behind a proxy that can't be reached", _PROXY)
            case aiohttp.ClientConnectorDNSError():
                return self._problem(
                    "can't be found: DNS does not know that name",
                    "LMCache needs BUCKET.HOST to resolve; add a wildcard record or a hosts entry.",
                )
            case aiohttp.ClientConnectorCertificateError():
                return self._problem(
                    f"has a TLS certificate that is not trusted ({error.certificate_error})",
                    "It must cover BUCKET.HOST, and SSL_CERT_FILE must name a private authority.",
                )
            case aiohttp.ClientSSLError():
                return self._problem("does not speak TLS", "Add --s3-disable-tls if that is meant.")
            case aiohttp.ClientConnectorError():
                return self._problem(f"can't be reached ({error.strerror})", "Check host and port.")
        return self._problem(
            f"did not answer ({type(error).__name__})", "Check the port, TLS and the firewall."
        )

    def _refused(self, status: int, body: bytes) -> SetupError:
        code = _code(body)
        if code == "NoSuchBucket" and _parse(body).findtext("{*}BucketName") == OWN_PREFIX:
            return self._problem(*_PATH_STYLE)
        if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            return self._problem(f"is behind a proxy that answers {status}", _PROXY)
        if code in _REFUSALS:
            return self._problem(*_REFUSALS[code])
        if b"HTTPS" in body and not self._options.tls:
            return self._problem("expects TLS", "Leave out --s3-disable-tls.")
        return self._problem(f"answers {status} {code}".strip(), "See the S3 server's log.")

    def _problem(self, what: str, hint: str) -> SetupError:
        return SetupError(f"{self.location} {what}.", hint)


def _code(body: bytes) -> str:
    """Return the code of an S3 error reply, or "" if it has none."""
    code = _parse(body).findtext("{*}Code") or ""
    return code if code.isalnum() else ""


def _parse(body: bytes) -> ElementTree.Element:
    """Parse an S3 reply. A body that is not XML, such as a proxy's error page, reads as empty."""
    try:
        return ElementTree.fromstring(body)
    except ElementTree.ParseError:
        return ElementTree.Element("empty")
