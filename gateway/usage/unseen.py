"""Finds out how much an engine has generated for a request whose reply does not say so."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote

import msgspec

from engines.lifecycle.worker import Worker, WorkerListener
from engines.vllm.client import EngineFault
from engines.vllm.metrics import EngineMetrics

POLL_SECONDS = 1.0
# A worker's metrics are read about once a second. If none come in this time, measuring is given up.
READING_SECONDS = 5

_FIRST_ID = re.compile(rb'"id": ?"([^"\\]{1,200})"')


@dataclass(slots=True)
class _OutputCounter:
    stats: EngineMetrics
    tokens: float = 0.0
    # This many answers have ended since the metrics were last read, and wait to be measured.
    ended_sequences: int = 0
    probed: asyncio.Event = field(default_factory=asyncio.Event)


class OutputCounters(WorkerListener):
    """Counts each worker's decode steps, to measure an answer whose client has left.

    In each step, an engine adds one token to every running answer. So the number of steps is the
    growth of vLLM's `generation_tokens_total`, divided by the number of running answers.
    """

    def __init__(self) -> None:
        self._counters: dict[Worker, _OutputCounter] = {}

    def reading(self, worker: Worker) -> float:
        counter = self._counters.get(worker)
        return counter.tokens if counter else 0.0

    async def tokens_since(self, worker: Worker, reading: float, sequences: int) -> int | None:
        """Return the output tokens of answers that have just ended, or None if they are unknown.

        `reading` is the worker's count of decode steps when the answers began.
        """
        counter = self._counters.get(worker)
        if counter and counter.stats.generated_tokens is not None:
            counter.ended_sequences += sequences
            with suppress(TimeoutError):
                async with asyncio.timeout(READING_SECONDS):
                    await counter.probed.wait()
                    return round((counter.tokens - reading) * sequences)
        return None

    def worker_probed(self, worker: Worker) -> None:
        stats = worker.stats
        counter = self._counters.setdefault(worker, _OutputCounter(stats))
        if stats.continues(before := counter.stats):
            generated = (stats.generated_tokens or 0) - (before.generated_tokens or 0)
            answers = max(1, before.running, stats.running, counter.ended_sequences)
            counter.tokens += max(0, generated) / answers
        counter.probed.set()
        counter.stats, counter.ended_sequences, counter.probed = stats, 0, asyncio.Event()

    def worker_removed(self, worker: Worker) -> None:
        self._counters.pop(worker, None)


class _DetachedStatus(msgspec.Struct):
    id: str
    status: str
    background: bool | None = None


class DetachedResponses:
    """Follows each response that was made with `background: true` until its engine ends it."""

    def __init__(self) -> None:
        self._endings: dict[tuple[Worker, str], asyncio.Future[bytes | None]] = {}

    async def until_ended(self, worker: Worker, opening: bytes, seconds: float) -> bytes | None:
        """Wait for the response to end and return its body, or None if no end is seen in time.

        `opening` is the start of the reply that created it. If its engine is lost, return b"".
        """
        if not (response_id := id_in(opening)):
            return None
        ending = self._endings[worker, response_id] = asyncio.Future[bytes | None]()
        path, incarnation = f"/v1/responses/{quote(response_id, safe='')}", worker.incarnation
        try:
            async with asyncio.timeout(seconds):
                while not (await asyncio.wait([ending], timeout=POLL_SECONDS))[0]:
                    if worker.incarnation != incarnation or not worker.is_available:
                        return b""
                    with suppress(EngineFault):
                        status, body = await worker.client.call("GET", path)
                        if status == 404:
                            return None
                        self.note_fetched(worker, body)
                return ending.result()
        except TimeoutError:
            return None
        finally:
            if self._endings.get((worker, response_id)) is ending:
                del self._endings[worker, response_id]

    def note_new(self, worker: Worker, opening: bytes) -> None:
        """Stop following an older response with the same id, which the engine has overwritten."""
        if self._endings:
            self._end(worker, id_in(opening) or "", None)

    def note_fetched(self, worker: Worker, body: bytes) -> None:
        """Check whether a fetched response has ended. A client may fetch it before a poll does."""
        if not self._endings:
            return
        with suppress(msgspec.DecodeError):
            response = msgspec.json.decode(body, type=_DetachedStatus)
            if response.background is False:
                # A newer response has reused the id of the background response being followed.
                self._end(worker, response.id, None)
            elif response.status not in ("queued", "in_progress"):
                self._end(worker, response.id, body)

    def _end(self, worker: Worker, response_id: str, body: bytes | None) -> None:
        if ending := self._endings.pop((worker, response_id), None):
            ending.set_result(body)


def id_in(opening: bytes) -> str | None:
    """Return a response's id, from the first bytes of its reply or of its stream."""
    match = _FIRST_ID.search(opening, 0, 1024)
    return match[1].decode(errors="replace") if match else None
