"""Reads the question that `kvgate usage` or GET /usage asks."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from gateway.errors import BadRequest
from gateway.usage.tally import today

DIMENSIONS = ("key", "model", "day")
_FIRST_DAY = date(1970, 1, 1)


@dataclass(frozen=True)
class Query:
    by: tuple[str, ...] = ("key",)
    first_day: int = 0
    # If this is set, only this key's usage is counted.
    key: str | None = None

    @classmethod
    def parse(cls, by: str, since: str | None, key: str | None = None) -> "Query":
        dimensions = tuple(dict.fromkeys(name.strip() for name in by.split(",")))
        if not set(dimensions) <= set(DIMENSIONS):
            raise BadRequest("`by` must be key, model or day, or several with commas.", "by")
        return cls(dimensions, _first_day(since) if since else 0, key)

    def report(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        since = str(_FIRST_DAY + timedelta(self.first_day)) if self.first_day else None
        return {"by": self.by, "since": since, "rows": rows, "limits": None, "problem": None}


def _first_day(since: str) -> int:
    if match := re.fullmatch(r"([1-9]\d{0,4})d", since):
        return max(0, today() + 1 - int(match[1]))
    with suppress(ValueError):
        return max(0, (date.fromisoformat(since) - _FIRST_DAY).days)
    raise BadRequest("`since` must be days, such as 7d, or a date, such as 2027-01-31.", "since")
