"""The user's options for the KV tiers, from kvgate's settings or an LMCache config file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from engines.errors import SetupError
from engines.versions import Mode

# Maps the keys of in-process LMCache's config file to their names in multiprocess mode. A key that
# maps to None is not needed in that mode, and is dropped without a warning.
SERVER_OPTION_NAMES = {
    "save_decode_cache": "lmcache.mp.save_decode_cache",
    "remote_serde": None,
    "pre_caching_hash_algorithm": None,
    "extra_config.save_chunk_meta": None,
}


@dataclass(frozen=True)
class S3Options:
    endpoint: str  # The endpoint has the form BUCKET.HOST[:PORT].
    region: str = "us-east-1"
    tls: bool = True
    threads: int = 64
    http2: bool = False  # Most S3 servers other than AWS's fail with HTTP/2.
    express: bool = False
    # The credentials are keyed by the names of the AWS_* environment variables.
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def url(self) -> str:
        return f"s3://{self.endpoint}"

    def lmcache_keys(self) -> dict[str, Any]:
        """Return the S3 settings under the names that in-process and multiprocess LMCache share."""
        return {
            "s3_region": self.region,
            "disable_tls": not self.tls,
            "s3_num_io_threads": self.threads,
            "s3_prefer_http2": self.http2,
            "s3_enable_s3express": self.express,
        }


@dataclass(frozen=True)
class CacheOptions:
    ram_bytes: int | None = None  # The size of the RAM tier for the whole host.
    # The size of the RAM tier for each GPU, from LMCache's `max_local_cpu_size`.
    ram_bytes_per_gpu: int | None = None
    folder: Path | None = None
    folder_bytes: int = 0
    s3: S3Options | None = None
    mode: Mode | None = None
    chunk_tokens: int = 256
    # The remaining LMCache options, keyed by names such as "extra_config.save_chunk_meta".
    other: Mapping[str, Any] = field(default_factory=dict)
    # The names of the remaining LMCache options that came from an LMCache config file.
    from_file: frozenset[str] = frozenset()
    force: bool = False
    verify: bool = True

    @property
    def is_plain_ram(self) -> bool:
        """Whether only RAM is asked for, with no setting that only LMCache understands."""
        is_tuned = self.ram_bytes_per_gpu or self.chunk_tokens != CacheOptions.chunk_tokens
        return not (self.folder or self.s3 or self.mode or self.other or is_tuned)

    @property
    def keeps_ram(self) -> bool:
        """Whether chunks stay in RAM. Otherwise RAM only buffers transfers to and from a store."""
        is_buffer = self.other.get("l2_store_policy") == "skip_l1"
        return bool(self.other.get("local_cpu", True)) and not is_buffer

    @property
    def in_process_options(self) -> list[str]:
        """The options that were given for in-process LMCache, and that its server does not take."""
        if self.mode is Mode.MULTIPROCESS:
            return []
        return sorted(self.other.keys() - SERVER_OPTION_NAMES.keys() - {"local_cpu"})


def s3_endpoint(url: str) -> str:
    """Return the BUCKET.HOST[:PORT] of an S3 URL, or raise if LMCache can't address that URL.

    LMCache always puts the bucket in the host name, and takes no key prefix.
    """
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
