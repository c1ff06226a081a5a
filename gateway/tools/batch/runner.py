"""Sends a job's requests to a gateway, many at once, and retries after temporary failures."""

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
from gateway.proxy.engine_errors import is_aborted
from gateway.proxy.sse import Dialect
from gateway.tools.batch.output_file import Results
from gateway.tools.batch.output_format import Outcome
from gateway.tools.batch.spool import Request, Spool
from gateway.tools.client import GatewayClient

log = logging.getLogger(__name__)

# The job stops when no request has been answered for this long.
MAX_STALL_SECONDS = 600
REQUEST_SECONDS = 2 * 3600
MAX_RETRY_SECONDS = 60
WARNING_INTERVAL_SECONDS = 60
# In one pass over a job, at most this many requests whose worker crashed are left for the next
# pass. Any further ones are recorded as failed.
MAX_DEFERRED = 4096
# After a crash, wait this long for the gateway to notice the dead engine and stop sending to it.
# If the gateway itself was killed, its job is gone by then, and so records no failure.
CRASH_PAUSE_SECONDS = 1

_BUSY_STATUSES = (429, 503)
_CRASH_STATUSES = (500, 502)


class KeyRefused(SetupError):
    """The gateway does not take the job's key."""


class Runner:
    """Sends each request that has no result yet, and records its outcome."""

    def __init__(
        self,
        client: GatewayClient,
        model: str | None,
        spool: Spool,
        results: Results,
        max_stall_seconds: int | None = None,
    ) -> None:
        self._max_stall_seconds = max_stall_seconds or MAX_STALL_SECONDS
        self._client = client
        # A JSON request body that names no model gets the default one: its opening brace is
        # replaced with these bytes.
        self._default_model_prefix = f'{{"model":{json.dumps(model)},'.encode() if model else b"{"
        self._spool = spool
        self._results = results
        self._answered_at = 0.0
        self._warned_at = -math.inf

    async def run(self, concurrency: int, advance: Callable[[], None]) -> None:
        """Send the requests in up to three rounds, with fewer in flight each time.

        A worker's crash fails all of its requests, whichever one caused the crash. Those requests
        are deferred to the next round. The last round sends one at a time, so only a request that
        crashes a worker by itself is recorded as failed.
        """
        headers = {"content-type": "application/json", "x-kvgate-batch": "1"}
        session = aiohttp.ClientSession(
            connector=self._connector(),
            headers=headers | self._client.credentials,
            timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS, sock_connect=10),
        )
        async with session:
            for limit in (concurrency, math.isqrt(concurrency)):
                deferred = await self._round(session, limit, MAX_DEFERRED, advance)
                if not deferred:
                    return
                log.warning("Retrying %d request(s) whose worker failed", deferred)
            await self._round(session, 1, 0, advance)

    def _connector(self) -> aiohttp.BaseConnector:
        if socket := self._client.socket:
            return aiohttp.UnixConnector(socket, limit=0, keepalive_timeout=IDLE_SECONDS)
        return aiohttp.TCPConnector(limit=0, ssl=self._client.tls(), keepalive_timeout=IDLE_SECONDS)

    async def _round(
        self,
        session: aiohttp.ClientSession,
        concurrency: int,
        max_deferred: int,
        advance: Callable[[], None],
    ) -> int:
        """Send every request that has no result yet.

        Return how many were left for another attempt because their worker crashed.
        """
        requests = self._spool.in_order()
        deferred = 0

        async def sender() -> None:
            nonlocal deferred
            for request in requests:
                if self._results.done[request.number]:
                    continue
                outcome = await self._send_until_accepted(session, request)
                if outcome.worker_crashed:
                    await asyncio.sleep(CRASH_PAUSE_SECONDS)
                if outcome.worker_crashed and deferred < max_deferred:
                    deferred += 1
                else:
                    self._results.add(request, outcome)
                    advance()

        self._answered_at = now()
        tasks = [asyncio.create_task(sender()) for _ in range(min(concurrency, self._results.left))]
        try:
            await asyncio.gather(*tasks)
        finally:
            await cancel(tasks)
        return deferred

    async def _send_until_accepted(
        self, session: aiohttp.ClientSession, request: Request
    ) -> Outcome:
        """Retry while the gateway is full or unreachable, which is never the request's fault."""
        started_at = now()
        while True:
            outcome, retry_after = await self._send(session, request)
            if outcome.status in (401, 403):
                raise KeyRefused(str(outcome.problem), "Set KVGATE_API_KEY.")
            if outcome.worker_crashed or outcome.status not in _BUSY_STATUSES:
                self._answered_at = now()
                return outcome
            self._check_stall(outcome, now() - max(started_at, self._answered_at))
            pause_seconds = int(retry_after) if retry_after.isdecimal() else 1
            await asyncio.sleep(min(MAX_RETRY_SECONDS, pause_seconds))

    async def _send(self, session: aiohttp.ClientSession, request: Request) -> tuple[Outcome, str]:
        """Send a request once, and return its outcome and the reply's Retry-After header."""
        body = (
            request.body if request.names_model else self._default_model_prefix + request.body[1:]
        )
        try:
            async with session.post(self._client.url + request.url, data=body) as reply:
                content = await reply.read()
                header = reply.headers.get
                outcome = _outcome(reply.status, content, header("x-request-id", ""))
                if reply.status in _CRASH_STATUSES or header("x-kvgate-delivered"):
                    outcome = replace(outcome, worker_crashed=True)
                return outcome, header("retry-after", "")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            return Outcome(503, problem=str(error)), ""
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"No reply came ({type(error).__name__})."
            return Outcome(0, problem=problem, worker_crashed=True), ""

    def _check_stall(self, refusal: Outcome, stalled_seconds: float) -> None:
        """Warn while no request is being answered, and stop the job if that lasts too long."""
        limit = self._max_stall_seconds
        if stalled_seconds > limit:
            raise SetupError(
                f"Nothing has been served for {limit} s: {refusal.problem}",
                "Fix that, then run the same command to resume.",
            )
        if stalled_seconds > 1 and now() - self._warned_at > WARNING_INTERVAL_SECONDS:
            self._warned_at = now()
            log.warning("Waiting, for up to %d s: %s", limit - stalled_seconds, refusal.problem)


def _outcome(status: int, content: bytes, request_id: str) -> Outcome:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        text = content[:2000].decode(errors="replace")
        return Outcome(status, text, request_id, f"The reply ({status}) is not JSON.")
    # A gateway retries an aborted request itself, but `--url` may name an engine.
    if status == 200 and is_aborted(Dialect.OPENAI, content):
        return Outcome(502, body, request_id, "The engine aborted it.", worker_crashed=True)
    if status == 200:
        return Outcome(status, body, request_id)
    message = f"HTTP {status}"
    with suppress(LookupError, TypeError):
        message = str(body["error"]["message"])
    return Outcome(status, body, request_id, message)
