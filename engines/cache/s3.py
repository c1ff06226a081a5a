"""The S3 tier as the gateway sees it: a bucket to probe, list, evict from and keep manifests in."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from engines.cache.options import S3Options
from engines.cache.s3_client import Reply, S3Client
from engines.cache.store import Document, Entry, V1Place
from engines.errors import SetupError

LIST_SECONDS = 30
DELETES_AT_ONCE = 16
# Each engine process keeps one record of its uses. Eviction reads the newest ones.
MAX_RECORDS = 256
# A listing is held in memory, where this many entries take about 1 GB.
MAX_ENTRIES = 3_000_000
# This is not a valid bucket name. So a URL that lacks its bucket is refused, and kvgate does not
# create a bucket or write into somebody else's.
OWN_PREFIX = "_kvgate"


class S3Store:
    """A key is relative to the URL's bucket and prefix."""

    root = f"{OWN_PREFIX}/v2/"
    _uses = f"{root}uses/"

    def __init__(self, options: S3Options) -> None:
        self.location = options.url
        self.max_bytes = options.max_bytes
        self.client = S3Client(options)
        self._options = options
        self._keeps_versions = False
        # The paths at which the bucket may be listed. The first that works is kept.
        first = options.path.partition("/")[0]
        self._bucket_paths = [f"/{first}/", "/"] if first else ["/"]

    def settings(self) -> dict[str, Any]:
        """Describe the bucket to the engines' own client."""
        names = "endpoint", "root", "region", "tls", "ca_file", "connections"
        return {name: getattr(self._options, name) for name in names} | {"uses": self._uses}

    async def probe(self) -> None:
        """Write, read and delete a small object, to check that the bucket can be used."""
        key, content = f"{OWN_PREFIX}/probe/{secrets.token_hex(16)}", secrets.token_bytes(1024)
        written = await self.client.call("PUT", self._options.root + key, body=content)
        self._keeps_versions = written.headers.get("x-amz-version-id", "null") != "null"
        try:
            stored = await self.read(key)
        finally:
            await self.client.call("DELETE", self._options.root + key)
        if not stored or stored.content != content:
            raise self.client.problem("did not return what was just written", "Is it an S3 server?")

    async def read(self, key: str) -> Document | None:
        reply = await self.client.call("GET", self._options.root + key, tolerate=("NoSuchKey",))
        if reply.status != 200:
            return None
        written = reply.headers.get("last-modified")
        return Document(reply.body, parsedate_to_datetime(written).timestamp() if written else 0)

    async def write(self, key: str, content: bytes, *, replace: bool) -> None:
        path = self._options.root + key
        if not replace:
            codes = "PreconditionFailed", "ConditionalRequestConflict", "NotImplemented"
            if await self.read(key):
                return
            reply = await self.client.call(
                "PUT", path, body=content, tolerate=codes, headers={"if-none-match": "*"}
            )
            if reply.code != "NotImplemented":
                return
        await self.client.call("PUT", path, body=content)

    async def entries(self, prefix: str, limit: int | None = None) -> list[Entry]:
        async with self.client.connections():
            for bucket_path in self._bucket_paths[:-1]:
                with suppress(SetupError):
                    entries = await self._list(bucket_path, prefix or self.root, limit)
                    self._bucket_paths = [bucket_path]
                    return entries
            entries = await self._list(self._bucket_paths[-1], prefix or self.root, limit)
            self._bucket_paths = self._bucket_paths[-1:]
            return entries

    async def with_recorded_uses(self, entries: list[Entry]) -> list[Entry]:
        records = [e for e in entries if e.key.startswith(self._uses) and e.used_at > -math.inf]
        used_at: dict[str, float] = {}
        for record in sorted(records, key=lambda record: record.used_at)[-MAX_RECORDS:]:
            if stored := await self.read(record.key):
                await asyncio.to_thread(_merge_record, used_at, stored)
        return await asyncio.to_thread(_with_uses, entries, used_at)

    async def delete(self, entries: Sequence[Entry]) -> None:
        def call(entry: Entry) -> Any:
            query = {"versionId": entry.version} if entry.version else None
            path, gone = self._options.root + entry.key, ("NoSuchKey", "NoSuchVersion")
            return self.client.call("DELETE", path, query, tolerate=gone)

        async with self.client.connections():
            for start in range(0, len(entries), DELETES_AT_ONCE):
                calls = map(call, entries[start : start + DELETES_AT_ONCE])
                for result in await asyncio.gather(*calls, return_exceptions=True):
                    if isinstance(result, BaseException):
                        raise result

    async def v1_places(self, manifest_name: str) -> list[V1Place]:
        return [V1Place(f"{OWN_PREFIX}/manifests/{manifest_name}", "")]

    async def _list(self, bucket_path: str, prefix: str, limit: int | None) -> list[Entry]:
        own_prefix = self._options.root.removeprefix(bucket_path)
        query = {"prefix": own_prefix + prefix, "max-keys": str(limit or 1000)}
        query |= {"versions": ""} if self._keeps_versions else {"list-type": "2"}
        entries: list[Entry] = []
        next_page: dict[str, str] = {}
        while len(entries) < (limit or MAX_ENTRIES):
            reply = await self.client.call(
                "GET",
                bucket_path,
                query | next_page,
                tolerate=("AccessDenied",),
                seconds=LIST_SECONDS,
            )
            page = await asyncio.to_thread(_read_page, reply, own_prefix, prefix)
            if page is None:
                rights = "s3:ListBucketVersions and s3:DeleteObjectVersion"
                raise self.client.problem(
                    "can't be listed",
                    f"Allow {rights if self._keeps_versions else 's3:ListBucket'}.",
                )
            entries += page[0]
            if page[1] in ({}, next_page):
                break
            next_page = page[1]
        return entries


def _read_page(
    reply: Reply, own_prefix: str, prefix: str
) -> tuple[list[Entry], dict[str, str]] | None:
    """Return a listing's entries and the query for its next page, or None if it is no listing."""
    page = reply.xml
    if not page.tag.endswith(("ListBucketResult", "ListVersionsResult")):
        return None
    entries = []
    for item in page:
        key = item.findtext("{*}Key") or ""
        # What is listed may be deleted, so a server that ignores the prefix is not believed.
        if key.startswith(own_prefix + prefix):
            written = item.findtext("{*}LastModified")
            used_at = datetime.fromisoformat(written).timestamp() if written else time.time()
            if item.findtext("{*}IsLatest") == "false":
                used_at = -math.inf
            size_bytes = int(item.findtext("{*}Size") or 0)
            version = item.findtext("{*}VersionId")
            entries.append(Entry(key.removeprefix(own_prefix), size_bytes, used_at, version))
    markers = {
        "continuation-token": page.findtext("{*}NextContinuationToken"),
        "key-marker": page.findtext("{*}NextKeyMarker"),
        "version-id-marker": page.findtext("{*}NextVersionIdMarker"),
    }
    is_cut = page.findtext("{*}IsTruncated") == "true"
    return entries, {name: marker for name, marker in markers.items() if marker and is_cut}


def _merge_record(used_at: dict[str, float], record: Document) -> None:
    """A record maps a chunk's key to how many seconds before the record's writing it was used."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        for key, age_seconds in json.loads(record.content).items():
            used_at[key] = max(used_at.get(key, 0), record.written_at - age_seconds)


def _with_uses(entries: list[Entry], used_at: dict[str, float]) -> list[Entry]:
    return [
        entry._replace(used_at=used_at[entry.key])
        if -math.inf < entry.used_at < used_at.get(entry.key, -math.inf)
        else entry
        for entry in entries
    ]
