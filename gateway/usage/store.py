"""Keeps usage in SQLite. Every method blocks, and raises StorageError if the disk fails it."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import astuple

from gateway.database import Database
from gateway.errors import BadRequest
from gateway.usage.query import Query
from gateway.usage.tally import DAY_SECONDS, Tally

MAX_REPORT_ROWS = 100_000
COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")

_COUNTS = ", ".join(COUNTS)
_TALLY = ", ".join(Tally.__struct_fields__)
_SCHEMA = (
    # `change` grows with each write, so that a reader can ask for what is new to it.
    f"""CREATE TABLE tallies (
        change INTEGER PRIMARY KEY AUTOINCREMENT, {_TALLY}, UNIQUE (day, origin, key, model)
    )""",
    # These are the sums of the tallies over all processes. The primary key and the index each give
    # the rows in an order in which a report needs no sorting.
    f"""CREATE TABLE totals (
        key, model, day, {_COUNTS}, last_used, PRIMARY KEY (key, model, day)
    ) WITHOUT ROWID""",
    f"CREATE INDEX totals_by_day ON totals (day, key, {_COUNTS}, last_used)",
    "CREATE TABLE redis_positions (epoch PRIMARY KEY, pushed, pulled)",
)
_ADD_TO_TOTALS = f"""
    INSERT INTO totals VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key, model, day) DO UPDATE SET
    {", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)},
    last_used = max(last_used, excluded.last_used)
"""
_SUMS = ", ".join(f"sum({name}) AS {name}" for name in COUNTS) + ", max(last_used) AS last_used"


class RedisPosition(NamedTuple):
    """How far this folder is in step with a Redis. One that loses its data gets a new epoch."""

    epoch: str = ""
    # The last of this folder's changes that Redis has, and the last of Redis's that this one has.
    pushed: int = 0
    pulled: int = 0


class UsageStore:
    def __init__(self, data_folder: Path) -> None:
        self._database = Database(data_folder / "usage" / "usage.sqlite", _SCHEMA)

    def save(self, tallies: Iterable[Tally], position: RedisPosition | None = None) -> None:
        """Store each tally, unless a copy that is as new is there already."""
        with self._database.writing() as connection:
            for tally in tallies:
                _save(connection, tally)
            if position:
                connection.execute("REPLACE INTO redis_positions VALUES (?, ?, ?)", position)

    def changes_of_day(self, day: int, after: int) -> tuple[list[Tally], int]:
        """Return the day's changed tallies, and the value of `after` for the next call."""
        with self._database.reading() as connection:
            query = f"SELECT {_TALLY} FROM tallies WHERE day = ? AND change > ?"
            tallies = [Tally(*row) for row in connection.execute(query, (day, after))]
            [latest] = connection.execute("SELECT max(change) FROM tallies").fetchone()
        return tallies, latest or 0

    def changes(self, after: int, limit: int) -> tuple[list[Tally], int]:
        """Return the next changed tallies, and the value of `after` for the next call."""
        with self._database.reading() as connection:
            query = f"SELECT change, {_TALLY} FROM tallies WHERE change > ? ORDER BY 1 LIMIT ?"
            rows = connection.execute(query, (after, limit)).fetchall()
        return [Tally(*row[1:]) for row in rows], rows[-1][0] if rows else after

    def redis_position(self, epoch: str) -> RedisPosition:
        with self._database.reading() as connection:
            row = connection.execute("SELECT * FROM redis_positions WHERE epoch = ?", [epoch])
            return RedisPosition(*(row.fetchone() or [epoch]))

    def report(self, query: Query) -> list[dict[str, Any]]:
        """Return a row of sums for each key, model or day, or each combination of them."""
        values = {"first_day": query.first_day, "key": query.key}
        with self._database.reading() as connection:
            rows = connection.execute(_report_sql(query), values).fetchmany(MAX_REPORT_ROWS + 1)
        if len(rows) > MAX_REPORT_ROWS:
            raise BadRequest(f"That is over {MAX_REPORT_ROWS} rows. Ask for fewer days.", "since")
        names = (*query.by, *COUNTS, "last_used")
        return [dict(zip(names, row, strict=True)) for row in rows]


def _save(connection: sqlite3.Connection, tally: Tally) -> None:
    query = f"SELECT {_COUNTS} FROM tallies WHERE (day, origin, key, model) = (?, ?, ?, ?)"
    before = connection.execute(query, tally.identity).fetchone() or (0, 0, 0, 0)
    if tally.requests <= before[0]:
        return
    connection.execute(
        "REPLACE INTO tallies VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(tally)
    )
    added = (new - old for new, old in zip(tally.counts, before, strict=True))
    connection.execute(_ADD_TO_TOTALS, (tally.key, tally.model, tally.day, *added, tally.last_used))


def _report_sql(query: Query) -> str:
    """Sum in two steps, of which the first follows the order of the table or of its index."""
    if "day" in query.by:
        first_step = ", ".join(name for name in ("day", "key", "model") if name in query.by)
        condition = "day >= :first_day"
    else:
        # The plus sign keeps SQLite from using the index by day, after which it would have to sort.
        first_step, condition = "key, model", "+day >= :first_day"
    if query.key:
        condition += " AND key = :key"
    by = ", ".join(query.by)
    shown = by.replace("day", f"date(day * {DAY_SECONDS}, 'unixepoch')")
    return f"""
        SELECT {shown}, {_SUMS}
        FROM (SELECT {first_step}, {_SUMS} FROM totals WHERE {condition} GROUP BY {first_step})
        GROUP BY {by} ORDER BY {by}
    """
