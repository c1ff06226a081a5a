"""Keeps the latest requests in the data folder, to be found later. They hold no prompt."""

import heapq
import math
import re
import time
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, BeforeValidator, Field

from gateway.config.live import LiveSettings
from gateway.database import Database, DiskSyncer, DiskThread, StorageError
from gateway.priority import Priority
from gateway.usage.record import CLIENT_LEFT, RequestRecord

SAVE_SECONDS = 1.0
# While the disk fails or lags, this many requests wait in memory, and older ones are lost.
MAX_UNSAVED = 20_000
MAX_FOUND = 1000
# A large batch, or a client that retries without a pause, must not push out people's requests. So
# there are several tables, each of which keeps this share of `max_history`.
_SHARES = {"requests": 1, "background": 1 / 4, "refused": 1 / 4}

# The tables have no indexes: searches are rare, and indexes would slow every write.
_COLUMNS = ("id", "time", "key", "user", "model", "status", "error", "first_token", "total")
_SCHEMA = [
    f"CREATE TABLE {table} (number INTEGER PRIMARY KEY, {', '.join(_COLUMNS)}, record)"
    for table in _SHARES
]
# The records go to SQLite as one JSON array, which it splits into rows without holding the GIL.
_INSERT = f"""
    INSERT INTO {{table}}
    SELECT NULL, {", ".join(f"json_extract(value, '$.{name}')" for name in _COLUMNS)}, value
    FROM json_each(?)
"""
_TRIM = "DELETE FROM {table} WHERE number <= (SELECT max(number) FROM {table}) - ?"
_CONDITIONS = {
    **{name: f"{name} = :{name}" for name in ("id", "key", "user", "model")},
    "since": "time >= :since",
    "until": "time < :until",
    "slower_than": "total > :slower_than",
    "first_token_after": "ifnull(first_token, total) > :first_token_after",
    "failed": "(status >= 400 OR error IS NOT NULL) = :failed",
}
_UNIT_SECONDS = {"m": 60, "h": 3600, "d": 86400}


def _unix_time(value: object) -> float:
    if match := re.fullmatch(r"(\d{1,6})([mhd])", text := str(value)):
        return time.time() - int(match[1]) * _UNIT_SECONDS[match[2]]
    if re.fullmatch(r"\d{9,11}(\.\d+)?", text):
        return float(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("write an age such as 30m, 2h or 7d, or 2027-01-31T18:00") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


_Time = Annotated[float, BeforeValidator(_unix_time)]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Search(BaseModel, extra="forbid"):
    """The filters of `kvgate requests` and GET /requests."""

    id: str | None = None
    key: str | None = None
    user: str | None = None
    model: str | None = None
    since: _Time | None = None
    until: _Time | None = None
    slower_than: _Seconds | None = None
    first_token_after: _Seconds | None = None
    failed: bool | None = None
    sort: Literal["newest", "slowest"] = "newest"
    limit: int = Field(100, ge=1, le=MAX_FOUND)


class HistoryStore:
    """Every method blocks, and raises StorageError if the disk fails it."""

    def __init__(self, data_folder: Path) -> None:
        self._database = Database(data_folder / "history" / "requests.sqlite", _SCHEMA)

    def save(self, records: list[RequestRecord], max_requests: int) -> None:
        by_table: dict[str, list[RequestRecord]] = {table: [] for table in _SHARES}
        for record in records:
            by_table[_table_of(record)].append(record)
        with self._database.writing() as connection:
            for table, share in _SHARES.items():
                rows = msgspec.json.encode(by_table[table])
                connection.execute(_INSERT.format(table=table), [rows.decode()])
                connection.execute(_TRIM.format(table=table), [math.ceil(share * max_requests)])

    def find(self, search: Search) -> list[dict[str, Any]]:
        values = search.model_dump(exclude_none=True)
        where = " AND ".join(["1", *(sql for name, sql in _CONDITIONS.items() if name in values)])
        # Rows are numbered as their requests end, so the newest are found without sorting.
        order = "total" if search.sort == "slowest" else "number"
        rank = "total" if search.sort == "slowest" else "time + total"
        rest = f"WHERE {where} ORDER BY {order} DESC LIMIT :limit"
        with self._database.reading() as connection:
            queries = (f"SELECT {rank}, record FROM {table} {rest}" for table in _SHARES)
            found = [row for query in queries for row in connection.execute(query, values)]
            best = heapq.nlargest(search.limit, found)
            return [msgspec.json.decode(record) for _, record in best]


def _table_of(record: RequestRecord) -> str:
    if record.priority is Priority.BACKGROUND:
        return "background"
    return "refused" if 400 <= record.status < CLIENT_LEFT else "requests"


class History:
    """Saves finished requests in the background, so that no request waits for the disk."""

    def __init__(self, settings: LiveSettings) -> None:
        self.syncer = DiskSyncer(
            self._save, SAVE_SECONDS, "The history of requests is not being saved."
        )
        self._settings = settings
        self._store = HistoryStore(settings.current.data_folder)
        self._unsaved: deque[RequestRecord] = deque(maxlen=MAX_UNSAVED)
        self._disk = DiskThread("history")
        self._search_thread = DiskThread("history search")

    @property
    def problem(self) -> str | None:
        return self.syncer.problem

    def add(self, records: Iterable[RequestRecord]) -> None:
        if self._settings.current.max_history:
            # Requests without a valid key are left out, or a stranger could push out all the rest.
            self._unsaved += [record for record in records if record.key]

    async def find(self, search: Search) -> list[dict[str, Any]]:
        await self.syncer.sync_briefly()
        return await self._search_thread.run(self._store.find, search)

    async def _save(self) -> None:
        if not (records := list(self._unsaved)):
            return
        self._unsaved.clear()
        try:
            await self._disk.run(self._store.save, records, self._settings.current.max_history)
        except StorageError:
            self._unsaved = deque([*records, *self._unsaved], MAX_UNSAVED)
            raise
