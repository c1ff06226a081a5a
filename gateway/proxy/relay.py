"""Handles one request: gets it a worker, relays the reply, and fails over if it can."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.types import Receive, Send

from engines.tasks import now
from engines.vllm.diagnosis import hint_for
from engines.workers.pool import WorkerPool
from engines.workers.worker import Worker, WorkerListener
from gateway.errors import (
    ClientLeft,
    LastWorkerLost,
    PoisonousRequest,
    ReplyTooSlow,
    RequestError,
    Unavailable,
    WorkerFailed,
)
from gateway.proxy.deadlines import Deadline, Deadlines
from gateway.proxy.record import RequestRecord
from gateway.proxy.response import WorkerResponse
from gateway.proxy.sse import Dialect
from gateway.proxy.upstream import Call, Headers, Upstream, UpstreamError
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.router import Router, worker_of
from gateway.routing.ticket import Interruption, Ticket
from gateway.routing.worker_load import Lease

log = logging.getLogger(__name__)

# A request that crashes engines must not be handed to all of them.
MAX_DELIVERIES = 2
# The error event that ends a broken stream waits this long for a client that is not reading.
TERMINAL_EVENT_SECONDS = 5

_DRAIN_TIMED_OUT = "The gateway is shutting down, and drain_timeout has passed."
_INTERRUPTION_CAUSES = {
    Interruption.REQUEUED: "it fell asleep",
    Interruption.WORKER_HUNG: "it hung",
    Interruption.TIMED_OUT: "it passed request_timeout",
    Interruption.SHUTTING_DOWN: "the gateway is shutting down",
}


@dataclass(slots=True, kw_only=True)
class RelayRequest:
    record: RequestRecord
    call: Call
    dialect: Dialect
    prompt: Fingerprint
    # Returns the workers that may serve the request now, or raises RequestError if there are none.
    candidates: Callable[[], tuple[Worker, ...]]
    timeout_seconds: float
    streamed: bool
    # This is None unless the user has set `heartbeat`.
    heartbeat_seconds: float | None
    may_continue_stream: bool
    session: str | None
    is_background: bool
    bypasses_tiers: bool
    # Adds `kv_transfer_params` to the HTTP request, if the chosen worker has a KV connector.
    adapt_call: Callable[[Call, Lease], Call] | None
    # If only one worker can serve the request, this is the reason that x-kvgate-route reports.
    route_reason: str | None
    # A callback that gets the worker and the first bytes of its reply, unless the engine failed.
    on_first_output: Callable[[Worker, bytes], None] | None


class Relay(WorkerListener):
    """Keeps a pool of connections to each worker, and relays requests over them."""

    def __init__(self, workers: WorkerPool, router: Router, deadlines: Deadlines) -> None:
        self.router = router
        self.deadlines = deadlines
        self.upstreams: dict[Worker, Upstream] = {}
        workers.subscribe(self)

    def worker_added(self, worker: Worker) -> None:
        self.upstreams[worker] = Upstream(worker.endpoint)

    def worker_removed(self, worker: Worker) -> None:
        self.upstreams.pop(worker).close()

    async def serve(self, request: RelayRequest, receive: Receive, send: Send) -> None:
        await _Exchange(self, request, send).run(receive)

    def close(self) -> None:
        for upstream in self.upstreams.values():
            upstream.close()


class _Exchange:
    """One request's attempts on workers, until the client has an answer or an error."""

    def __init__(self, relay: Relay, request: RelayRequest, send: Send) -> None:
        self._router = relay.router
        self._deadlines = relay.deadlines
        self._upstreams = relay.upstreams
        self._request = request
        self._send = send
        self._deadline: Deadline | None = None
        self._interruption: Interruption | None = None
        self._client_left = False

        self._unreachable: set[Worker] = set()
        self._delivered_to: list[Worker] = []
        self._failures: list[str] = []
        # An engine's own error reply is kept, and the client gets it if no other worker succeeds.
        self._engine_error: tuple[WorkerResponse, Headers] | None = None

    async def run(self, receive: Receive) -> None:
        router, request = self._router, self._request
        if router.redis_index:
            await router.recall(request.prompt, request.candidates())
        listener = asyncio.create_task(self._listen_for_disconnect(receive))
        try:
            while workers := self._workers_to_try():
                with router.submitted(self._ticket(workers)) as ticket:
                    lease = ticket.lease or await self._wait(ticket, workers)
                    if lease and await self._attempt(lease):
                        return
            await self._give_up()
        finally:
            listener.cancel()

    def _ticket(self, workers: tuple[Worker, ...]) -> Ticket:
        request = self._request
        return Ticket(
            request.prompt,
            workers,
            body_bytes=len(request.call.body),
            # A Responses API stream sends its first event before the prefill, so that event does
            # not mark the first token.
            shows_first_token=request.streamed and request.dialect is not Dialect.RESPONSES,
            session=request.session,
            key_name=request.record.key or "",
            is_background=request.is_background,
            bypasses_tiers=request.bypasses_tiers,
            interrupt=self._interrupt,
        )

    async def _listen_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._interrupt(Interruption.CLIENT_LEFT)

    def _interrupt(self, interruption: Interruption) -> None:
        if self._deadline and not self._deadline.expired:
            self._interruption = interruption
            self._deadline.expire()

    def _workers_to_try(self) -> tuple[Worker, ...]:
        if self._client_left:
            raise ClientLeft
        if not self._failures:
            return self._request.candidates()
        if len(self._delivered_to) == MAX_DELIVERIES:
            return ()
        try:
            candidates = self._request.candidates()
        except RequestError:
            return ()
        reachable = tuple(w for w in candidates if w.may_queue_for and w not in self._unreachable)
        untried = tuple(worker for worker in reachable if worker not in self._delivered_to)
        if untried or self._engine_error:
            return untried
        # A connection that closed without a reply may only have been stale, so with no other
        # worker left, the same one gets a second try.
        return reachable

    async def _wait(self, ticket: Ticket, workers: tuple[Worker, ...]) -> Lease | None:
        """Wait in the queue for a worker. Return None if the request must be routed afresh."""
        record = self._request.record
        needs_wake = not any(worker.accepts_requests for worker in workers)
        try:
            with self._deadlines.after(math.inf) as self._deadline:
                return await self._router.granted(ticket)
        except TimeoutError:
            if self._client_left:
                raise ClientLeft from None
            if self._interruption is Interruption.SHUTTING_DOWN:
                raise Unavailable(_DRAIN_TIMED_OUT) from None
            return ticket.lease
        finally:
            record.queue += now() - ticket.arrived
            if needs_wake:
                ready_at = worker_of(ticket.lease).status.ready_at if ticket.lease else None
                record.wake += max(0.0, (ready_at or now()) - ticket.arrived)
            self._deadline = None

    async def _attempt(self, lease: Lease) -> bool:
        """Send the request to the leased worker. Return whether the client has been answered."""
        worker, request = worker_of(lease), self._request
        response = interruption = None
        self._interruption = None
        request.record.note_attempt(worker.name, self._reason(lease), lease.predicted_cached_tokens)
        call = request.call
        if request.adapt_call and worker.has_kv_connector:
            call = request.adapt_call(call, lease)
        try:
            with self._deadlines.after(request.timeout_seconds) as self._deadline:
                connection = await self._upstreams[worker].send(
                    call, new_connection=bool(self._failures)
                )
                try:
                    response = WorkerResponse(connection, worker.activity)
                    await self._forward(lease, response)
                    return True
                finally:
                    connection.close()
        except UpstreamError as error:
            failure = error
        except TimeoutError:
            if self._client_left:
                worker.activity.abandoned_requests += 1
                raise ClientLeft from None
            interruption = self._interruption or Interruption.TIMED_OUT
            if interruption is Interruption.REQUEUED and not (response and response.has_begun):
                return False
            failure = UpstreamError(_INTERRUPTION_CAUSES[interruption])
        finally:
            self._deadline = None
        return await self._handle_failure(worker, response, failure, interruption)

    async def _forward(self, lease: Lease, response: WorkerResponse) -> None:
        """Pass the worker's reply on to the client. Raise UpstreamError if the engine failed."""
        worker, request = worker_of(lease), self._request
        record = request.record
        await response.read_opening()
        labels = [
            (b"x-kvgate-worker", worker.name.encode()),
            (b"x-kvgate-route", self._reason(lease).encode()),
        ]
        if response.is_engine_fault:
            if response.is_whole:
                self._engine_error = response, labels
                raise UpstreamError(f"it reported an error of its own (HTTP {response.status})")
        elif response.status < 300:
            record.first_token = record.elapsed()
            self._router.note_first_output(lease)
            # A reply to /tokenize and the like does not show that the engine's core works.
            if request.prompt.tokens:
                worker.activity.outputs += 1
            if request.on_first_output:
                request.on_first_output(worker, response.opening)
        elif response.status == 400 and (hint := hint_for(response.opening)):
            record.hint = hint
            labels.append((b"x-kvgate-hint", hint.encode()))
        await response.send(self._send, labels)
        if usage := response.usage:
            lease.ticket.usage = usage
            record.prompt_tokens = usage.prompt_tokens
            record.cached_tokens = usage.cached_tokens
            record.output_tokens = usage.output_tokens

    def _reason(self, lease: Lease) -> str:
        if self._failures:
            return "failover"
        return self._request.route_reason or lease.reason

    async def _handle_failure(
        self,
        worker: Worker,
        response: WorkerResponse | None,
        failure: UpstreamError,
        interruption: Interruption | None,
    ) -> bool:
        """Handle a worker's failure, and return False if the request should be retried.

        Return True if the reply had begun and is now ended. Raise if the request can't be retried.
        """
        log.warning("Request %s failed on %s: %s", self._request.record.id, worker.name, failure)
        worker.monitor.check_soon()
        final_error = self._error_without_retry(worker, interruption)
        if response and response.has_begun:
            mid_reply = WorkerFailed(f"Worker {worker.name} failed mid-reply: {failure}.")
            await self._end_broken_reply(response, final_error or mid_reply)
            return True
        if final_error:
            raise final_error
        self._failures.append(f"{worker.name}: {failure}")
        if failure.delivered:
            self._delivered_to.append(worker)
        else:
            self._unreachable.add(worker)
        return False

    def _error_without_retry(
        self, worker: Worker, interruption: Interruption | None
    ) -> RequestError | None:
        if interruption is Interruption.SHUTTING_DOWN:
            return Unavailable(_DRAIN_TIMED_OUT)
        if interruption is Interruption.TIMED_OUT:
            seconds = self._request.timeout_seconds
            return ReplyTooSlow(f"Worker {worker.name} took over {seconds:g} s (request_timeout).")
        return None

    async def _end_broken_reply(self, response: WorkerResponse, error: RequestError) -> None:
        self._request.record.error = error.code
        event = response.terminal_event(self._request.dialect, error)
        # If the reply is left unfinished, the server cuts the connection, which tells the client.
        if event is None:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(TERMINAL_EVENT_SECONDS):
                await self._send({"type": "http.response.body", "body": event})

    async def _give_up(self) -> None:
        is_exhausted = len(self._delivered_to) == MAX_DELIVERIES
        if self._engine_error:
            response, labels = self._engine_error
            # vLLM answers 500 when its core dies. If this request was the cause, the SDKs' own
            # retries would kill the remaining workers.
            if is_exhausted and response.status == 500:
                labels = [*labels, (b"x-should-retry", b"false")]
            await response.send(self._send, labels)
            return
        failures = "; ".join(self._failures)
        if is_exhausted and len(set(self._delivered_to)) > 1:
            raise PoisonousRequest(
                f"Two workers failed while running this request, which may be the cause, so it "
                f"was not sent to a third ({failures})."
            )
        if is_exhausted:
            raise WorkerFailed(f"The worker failed twice on this request ({failures}).")
        error = LastWorkerLost if self._delivered_to else Unavailable
        raise error(f"No worker could take the request ({failures}).")
