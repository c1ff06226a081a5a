"""Holds the parts that all relayed requests share, and describes a request that is ready to go."""

import asyncio

from msgspec import Struct

from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker, WorkerListener
from gateway.access.cache_privacy import CachePrivacy
from gateway.access.gate import Permit
from gateway.access.responses import ResponseFinder
from gateway.config.keys import NamedKey
from gateway.errors import TimedOut
from gateway.fleet.registry import Fleet
from gateway.http.budget import MemoryClaim
from gateway.http.downstream import Downstream, Interruptible
from gateway.http.headers import Headers
from gateway.http.upstream import Upstream
from gateway.relay.failover import Destination, HealthChecks
from gateway.request.parse import ParsedRequest
from gateway.request.parse_queue import ParseQueue
from gateway.request.relayed_routes import Route
from gateway.request.rewrite import Body
from gateway.request.tier_use import TierUse
from gateway.scheduler.router import Router

_DEADLINE_CHECK_SECONDS = 0.25


class RelayRequest(Struct, frozen=True):
    """A request that has been admitted and parsed, and now needs a worker."""

    client: Downstream
    key: NamedKey
    permit: Permit
    claim: MemoryClaim
    route: Route
    parsed: ParsedRequest
    destination: Destination
    # The request must go to the one worker that has a stored response.
    follows_response: bool
    # This is the path, with any query string.
    target: str
    headers: Headers
    body: Body
    # This is None unless the model has a KV connector.
    tier_use: TierUse | None
    # This is the `max_tokens` that the key's remaining budget has imposed, if any.
    output_cap: int | None
    is_batch_line: bool


class Relay(WorkerListener):
    """Keeps a pool of connections to each worker, beside the other parts that requests use."""

    def __init__(
        self,
        workers: WorkerPool,
        router: Router,
        fleet: Fleet,
        parse_queue: ParseQueue,
        stored_responses: ResponseFinder,
    ) -> None:
        self.router = router
        self.fleet = fleet
        self.parse_queue = parse_queue
        self.stored_responses = stored_responses
        self.cache_privacy = CachePrivacy()
        self.health_checks = HealthChecks()
        self.upstreams: dict[Worker, Upstream] = {}
        # Each running attempt is interrupted at its deadline, by one timer that they all share.
        # An `asyncio.timeout` for each would add 5% to the CPU time of a small request.
        self.deadlines: dict[Interruptible, float] = {}
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(0, self._interrupt_overdue)
        workers.subscribe(self)
        workers.subscribe(self.health_checks)

    def worker_added(self, worker: Worker) -> None:
        self.upstreams[worker] = Upstream(worker.endpoint)

    def worker_removed(self, worker: Worker) -> None:
        self.upstreams.pop(worker).close()

    def close(self) -> None:
        self._timer.cancel()
        for upstream in self.upstreams.values():
            upstream.close()

    def _interrupt_overdue(self) -> None:
        time = self._loop.time()
        for attempt, deadline in self.deadlines.items():
            if deadline <= time:
                attempt.interrupt(TimedOut)
        self._timer = self._loop.call_later(_DEADLINE_CHECK_SECONDS, self._interrupt_overdue)
