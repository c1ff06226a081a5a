"""Defines the unit in which usage is counted, keeps it in SQLite, and sums it for reports."""

import math
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gateway.database import Database
from gateway.errors import BadRequest

DAY_SECONDS = 86400
MAX_REPORT_ROWS = 100_000
DIMENSIONS = ("key", "user", "model", "day")
COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")
_FIRST_DAY = date(1970, 1, 1)

TallyId = tuple[int, str, str, str, str]


class Tally(msgspec.Struct, array_like=True):
    """What one gateway process has counted for one key, person and model on one day.

    Only that process adds to it, and always passes on the whole sum. So saving or sharing a tally
    twice does no harm, and of two copies the one with more requests is the newer.
    """

    day: int
    # Each gateway process counts under a random id of its own.
    origin: str
    key: str
    model: str
    requests: int = 0
    input_tokens: int = 0
    # These are the input tokens that came from a cache.
    cached_tokens: int = 0
    output_tokens: int = 0
    last_used: float = 0.0
    # This is the person for whom the key acted. It is last, so that format 1's rows still decode.
    user: str = ""

    @property
    def identity(self) -> TallyId:
        return self.day, self.origin, self.key, self.model, self.user


_COUNTS = ", ".join(COUNTS)
_TALLY = ", ".join(Tally.__struct_fields__)
_TABLES = (
    # `change` is a counter of writes, so a poll can fetch only the rows written since the last.
    f"""CREATE TABLE tallies (
        change INTEGER PRIMARY KEY AUTOINCREMENT, {_TALLY}, UNIQUE (day, origin, key, model, user)
    )""",
    # `totals` sums the tallies over all processes. Its primary key and its index are ordered as the
    # reports group their rows, so that SQLite need not sort.
    f"""CREATE TABLE totals (
        key, model, day, {_COUNTS}, last_used, user, PRIMARY KEY (key, model, user, day)
    ) WITHOUT ROWID""",
    f"CREATE INDEX totals_by_day ON totals (day, key, {_COUNTS}, last_used)",
)
_SCHEMA = (*_TABLES, "CREATE TABLE redis_positions (epoch PRIMARY KEY, pushed, pulled)")
# In format 1, these tables lack their last column, `user`.
_WITH_USER = ("tallies", "totals")
_VIEW_FORMAT_1 = [f"CREATE TEMP VIEW {t} AS SELECT *, '' AS user FROM main.{t}" for t in _WITH_USER]
_MIGRATE_FORMAT_1 = (
    "DROP INDEX totals_by_day",
    *(f"ALTER TABLE {table} RENAME TO old_{table}" for table in _WITH_USER),
    *_TABLES,
    *(f"INSERT INTO {table} SELECT *, '' FROM old_{table}" for table in _WITH_USER),
    *(f"DROP TABLE old_{table}" for table in _WITH_USER),
)
_ADD_TO_TOTALS = f"""
    INSERT INTO totals VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (key, model, user, day) DO UPDATE SET
    {", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)},
    last_used = max(last_used, excluded.last_used)
"""
# `+day` keeps SQLite off the index on `day`, so that it scans only the rows after `:after`.
_EARLIER_HAS_CHANGED = "SELECT 1 FROM tallies WHERE change > :after AND +day < :day"
_EARLIER_IN_MONTH = """
    SELECT key, user, sum(input_tokens + output_tokens) FROM totals
    WHERE day >= :month AND day < :day GROUP BY key, user
"""
_SUMS = ", ".join(f"sum({name}) AS {name}" for name in COUNTS) + ", max(last_used) AS last_used"


class RedisPosition(NamedTuple):
    """How far this data folder and Redis have exchanged tallies."""

    # Redis gets a new random epoch whenever it loses its data, and the exchange then starts over.
    epoch: str = ""
    # The folder's changes up to this number have been sent to Redis.
    pushed: int = 0
    # Redis's changes up to this number have been fetched.
    pulled: int = 0


class DayChanges(NamedTuple):
    tallies: list[Tally]
    # If the month's earlier days have changed, this has their sums as (key, user, tokens).
    earlier_in_month: list[tuple[str, str, int]]
    # The next call of `changes_of_day` passes this as `after`.
    latest: int


class Query(NamedTuple):
    """The question that `kvgate usage` or GET /usage asks."""

    by: tuple[str, ...] = ("key",)
    first_day: int = 0
    key: str | None = None

    @classmethod
    def parse(cls, by: str, since: str | None, key: str | None = None) -> "Query":
        names = [name.strip() for name in by.split(",")]
        # The same user name under two keys may be two people, so users are always split by key.
        if "user" in names and "key" not in names:
            names.insert(names.index("user"), "key")
        dimensions = tuple(dict.fromkeys(names))
        if not set(dimensions) <= set(DIMENSIONS):
            raise BadRequest("`by` must be key, user, model or day, or several with commas.", "by")
        return cls(dimensions, _first_day(since) if since else 0, key)

    def report(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        since = str(_FIRST_DAY + timedelta(self.first_day)) if self.first_day else None
        return {"by": self.by, "since": since, "rows": rows, "limits": None, "problem": None}


class UsageStore:
    """Every method blocks, and raises StorageError if the disk fails it."""

    def __init__(self, data_folder: Path) -> None:
        self._database = Database(data_folder / "usage" / "usage.sqlite", _SCHEMA, version=2)

    def save(self, tallies: Iterable[Tally], position: RedisPosition | None = None) -> None:
        """Store each tally, unless a copy that is as new is there already."""
        with self._database.writing() as connection:
            _run_if_format_1(connection, _MIGRATE_FORMAT_1)
            for tally in tallies:
                _save(connection, tally)
            if position:
                connection.execute("REPLACE INTO redis_positions VALUES (?, ?, ?)", position)

    def changes_of_day(self, day: int, after: int) -> DayChanges:
        """Return the day's tallies that have changed since change number `after`."""
        values = {"day": day, "after": after, "month": first_of_month(day)}
        with self._reading() as connection:
            query = f"SELECT {_TALLY} FROM tallies WHERE day = :day AND change > :after"
            tallies = [Tally(*row) for row in connection.execute(query, values)]
            [latest] = connection.execute("SELECT max(change) FROM tallies").fetchone()
            has_changed = connection.execute(_EARLIER_HAS_CHANGED, values).fetchone()
            earlier = list(connection.execute(_EARLIER_IN_MONTH, values)) if has_changed else []
        return DayChanges(tallies, earlier, latest or 0)

    def changes(self, after: int, limit: int) -> tuple[list[Tally], int]:
        """Return the next changed tallies, and the value of `after` for the next call."""
        with self._reading() as connection:
            query = f"SELECT change, {_TALLY} FROM tallies WHERE change > ? ORDER BY 1 LIMIT ?"
            rows = connection.execute(query, (after, limit)).fetchall()
        return [Tally(*row[1:]) for row in rows], rows[-1][0] if rows else after

    def redis_position(self, epoch: str) -> RedisPosition:
        with self._reading() as connection:
            row = connection.execute("SELECT * FROM redis_positions WHERE epoch = ?", [epoch])
            return RedisPosition(*(row.fetchone() or [epoch]))

    def report(self, query: Query) -> list[dict[str, Any]]:
        """Return the usage, summed over each combination of the columns in `query.by`."""
        values = {"first_day": query.first_day, "key": query.key}
        with self._reading() as connection:
            rows = connection.execute(_report_sql(query), values).fetchmany(MAX_REPORT_ROWS + 1)
        if len(rows) > MAX_REPORT_ROWS:
            raise BadRequest(f"That is over {MAX_REPORT_ROWS} rows. Ask for fewer days.", "since")
        names = (*query.by, *COUNTS, "last_used")
        return [dict(zip(names, row, strict=True)) for row in rows]

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        """Read a file of format 1 through views. An older gateway may still be writing to it."""
        with self._database.reading() as connection:
            _run_if_format_1(connection, _VIEW_FORMAT_1)
            yield connection


def today() -> int:
    """Return the number of days since 1970, in UTC."""
    return int(time.time() // DAY_SECONDS)


def first_of_month(day: int) -> int:
    return day + 1 - (_FIRST_DAY + timedelta(day)).day


def seconds_until(unix_time: int) -> int:
    return max(1, math.ceil(unix_time - time.time()))


def _run_if_format_1(connection: sqlite3.Connection, statements: Iterable[str]) -> None:
    if connection.execute("PRAGMA user_version").fetchone() == (1,):
        for statement in statements:
            connection.execute(statement)


def _first_day(since: str) -> int:
    if match := re.fullmatch(r"([1-9]\d{0,4})d", since):
        return max(0, today() + 1 - int(match[1]))
    with suppress(ValueError):
        return max(0, (date.fromisoformat(since) - _FIRST_DAY).days)
    raise BadRequest("`since` must be days, such as 7d, or a date, such as 2027-01-31.", "since")


def _save(connection: sqlite3.Connection, tally: Tally) -> None:
    query = f"SELECT {_COUNTS} FROM tallies WHERE (day, origin, key, model, user) = (?, ?, ?, ?, ?)"
    before = connection.execute(query, tally.identity).fetchone() or (0, 0, 0, 0)
    if tally.requests <= before[0]:
        return
    row = msgspec.structs.astuple(tally)
    connection.execute("REPLACE INTO tallies VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    added = (getattr(tally, name) - old for name, old in zip(COUNTS, before, strict=True))
    total = tally.key, tally.model, tally.day, *added, tally.last_used, tally.user
    connection.execute(_ADD_TO_TOTALS, total)


def _report_sql(query: Query) -> str:
    """Build the query. Its inner GROUP BY follows an index, so that few rows are left to sort."""
    if "day" in query.by:
        first_step = ", ".join(each for each in ("day", "key", "model", "user") if each in query.by)
        condition = "day >= :first_day"
    else:
        # `+day` keeps SQLite off the index by day, whose order would make it sort all the rows.
        first_step, condition = "key, model", "+day >= :first_day"
        first_step += ", user" if "user" in query.by else ""
    if query.key:
        condition += " AND key = :key"
    by = ", ".join(query.by)
    shown = by.replace("day", f"date(day * {DAY_SECONDS}, 'unixepoch')")
    shown = shown.replace("user", "nullif(user, '')")
    return f"""
        SELECT {shown}, {_SUMS}
        FROM (SELECT {first_step}, {_SUMS} FROM totals WHERE {condition} GROUP BY {first_step})
        GROUP BY {by} ORDER BY {by}
    """
