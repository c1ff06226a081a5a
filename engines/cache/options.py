"""The user's options for the KV tiers, from kvgate's settings or an LMCache config file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
    endpoint: str  # HOST[:PORT]
    region: str = "us-east-1"
    tls: bool = True
    connections: int = 64  # Loads get this many connections, and so do uploads.
    # BUCKET/PREFIX, or only PREFIX if the bucket is part of the host's name. It may be empty.
    path: str = ""
    max_bytes: int = 1 << 40
    ca_file: str | None = None
    uses_sign_on: bool = False
    # The credentials are keyed by the names of the AWS_* environment variables.
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    @property
    def root(self) -> str:
        """What comes before a key in a request's path."""
        return f"/{self.path}/" if self.path else "/"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.endpoint}{self.root}".removesuffix("/")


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
    # The user's LMCache options that have no field here, such as "extra_config.save_chunk_meta".
    other: Mapping[str, Any] = field(default_factory=dict)
    # The keys of `other` that came from an LMCache config file, and not from --cache-option.
    from_file: frozenset[str] = frozenset()
    force: bool = False
    verify: bool = True
    # Whether the user has set no tier, and these options describe a GPU worker's default RAM tier.
    is_default: bool = False
    # Whether kvgate may wait for Hugging Face to get the config.json of a model that is not on
    # disk.
    may_ask_hub: bool = True

    @property
    def has_ram_size(self) -> bool:
        return bool(self.ram_bytes or self.ram_bytes_per_gpu)

    @property
    def is_plain_ram(self) -> bool:
        """Whether only RAM is asked for, with no setting that only LMCache understands."""
        is_tuned = self.ram_bytes_per_gpu or self.chunk_tokens != CacheOptions.chunk_tokens
        return not (self.folder or self.s3 or self.mode or self.other or is_tuned)
