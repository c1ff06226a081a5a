"""What the user asked of the tiers, whether by flags or by an LMCache config file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from engines.errors import SetupError
from engines.versions import Mode


@dataclass(frozen=True)
class S3Options:
    endpoint: str  # BUCKET.HOST[:PORT]
    region: str = "us-east-1"
    tls: bool = True
    threads: int = 64
    http2: bool = False  # most stores but AWS's fail with it
    express: bool = False
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)  # as AWS_* variables

    @property
    def url(self) -> str:
        return f"s3://{self.endpoint}"

    def lmcache_keys(self) -> dict[str, Any]:
        """Both modes spell these alike."""
        return {
            "s3_region": self.region,
            "disable_tls": not self.tls,
            "s3_num_io_threads": self.threads,
            "s3_prefer_http2": self.http2,
            "s3_enable_s3express": self.express,
        }


@dataclass(frozen=True)
class CacheOptions:
    ram_bytes: int | None = None  # for the whole host
    ram_bytes_per_gpu: int | None = None  # LMCache's own way to say it
    folder: Path | None = None
    folder_bytes: int = 0
    s3: S3Options | None = None
    mode: Mode | None = None
    chunk_tokens: int = 256
    other: Mapping[str, Any] = field(default_factory=dict)  # LMCache's options, by dotted name
    from_file: frozenset[str] = frozenset()  # those of them that an in-process file gave
    force: bool = False
    verify: bool = True


def s3_endpoint(url: str) -> str:
    """LMCache puts the bucket in the host name and has no other way, nor any key prefix."""
    try:
        parts = urlsplit(url if "://" in url else f"s3://{url}")
    except ValueError:
        parts = urlsplit("")
    if "@" in parts.netloc:
        raise SetupError(
            "The S3 URL holds credentials.", "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if parts.scheme not in ("s3", "http", "https") or not re.fullmatch(
        r"[\w.-]+(:\d{1,5})?", parts.netloc, re.ASCII
    ):
        raise SetupError("The S3 URL is not valid.", "Write it as s3://BUCKET.HOST[:PORT].")
    host, _, _ = parts.netloc.partition(":")
    if first := parts.path.strip("/").partition("/")[0]:
        raise SetupError(
            f"{url} is a path-style URL, but LMCache needs the bucket in the host name, and takes "
            "no key prefix.",
            f"If the bucket is {first}, write s3://{first}.{parts.netloc}, and make that name "
            "resolve (for MinIO, set MINIO_DOMAIN too).",
        )
    if "." not in host:
        raise SetupError(
            f"{url} must name both a bucket and a host.",
            f"Write s3://BUCKET.HOST; on AWS that is s3://{host}.s3.REGION.amazonaws.com.",
        )
    return parts.netloc
