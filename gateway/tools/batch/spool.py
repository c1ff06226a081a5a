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
from gateway.routing.fingerprint import fingerprint
from gateway.tools.batch.input_line import CHAT, Entry

ORDERING_BLOCKS = 96  # about 40,000 tokens; beyond them, the file's own order holds

# The routes that generate text, and what each calls a flag if not by the flag's own name.
_SPELLINGS = {
    CHAT: {},
    "/v1/completions": {},
    "/v1/responses": {"max_tokens": "max_output_tokens", "system": "instructions"},
    "/v1/messages": {"stop": "stop_sequences", "system": "system"},
}


@dataclass(frozen=True)
class Defaults:
    """For the requests that do not say."""

    system: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Request:
    number: int  # among the requests, so that blank lines do not count
    custom_id: str
    url: str
    body: bytes
    names_model: bool


class Spool:
    def __init__(self, path: Path, entries: Iterable[Entry], defaults: Defaults) -> None:
        self.count = 0
        self.path = path
        self._database = sqlite3.connect("")  # a temporary file, gone with the process
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(
            "CREATE TABLE requests (number INTEGER PRIMARY KEY, line, id UNIQUE, place, url, "
            "model, body)"
        )
        try:
            for entry in entries:
                self._add(entry, defaults)
            self._database.execute("CREATE INDEX by_place ON requests (place)")
        except sqlite3.OperationalError as error:
            cause = f"Can't keep a copy of {path} in the temporary folder: {error}."
            raise SetupError(cause, "Set TMPDIR to a folder with room.") from None
        if not self.count:
            raise SetupError(f"{path} holds no request.", "Is it the right file?")

    def close(self) -> None:
        self._database.close()

    def identity(self, model: str) -> str:
        """Of the requests as they will be sent, and of what answers them."""
        digest = xxhash.xxh3_64(ascii(model).encode())
        for custom_id, url, body in self._database.execute(
            "SELECT id, url, body FROM requests ORDER BY number"
        ):
            digest.update(f"{custom_id}{url}".encode() + body)
        return digest.hexdigest()

    def models(self) -> Iterator[tuple[int, object]]:
        """Each that the requests name, None for none, with the first line that does."""
        query = "SELECT min(line), model FROM requests GROUP BY model ORDER BY 1"
        return (
            (line, json.loads(model or "null")) for line, model in self._database.execute(query)
        )

    def in_order(self) -> Iterator[Request]:
        """Chained hashes sort as a walk through the prompts' trie: shared prefixes are adjacent."""
        query = "SELECT number, id, url, body, model NOTNULL FROM requests ORDER BY place, number"
        for number, custom_id, *rest in self._database.execute(query):
            yield Request(number, json.loads(custom_id), *rest)

    def _add(self, entry: Entry, defaults: Defaults) -> None:
        body = _complete(entry, defaults)
        hashes = fingerprint(str(body.get("model")), body).hashes[:ORDERING_BLOCKS]
        place = struct.pack(f"{len(hashes)}I", *(block >> 32 for block in hashes))
        raw = json.dumps(body, separators=(",", ":")).encode()
        custom_id = json.dumps(entry.custom_id)
        model = json.dumps(body["model"]) if "model" in body else None
        row = (self.count, entry.line, custom_id, place, entry.url, model, raw)
        try:
            self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            [first] = self._database.execute(
                "SELECT line FROM requests WHERE id = ?", [custom_id]
            ).fetchone()
            raise SetupError(
                f"{self.path}, line {entry.line}: the id {custom_id} is that of line {first} too.",
                "Give each request its own.",
            ) from None
        self.count += 1


def _complete(entry: Entry, defaults: Defaults) -> dict[str, Any]:
    body = {name: value for name, value in entry.body.items() if not name.startswith("stream")}
    if not body.get("model"):
        body.pop("model", None)
    if entry.prompt:
        body["messages"] = [{"role": "user", "content": entry.prompt}]
    if (spelling := _SPELLINGS.get(entry.url)) is None:
        return body
    flags = {spelling.get(name, name): value for name, value in defaults.sampling.items()}
    body = flags | {k: v for k, v in body.items() if v is not None or k not in flags}
    messages, system = body.get("messages"), entry.system or defaults.system
    if system and "system" in spelling:
        body.setdefault(spelling["system"], system)
    elif system and isinstance(messages, list):
        roles = (message.get("role") for message in messages if isinstance(message, dict))
        if not any(role in ("system", "developer") for role in roles):
            body["messages"] = [{"role": "system", "content": system}, *messages]
    return body
