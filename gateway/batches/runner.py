"""Sends a job's requests to a gateway, many at once, and retries after temporary failures."""

import asyncio
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from urllib.parse import unquote

import httpx2
import msgspec

from engines.errors import SetupError
from engines.tasks import cancel, now
from engines.transport import Transport
from gateway.batches.output_format import CUT_SHORT, Result
from gateway.batches.records import Obstacle
from gateway.batches.results import Results
from gateway.batches.spool import Spool, SpooledRequest
from gateway.errors import BudgetSpent, OverQuota, Unavailable, UnknownModel
from gateway.http.gateway_client import GatewayClient
from gateway.relay.engine_errors import says_aborted
from gateway.request import relayed_routes

log = logging.getLogger(__name__)

CONCURRENCY_PER_WORKER = 256
# While requests are in flight, a job waits at least this long for a result, because they may
# just be in the gateway's queue.
STALL_SECONDS = 600
WARNING_INTERVAL_SECONDS = 60
# At most this many requests are put off for a retry after worker crashes. Any more count as failed.
MAX_DEFERRED = 4096
# After a crash, wait this long for the gateway to stop sending to the dead engine. If the gateway
# itself died, the batch's process exits during the wait, and so records no false failure.
CRASH_PAUSE_SECONDS = 1
# Retry-After is capped at these times, because an admin may raise the limit before it runs out.
RETRY_SECONDS = 10
RATE_LIMIT_RETRY_SECONDS = 60
UNREACHABLE = "no_reply"

_TIMEOUT = httpx2.Timeout(2 * 3600, connect=10)
# vLLM closes a connection that is idle for 5 s, and a request that is sent just then is lost.
_LIMITS = httpx2.Limits(keepalive_expiry=3)


class Stalled(SetupError):
    def __init__(self, obstacle: Obstacle, seconds: float = 0) -> None:
        cause = f"Nothing has been served for {seconds:.0f} s: {obstacle.message}"
        super().__init__(cause, "Fix that, then run the same command to resume.")
        self.obstacle = obstacle


class KeyRefused(SetupError):
    """The gateway answered the job's API key with 401 or 403."""


@dataclass
class Runner:
    """Sends each request that has no result yet, and records its result."""

    spool: Spool
    results: Results
    gateway: GatewayClient
    _: KW_ONLY
    default_model: str | None
    # For each error code, how long the job goes on retrying while all its requests are refused.
    patience_seconds: Mapping[str, float]
    usual_patience_seconds: float
    on_result: Callable[[], None] = lambda: None
    _in_flight: int = 0
    _deferred: int = 0
    _answered_at: float = 0.0
    _warned_at: float = -math.inf

    def __post_init__(self) -> None:
        self._tls = self.gateway.tls()

    async def run(self, concurrency: int) -> None:
        """Send the requests in up to three rounds, with fewer in flight each time.

        A worker's crash fails all of its requests, whichever one caused the crash. Those requests
        are deferred to the next round. The last round sends one at a time, so only a request that
        crashes a worker by itself is recorded as failed.
        """
        rounds = (concurrency, MAX_DEFERRED), (math.isqrt(concurrency), MAX_DEFERRED), (1, 0)
        for senders, max_deferred in rounds:
            if self._deferred:
                log.warning("Retrying %d request(s) whose worker failed", self._deferred)
            self._deferred = 0
            left = (each for each in self.spool.in_order() if not self.results.done[each.number])
            count = min(senders, self.results.left)
            tasks = [asyncio.create_task(self._send_each(left, max_deferred)) for _ in range(count)]
            try:
                await asyncio.gather(*tasks)
            finally:
                await cancel(tasks)

    async def _send_each(self, requests: Iterator[SpooledRequest], max_deferred: int) -> None:
        # httpx2 scans its whole pool for each request, so each sender has a pool of its own.
        async with httpx2.AsyncClient(
            transport=Transport(self._tls, limits=_LIMITS, uds=self.gateway.socket),
            headers={"x-kvgate-batch": "1", **self.gateway.headers},
            timeout=_TIMEOUT,
            follow_redirects=True,
        ) as http:
            for request in requests:
                started_at = now()
                while isinstance(result := await self._send(http, request), Obstacle):
                    await self._wait_out(result, now() - max(started_at, self._answered_at))
                self._answered_at = now()
                if result.worker_crashed:
                    await asyncio.sleep(CRASH_PAUSE_SECONDS)
                if result.worker_crashed and self._deferred < max_deferred:
                    self._deferred += 1
                else:
                    self.results.add(request, result)
                    self.on_result()

    async def _send(self, http: httpx2.AsyncClient, request: SpooledRequest) -> Result | Obstacle:
        body = request.body
        if self.default_model and not request.model:
            body = f'{{"model":{json.dumps(self.default_model)},'.encode() + body[1:]
        self._in_flight += 1
        try:
            reply = await http.post(self.gateway.url + request.url, content=body)
            return _judge(request, reply.status_code, reply.headers, reply.content)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            return Obstacle(UNREACHABLE, f"Can't connect to {self.gateway.url}: {error}", 1)
        except httpx2.HTTPError as error:
            problem = f"No reply came ({type(error).__name__})."
            return Result(0, problem=problem, worker_crashed=True)
        finally:
            self._in_flight -= 1

    async def _wait_out(self, obstacle: Obstacle, stalled_seconds: float) -> None:
        patience = self.patience_seconds.get(obstacle.code, self.usual_patience_seconds)
        if stalled_seconds >= max(patience, STALL_SECONDS if self._in_flight else 0):
            raise Stalled(obstacle, stalled_seconds)
        if stalled_seconds > 1 and now() - self._warned_at > WARNING_INTERVAL_SECONDS:
            self._warned_at = now()
            log.warning("Waiting: %s", obstacle.message)
        longest = RATE_LIMIT_RETRY_SECONDS if obstacle.code == OverQuota.code else RETRY_SECONDS
        await asyncio.sleep(min(longest, obstacle.retry_seconds))


def _judge(
    request: SpooledRequest, status: int, headers: Mapping[str, str], content: bytes
) -> Result | Obstacle:
    """Return the result to record, or an Obstacle if the request should be retried, as on a 429."""
    result = _parse(status, content)._replace(request_id=headers.get("x-request-id", ""))
    if status in (401, 403):
        raise KeyRefused(str(result.problem), "Set KVGATE_API_KEY.")
    if status in (500, 502) or headers.get("x-kvgate-delivered"):
        return result._replace(worker_crashed=True)
    if code := _temporary_cause(status, result.body):
        seconds = headers.get("retry-after", "")
        return Obstacle(code, str(result.problem), int(seconds) if seconds.isdecimal() else 1)
    if result.problem is not None:
        return result
    # vLLM answers an aborted request with 200. kvgate retries those, but `--url` may be a vLLM.
    match = relayed_routes.find(request.url, "POST")
    is_cancelled = isinstance(result.body, dict) and result.body.get("status") == "cancelled"
    if is_cancelled or (match and says_aborted(match.route.dialect, content)):
        return result._replace(status=502, problem="The engine aborted it.", worker_crashed=True)
    result = result._replace(weights=unquote(headers.get("x-kvgate-weights", "")))
    if (cap := headers.get("x-kvgate-output-cap")) and CUT_SHORT.search(content):
        problem = f"The key's budget cut the answer short at {cap} tokens."
        return result._replace(problem=problem, code=BudgetSpent.code)
    return result


def _parse(status: int, content: bytes) -> Result:
    try:
        body = msgspec.json.decode(content)
    except (ValueError, RecursionError):
        text = content[:2000].decode(errors="replace")
        return Result(status, text, problem=f"The reply ({status}) is not JSON.")
    match status, body:
        case 200, _:
            return Result(status, body)
        case _, {"error": {"message": message}}:
            return Result(status, body, problem=str(message))
    return Result(status, body, problem=f"HTTP {status}")


def _temporary_cause(status: int, body: object) -> str | None:
    match status, body:
        case 429, {"error": {"code": BudgetSpent.code}}:
            return BudgetSpent.code
        # The model was served when the job began, so wait for it to come back. The first pattern is
        # kvgate's error, and the second is vLLM's.
        case 404, {
            "error": {"code": UnknownModel.code} | {"type": "NotFoundError", "param": "model"}
        }:
            return UnknownModel.code
    return {429: OverQuota.code, 503: Unavailable.code}.get(status)
