"""Follows the copies from RAM to the GPU that vLLM's scheduler is waiting for."""

from collections.abc import MutableMapping
from typing import Any

from .bounded import RecentKeys


class Copies:
    """Corrects a worker's reports of finished transfers before the scheduler reads them.

    If a client leaves during a copy, LMCache reports its request as both received and sent. vLLM
    frees the request at the first report, and crashes at the second (LMCache issue 4185).
    """

    def __init__(self) -> None:
        self._running: set[str] = set()
        self._abandoned = RecentKeys()

    def begin(self, request_id: str) -> None:
        self._running.add(request_id)

    def note_request_ended(self, request_id: str) -> None:
        if request_id in self._running:
            self._abandoned.add(request_id)

    def note_received(self, request_ids: set[str]) -> None:
        self._running -= request_ids

    def without_abandoned(self, sent_ids: set[str]) -> set[str]:
        """Drop the requests whose client left during a load. The load's end frees their blocks."""
        abandoned = {request_id for request_id in sent_ids if request_id in self._abandoned}
        for request_id in abandoned:
            self._abandoned.discard(request_id)
        return sent_ids - abandoned


def take_succeeded(retrieves: MutableMapping[str, tuple[Any, list[int]]]) -> set[str]:
    """Remove the copies that have succeeded from a worker's futures, and return their request ids.

    The worker still reports a copy that fails, along with the blocks that must be recomputed.
    """
    succeeded = {
        request_id
        for request_id, (future, _) in retrieves.items()
        if future.query() and future.result()
    }
    for request_id in succeeded:
        del retrieves[request_id]
    return succeeded
