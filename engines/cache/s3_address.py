"""Turns an S3 URL, in any of the ways that people write one, into a host and a path."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from engines.cache.aws_profile import AwsProfile
from engines.errors import SetupError

DEFAULT_REGION = "us-east-1"
# The longest prefix that a user may give. kvgate's own names add about 170 bytes to it, and S3
# allows a key 1,024 bytes, while MinIO allows only 255 between two slashes.
MAX_PATH_BYTES = 255
_FORMS = "Write s3://BUCKET/PREFIX, or http(s)://HOST:PORT/BUCKET/PREFIX."
_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", re.ASCII)
_AWS_REGION = re.compile(r"[.-]([a-z]{2}(?:-gov)?-[a-z]+-\d+)\.(?:vpce\.)?amazonaws\.com(\.cn)?$")
# In s3://NAME, NAME may be a bucket or a host. It is a host if it has a port, is an IP address, or
# has a label such as "s3.", while dots alone prove nothing.
_SURELY_A_HOST = re.compile(r":|^[\d.]+$|(^|\.)s3[.-].*\.")


class S3Address(NamedTuple):
    """Where to send S3 requests. The bucket's name begins either `endpoint` or `path`."""

    endpoint: str
    path: str
    region: str
    tls: bool


def s3_address(url: str, region: str | None, profile: AwsProfile) -> S3Address:
    scheme, host, path = _split(url, "The S3 URL", "s3")
    is_bucket = not _SURELY_A_HOST.search(host) and (path or "." not in host)
    if scheme == "s3" and is_bucket:
        bucket = host
        if profile.endpoint_url:
            scheme, host, base = _split(profile.endpoint_url, "AWS's endpoint URL", "https")
            is_in_host = profile.has_bucket_in_host
        else:
            region = region or profile.region or DEFAULT_REGION
            host, base = f"s3.{region}.amazonaws.com{'.cn' * region.startswith('cn-')}", ""
            is_in_host = "." not in bucket  # A dot would not match AWS's wildcard TLS certificate.
        host = f"{bucket}.{host}" if is_in_host else host
        path = "/".join(filter(None, [base, "" if is_in_host else bucket, path]))
    elif not path and "." not in host:
        raise SetupError(f"{url} names no bucket.", _FORMS)
    if named := _AWS_REGION.search(host):
        region = region or named[1]
    return S3Address(host, path, region or profile.region or DEFAULT_REGION, scheme != "http")


def _split(url: str, what: str, default_scheme: str) -> tuple[str, str, str]:
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"{default_scheme}://{url}")
        parts.port  # noqa: B018 - This raises for a port that is out of range.
    except ValueError:
        parts = urlsplit("")
    if "@" in url:
        raise SetupError(
            f"{what} holds credentials.", "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    is_plain = _HOST.fullmatch(parts.netloc) and not (parts.query or parts.fragment)
    if parts.scheme not in ("s3", "http", "https") or not is_plain:
        raise SetupError(f"{what} is not valid.", _FORMS)
    steps = [step for step in parts.path.split("/") if step]
    if {".", ".."} & set(steps) or len(parts.path.encode()) > MAX_PATH_BYTES:
        raise SetupError(
            f"{what} has a path with . or .. in it, or of over {MAX_PATH_BYTES} bytes.",
            "Choose another prefix.",
        )
    return parts.scheme, parts.netloc, "/".join(steps)
