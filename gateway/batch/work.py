"""A job's requests, checked and ordered on disk, so that a file of any length fits in memory."""

import json
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from engines.errors import SetupError
from gateway.batch.sources import Entry
from gateway.routing.fingerprint import fingerprint

ORDERING_BLOCKS = 96  # about 40,000 tokens; beyond them, the file's own order holds


@dataclass(frozen=True)
class Defaults:
    """For the requests that do not say."""

    model: str | None = None
    system: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Request:
    number: int  # among the requests, so that blank lines do not count
    custom_id: str
    url: str
    body: bytes
    names_model: bool


class Work:
    def __init__(self, path: Path, entries: Iterable[Entry], defaults: Defaults) -> None:
        self.count = 0
        self._database = sqlite3.connect("")  # a temporary file, gone with the process
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(
            "CREATE TABLE requests (number INTEGER PRIMARY KEY, line, id UNIQUE, place, url, "
            "names_model, body)"
        )
        digest = xxhash.xxh3_64(ascii(defaults.model).encode())
        try:
            for entry in entries:
                digest.update(self._add(path, entry, defaults))
            self._database.execute("CREATE INDEX by_place ON requests (place)")
        except sqlite3.OperationalError as error:
            cause = f"Can't keep a copy of {path} in the temporary folder: {error}."
            raise SetupError(cause, "Set TMPDIR to a folder with room.") from None
        if not self.count:
            raise SetupError(f"{path} holds no request.", "Is it the right file?")
        self.identity = digest.hexdigest()  # of the requests as they will be sent

    def close(self) -> None:
        self._database.close()

    def in_order(self) -> Iterator[Request]:
        """Chained hashes sort as a walk through the prompts' trie: shared prefixes are adjacent."""
        query = "SELECT number, id, url, body, names_model FROM requests ORDER BY place, number"
        for number, custom_id, *rest in self._database.execute(query):
            yield Request(number, json.loads(custom_id), *rest)

    def _add(self, path: Path, entry: Entry, defaults: Defaults) -> bytes:
        body = _complete(entry, defaults)
        hashes = fingerprint(str(body.get("model")), body).hashes[:ORDERING_BLOCKS]
        place = struct.pack(f"{len(hashes)}I", *(block >> 32 for block in hashes))
        raw, custom_id = (
            json.dumps(body, separators=(",", ":")).encode(),
            json.dumps(entry.custom_id),
        )
        row = (self.count, entry.line, custom_id, place, entry.url, "model" in body, raw)
        try:
            self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            [first] = self._database.execute(
                "SELECT line FROM requests WHERE id = ?", [custom_id]
            ).fetchone()
            raise SetupError(
                f"{path}, line {entry.line}: the id {custom_id} is that of line {first} too.",
                "Give each request its own.",
            ) from None
        self.count += 1
        return f"{custom_id}{entry.url}".encode() + raw


def _complete(entry: Entry, defaults: Defaults) -> dict[str, Any]:
    body = {name: value for name, value in entry.body.items() if not name.startswith("stream")}
    if entry.prompt:
        body["messages"] = [{"role": "user", "content": entry.prompt}]
    if entry.url.endswith("/completions"):
        body = {**defaults.sampling, **body}
    messages, system = body.get("messages"), entry.system or defaults.system
    if system and entry.url == "/v1/chat/completions" and isinstance(messages, list):
        roles = (message.get("role") for message in messages if isinstance(message, dict))
        if not any(role in ("system", "developer") for role in roles):
            body["messages"] = [{"role": "system", "content": system}, *messages]
    return body
