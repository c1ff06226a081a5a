"""Cuts a list into the pages that OpenAI's SDKs follow."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gateway.batches.records import Batch, StoredFile

T = TypeVar("T", Batch, StoredFile)


def page_of(
    items: Sequence[T],
    after: str | None,
    limit: int,
    describe: Callable[[T], dict[str, Any]],
    is_shown: Callable[[T], bool] = bool,
) -> dict[str, Any]:
    """Return the items that follow the one with the id `after`.

    A client that deletes files while it lists them names one that has gone. The list then starts
    again from the top.
    """
    start = next((index + 1 for index, item in enumerate(items) if item.id == after), 0)
    following = list(filter(is_shown, items[start:]))
    shown = following[:limit]
    return {
        "object": "list",
        "data": list(map(describe, shown)),
        "first_id": shown[0].id if shown else None,
        "last_id": shown[-1].id if shown else None,
        "has_more": len(following) > limit,
    }
