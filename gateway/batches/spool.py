"""Keeps a job's requests in a temporary database, so that sorting them takes little memory."""

import json
import sqlite3
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from engines.errors import SetupError
from gateway.batches.input_line import BadLine, InputEntry
from gateway.request.fingerprint import fingerprint

# Requests are sorted by their prompts' block hashes, so that shared prefixes hit the cache. Only
# this many blocks are compared, which is about 40,000 tokens.
ORDERING_BLOCKS = 96
MAX_MODEL_LENGTH = 1000


class SpooledRequest(NamedTuple):
    # Requests are numbered from 0 in the file's order.
    number: int
    custom_id: str
    url: str
    body: bytes
    # This is empty if the request names no model.
    model: str
    # The input row's cells as JSON, if the output is a table that repeats them.
    cells: bytes = b""


class Spool:
    def __init__(self, source: Path) -> None:
        self.source = source
        self.count = 0
        # For an empty name, SQLite makes a temporary file that is deleted when the process ends.
        self._database = sqlite3.connect("", check_same_thread=False)
        self.close = self._database.close
        self._write("PRAGMA journal_mode = OFF")
        self._write(
            "CREATE TABLE requests "
            "(number INTEGER PRIMARY KEY, line, id UNIQUE, sort_key, url, model, body, cells)"
        )

    def add(self, entry: InputEntry, body: dict[str, Any], cells: bytes = b"") -> None:
        model = body.get("model", "")
        if not (isinstance(model, str) and len(model) <= MAX_MODEL_LENGTH and model.isprintable()):
            raise BadLine("its model is not a model's name", "model_not_found", "body.model")
        hashes = fingerprint(model, body).hashes[:ORDERING_BLOCKS]
        sort_key = struct.pack(f"{len(hashes)}I", *(block >> 32 for block in hashes))
        # An id may hold a lone surrogate, which SQLite refuses as text, so it is stored as bytes.
        custom_id = entry.custom_id.encode(errors="surrogatepass")
        # Keep this encoding: the job's id hashes these bytes, so a change would break resuming.
        encoded = json.dumps(body, separators=(",", ":")).encode()
        row = self.count, entry.line, custom_id, sort_key, entry.url, model, encoded, cells
        try:
            self._write("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row)
        except sqlite3.IntegrityError:
            [[first]] = self._database.execute(
                "SELECT line FROM requests WHERE id = ?", [custom_id]
            )
            problem = f"the id {json.dumps(entry.custom_id)} is also on line {first}"
            hint = "Give each request its own id."
            raise BadLine(problem, "duplicate_custom_id", "custom_id", hint) from None
        self.count += 1

    def sort(self) -> None:
        """Call this once all the requests have been added."""
        if not self.count:
            raise SetupError(f"{self.source} holds no request.", "Is it the right file?")
        self._write("CREATE INDEX by_sort_key ON requests (sort_key)")

    def in_order(self, columns: str = "sort_key, number") -> Iterator[SpooledRequest]:
        """Yield the requests, by default so that those with a shared prefix come together."""
        query = f"SELECT number, id, url, body, model, cells FROM requests ORDER BY {columns}"
        for number, custom_id, *rest in self._database.execute(query):
            yield SpooledRequest(number, custom_id.decode(errors="surrogatepass"), *rest)

    def models(self) -> Iterator[tuple[int, str]]:
        """Yield (line, model) for each model, with the first input line that names it."""
        query = "SELECT min(line), model FROM requests GROUP BY model ORDER BY 1"
        return self._database.execute(query)

    def job_id(self, models_identity: str) -> str:
        digest = xxhash.xxh3_64(ascii(models_identity).encode())
        for request in self.in_order("number"):
            digest.update(f"{json.dumps(request.custom_id)}{request.url}".encode() + request.body)
            digest.update(request.cells)
        return digest.hexdigest()

    def _write(self, statement: str, *values: object) -> None:
        try:
            self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            cause = f"Can't keep a copy of {self.source} in the temporary folder: {error}."
            raise SetupError(cause, "Set TMPDIR to a folder with room.") from None
