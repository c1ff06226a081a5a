"""An S3 bucket, addressed as LMCache does it, with failures that name their cause."""

import asyncio
import hashlib
import os
import re
import secrets
import urllib.request
from urllib.parse import quote

import aiohttp
from awscrt import auth, http
from awscrt.exceptions import AwsCrtError
from yarl import URL

from engines.cache.options import S3Options
from engines.errors import SetupError

CALL_SECONDS = 4
MAX_REPLY_BYTES = 1 << 20
# No bucket can have this name. So a server that reads the path as BUCKET/KEY refuses our keys,
# where it might otherwise have made a bucket or written into a stranger's.
OWN_PREFIX = "_kvgate"

_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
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
        given = options.credentials
        self._credentials = (
            auth.AwsCredentialsProvider.new_static(
                given["AWS_ACCESS_KEY_ID"], given["AWS_SECRET_ACCESS_KEY"]
            )
            if given
            else auth.AwsCredentialsProvider.new_default_chain()
        )

    async def probe(self) -> None:
        """Write, read and delete an object of our own."""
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
        """Write it unless it exists."""
        if await self.read(key) is None:
            lost = ("PreconditionFailed", "ConditionalRequestConflict", "NotImplemented")
            _, body = await self.call("PUT", key, "", content, lost, {"if-none-match": "*"})
            if _code(body) == "NotImplemented":
                await self.call("PUT", key, body=content)

    async def holds(self, prefix: str) -> bool:
        """False, too, where listing is not allowed."""
        query = f"list-type=2&max-keys=1&prefix={quote(prefix, safe='')}"
        status, body = await self.call("GET", "", query, tolerate=None)
        return status == 200 and b"<Contents>" in body

    async def expires(self) -> bool:
        """Whether an expiry rule could be seen."""
        status, body = await self.call("GET", "", "lifecycle=", tolerate=None)
        rules = re.findall(rb"<Rule>.*?</Rule>", body if status == 200 else b"", re.DOTALL)
        return any(b">Enabled<" in r and re.search(rb"<Expiration>.*<Da", r, re.S) for r in rules)

    async def call(
        self,
        method: str,
        key: str,
        query: str = "",
        body: bytes = b"",
        tolerate: tuple[str, ...] | None = (),
        headers: dict[str, str] | None = None,
    ) -> tuple[int, bytes]:
        """Raises unless the reply is a success, or an error code to `tolerate` (None: any)."""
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

    async def _send(
        self, method: str, target: str, body: bytes, headers: list[tuple[str, str]]
    ) -> tuple[int, bytes]:
        url = URL(self._base + target, encoded=True)
        # LMCache's client obeys the proxy variables, so this must too.
        direct = urllib.request.proxy_bypass(url.host or "")
        proxy = None if direct else os.environ.get(f"{url.scheme}_proxy")
        async with (
            asyncio.timeout(CALL_SECONDS),
            aiohttp.ClientSession() as session,
            session.request(
                method, url, headers=headers, data=body or None, proxy=proxy, allow_redirects=False
            ) as reply,
        ):
            content = b""
            while len(content) < MAX_REPLY_BYTES and (chunk := await reply.content.readany()):
                content += chunk
            return reply.status, content

    def _unreachable(self, error: Exception) -> SetupError:
        match error:
            case aiohttp.ClientConnectorDNSError():
                return self._problem(
                    "can't be found: DNS does not know that name",
                    "LMCache needs BUCKET.HOST to resolve; add a wildcard record or a hosts entry.",
                )
            case aiohttp.ClientConnectorCertificateError():
                return self._problem(
                    f"has a TLS certificate that is not trusted ({error.certificate_error})",
                    "It must cover BUCKET.HOST, and its authority must be in the system's store.",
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
        if code == "NoSuchBucket" and f"<BucketName>{OWN_PREFIX}<".encode() in body:
            return self._problem(*_PATH_STYLE)
        if code in _REFUSALS:
            return self._problem(*_REFUSALS[code])
        if b"HTTPS" in body and not self._options.tls:
            return self._problem("expects TLS", "Leave out --s3-disable-tls.")
        return self._problem(f"answers {status} {code}".strip(), "See the S3 server's log.")

    def _problem(self, what: str, hint: str) -> SetupError:
        return SetupError(f"{self.location} {what}.", hint)


def _code(body: bytes) -> str:
    match = re.search(rb"<Code>(\w+)</Code>", body)
    return match[1].decode() if match else ""
