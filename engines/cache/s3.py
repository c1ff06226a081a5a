"""Probes and lists the S3 tier's bucket, evicts chunks from it, and keeps manifests in it."""

import asyncio
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from xml.etree.ElementTree import Element

import msgspec

from engines.cache.options import S3Options
from engines.cache.s3_client import S3Client
from engines.cache.store import Document, Entry, V1Place
from engines.errors import SetupError

LIST_SECONDS = 30
DELETES_AT_ONCE = 16
# S3 does not say when an object was last read, so each engine process uploads a record of the
# chunks that it has used. Eviction reads at most this many of the newest records.
MAX_RECORDS = 256
# A listing is held in memory, where this many entries take about 1 GB.
MAX_ENTRIES = 3_000_000
# Every key begins with this prefix, which is not a valid bucket name. If the S3 URL lacks its
# bucket, the server takes the prefix for the bucket and refuses, so nothing lands in a wrong one.
OWN_PREFIX = "_kvgate"
# The query parameters that ask for a listing's next page, and the XML tags that give their values.
_MARKERS = {
    "continuation-token": "NextContinuationToken",
    "key-marker": "NextKeyMarker",
    "version-id-marker": "NextVersionIdMarker",
}


class S3Store:
    """The gateway's view of a bucket. Each key is relative to the URL's bucket and prefix."""

    root = f"{OWN_PREFIX}/v2/"
    _uses = f"{root}uses/"

    def __init__(self, options: S3Options) -> None:
        self.location = options.url
        self.max_bytes = options.max_bytes
        self.client = S3Client(options)
        self._options = options
        self._keeps_versions = False
        # A listing is sent to the bucket's root. That is "/BUCKET/", or "/" if the bucket is part
        # of the host's name. The URL does not show which, so both are tried until one works.
        first = options.path.partition("/")[0]
        self._bucket_paths = [f"/{first}/", "/"] if first else ["/"]

    def settings(self) -> dict[str, Any]:
        """Return the settings for the S3 client inside the engines (plugin's bucket.py)."""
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
        written = parsedate_tz(reply.headers.get("last-modified"))
        return Document(reply.body, mktime_tz(written) if written else 0)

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
            *others, last = self._bucket_paths
            for bucket_path in others:
                with suppress(SetupError):
                    return await self._list(bucket_path, prefix or self.root, limit)
            return await self._list(last, prefix or self.root, limit)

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
        page: dict[str, str] = {}
        while len(entries) < (limit or MAX_ENTRIES):
            reply = await self.client.call(
                "GET", bucket_path, query | page, tolerate=("AccessDenied",), seconds=LIST_SECONDS
            )
            listing = await asyncio.to_thread(getattr, reply, "xml")
            if not listing.tag.endswith(("ListBucketResult", "ListVersionsResult")):
                rights = "s3:ListBucketVersions and s3:DeleteObjectVersion"
                hint = f"Allow {rights if self._keeps_versions else 's3:ListBucket'}."
                raise self.client.problem("can't be listed", hint)
            try:
                entries += await asyncio.to_thread(_entries_in, listing, own_prefix, prefix)
            except ValueError:
                what = "lists a date or a size that can't be read"
                raise self.client.problem(what, "Is it an S3 server?") from None
            markers = {name: listing.findtext(f"{{*}}{tag}") for name, tag in _MARKERS.items()}
            previous, page = page, {name: marker for name, marker in markers.items() if marker}
            if listing.findtext("{*}IsTruncated") != "true" or page in ({}, previous):
                break
        self._bucket_paths = [bucket_path]
        return entries


def _entries_in(listing: Element, own_prefix: str, prefix: str) -> list[Entry]:
    entries = []
    for item in listing:
        # Eviction deletes what is listed, so check the prefix, in case the server has ignored it.
        if (key := item.findtext("{*}Key") or "").startswith(own_prefix + prefix):
            written = item.findtext("{*}LastModified")
            used_at = datetime.fromisoformat(written).timestamp() if written else time.time()
            if item.findtext("{*}IsLatest") == "false":
                used_at = -math.inf
            size_bytes, version = int(item.findtext("{*}Size") or 0), item.findtext("{*}VersionId")
            entries.append(Entry(key.removeprefix(own_prefix), size_bytes, used_at, version))
    return entries


def _merge_record(used_at: dict[str, float], record: Document) -> None:
    """Add the times from one engine's record of the chunks that it has used to `used_at`.

    The record gives each chunk's last use in seconds before the record itself was written.
    """
    with suppress(ValueError, RecursionError):
        for key, age_seconds in msgspec.json.decode(record.content, type=dict[str, float]).items():
            used_at[key] = max(used_at.get(key, 0), record.written_at - age_seconds)


def _with_uses(entries: list[Entry], used_at: dict[str, float]) -> list[Entry]:
    return [
        entry._replace(used_at=used_at[entry.key])
        if -math.inf < entry.used_at < used_at.get(entry.key, -math.inf)
        else entry
        for entry in entries
    ]
