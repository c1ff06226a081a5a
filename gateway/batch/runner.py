"""Sends a job's requests to a gateway, many at once, and waits out its passing troubles."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import suppress

import aiohttp

from engines.errors import SetupError
from engines.tasks import cancel, now
from gateway.batch.results import Outcome, Results
from gateway.batch.work import Request
from gateway.remote import Remote

PATIENCE_SECONDS = 600  # with no answer to any request, before the job stops
REQUEST_SECONDS = 2 * 3600
MAX_RETRY_SECONDS = 60
MAX_BROKEN_CONNECTIONS = 3


class Runner:
    def __init__(self, remote: Remote, model: str | None, results: Results) -> None:
        self._remote = remote
        self._naming = f'{{"model":{json.dumps(model)},'.encode() if model else b"{"
        self._results = results
        self._answered_at = 0.0

    async def run(
        self, requests: Iterator[Request], lanes: int, advance: Callable[[], None]
    ) -> None:
        headers = {"content-type": "application/json", "x-kvgate-batch": "1"}
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._remote.tls(), keepalive_timeout=3),
            headers=headers | {"authorization": f"Bearer {self._remote.key}"},
            timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS, sock_connect=10),
        )

        async def lane() -> None:
            for request in requests:
                if not self._results.done[request.number]:
                    self._results.add(request, await self._see_through(session, request))
                    advance()

        self._answered_at = now()
        async with session:
            tasks = [asyncio.create_task(lane()) for _ in range(lanes)]
            try:
                await asyncio.gather(*tasks)
            finally:
                await cancel(tasks)

    async def _see_through(self, session: aiohttp.ClientSession, request: Request) -> Outcome:
        """A fault of the gateway's is not the line's, so it is never written down as its result."""
        body = request.body if request.names_model else self._naming + request.body[1:]
        broken, began = 0, now()
        while True:
            try:
                async with session.post(self._remote.url + request.url, data=body) as reply:
                    outcome = _outcome(
                        reply.status, await reply.read(), reply.headers.get("x-request-id", "")
                    )
                    pause = reply.headers.get("retry-after", "")
            except aiohttp.ClientConnectorError as error:
                outcome, pause = Outcome(503, problem=str(error)), ""
            except (aiohttp.ClientError, TimeoutError) as error:
                outcome, pause = Outcome(0, problem=f"No reply came ({type(error).__name__})."), ""
                if (broken := broken + 1) == MAX_BROKEN_CONNECTIONS:
                    return outcome
            if outcome.status in (401, 403):
                raise SetupError(str(outcome.problem), "Set KVGATE_API_KEY.")
            if outcome.status not in (0, 429, 503):
                self._answered_at = now()
                return outcome
            if now() - max(began, self._answered_at) > PATIENCE_SECONDS:
                raise SetupError(
                    f"Nothing has been served for {PATIENCE_SECONDS} s: {outcome.problem}",
                    "Mend that; the same command then goes on from here.",
                )
            await asyncio.sleep(min(MAX_RETRY_SECONDS, int(pause) if pause.isdecimal() else 1))


def _outcome(status: int, content: bytes, request_id: str) -> Outcome:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        text = content[:2000].decode(errors="replace")
        return Outcome(status, text, request_id, f"The reply ({status}) is not JSON.")
    if status == 200:
        return Outcome(status, body, request_id)
    message = f"HTTP {status}"
    with suppress(LookupError, TypeError):
        message = str(body["error"]["message"])
    return Outcome(status, body, request_id, message)
