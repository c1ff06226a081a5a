"""Sends a job's requests to a gateway, many at once, and waits out its passing troubles."""

import asyncio
import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import aiohttp

from engines.errors import SetupError
from engines.tasks import cancel, now
from engines.vllm.endpoint import IDLE_SECONDS
from gateway.tools.batch.output_file import Results
from gateway.tools.batch.output_format import Outcome
from gateway.tools.batch.spool import Request, Spool
from gateway.tools.client import GatewayClient

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 600  # with no answer to any request, before the job stops
REQUEST_SECONDS = 2 * 3600
MAX_RETRY_SECONDS = 60
REMINDER_SECONDS = 60
MAX_PUT_OFF = 4096
SETTLE_SECONDS = 1  # for the gateway to notice a dead engine, which fails whatever it is sent

_NOT_NOW = (429, 503)
_CRASHES = (500, 502)


class Runner:
    def __init__(
        self, remote: GatewayClient, model: str | None, work: Spool, results: Results
    ) -> None:
        self._remote = remote
        self._naming = f'{{"model":{json.dumps(model)},'.encode() if model else b"{"
        self._work = work
        self._results = results
        self._answered_at = 0.0
        self._reminded_at = -math.inf

    async def run(self, lanes: int, advance: Callable[[], None]) -> None:
        """A crash takes all of a worker's requests along, whichever caused it. So they are put off,
        and tried again in ever smaller company; only one that fails alone is to blame."""
        headers = {"content-type": "application/json", "x-kvgate-batch": "1"}
        tls = self._remote.tls()
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=IDLE_SECONDS),
            headers=headers | self._remote.credentials,
            timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS, sock_connect=10),
        )
        async with session:
            for width in (lanes, math.isqrt(lanes)):
                if not (put_off := await self._round(session, width, MAX_PUT_OFF, advance)):
                    return
                log.warning("Trying %d request(s) again that met a failing worker", put_off)
            await self._round(session, 1, 0, advance)

    async def _round(
        self, session: aiohttp.ClientSession, lanes: int, leeway: int, advance: Callable[[], None]
    ) -> int:
        """Send all that have no result. Return how many were put off, at most `leeway`."""
        requests, put_off = self._work.in_order(), 0

        async def lane() -> None:
            nonlocal put_off
            for request in requests:
                if self._results.done[request.number]:
                    continue
                outcome = await self._see_through(session, request)
                if outcome.met_crash and put_off < leeway:
                    put_off += 1
                else:
                    self._results.add(request, outcome)
                    advance()
                if outcome.met_crash:
                    await asyncio.sleep(SETTLE_SECONDS)

        self._answered_at = now()
        tasks = [asyncio.create_task(lane()) for _ in range(min(lanes, self._results.left))]
        try:
            await asyncio.gather(*tasks)
        finally:
            await cancel(tasks)
        return put_off

    async def _see_through(self, session: aiohttp.ClientSession, request: Request) -> Outcome:
        """That the gateway is full or away is no fault of the line's, so it is never its result."""
        began = now()
        while True:
            outcome, pause = await self._send(session, request)
            if outcome.status in (401, 403):
                raise SetupError(str(outcome.problem), "Set KVGATE_API_KEY.")
            if outcome.met_crash or outcome.status not in _NOT_NOW:
                self._answered_at = now()
                return outcome
            self._bear_with(outcome, now() - max(began, self._answered_at))
            await asyncio.sleep(min(MAX_RETRY_SECONDS, int(pause) if pause.isdecimal() else 1))

    async def _send(self, session: aiohttp.ClientSession, request: Request) -> tuple[Outcome, str]:
        """The outcome, and its Retry-After."""
        body = request.body if request.names_model else self._naming + request.body[1:]
        try:
            async with session.post(self._remote.url + request.url, data=body) as reply:
                content, header = await reply.read(), reply.headers.get
                outcome = _outcome(reply.status, content, header("x-request-id", ""))
                if reply.status in _CRASHES or header("x-kvgate-delivered"):
                    outcome = replace(outcome, met_crash=True)
                return outcome, header("retry-after", "")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            return Outcome(503, problem=str(error)), ""
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"No reply came ({type(error).__name__})."
            return Outcome(0, problem=problem, met_crash=True), ""

    def _bear_with(self, refusal: Outcome, seconds: float) -> None:
        if seconds > PATIENCE_SECONDS:
            raise SetupError(
                f"Nothing has been served for {PATIENCE_SECONDS} s: {refusal.problem}",
                "Mend that; the same command then goes on from here.",
            )
        if seconds > 1 and now() - self._reminded_at > REMINDER_SECONDS:
            self._reminded_at = now()
            log.warning("Waiting, for up to %d s: %s", PATIENCE_SECONDS - seconds, refusal.problem)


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
