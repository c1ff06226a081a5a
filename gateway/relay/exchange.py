"""Gets a request a worker, and another if that one fails, until the client has an answer."""

import logging
import math

from msgspec import Struct

from engines.lifecycle.worker import Worker
from engines.tasks import now
from gateway.errors import (
    ClientLeft,
    Interruption,
    ReplyTooSlow,
    Requeued,
    ShuttingDown,
    TimedOut,
    Unavailable,
    UpstreamError,
    WorkerFailed,
    WorkerHung,
)
from gateway.http.sse import Dialect
from gateway.priority import Priority
from gateway.relay.answer import Answer
from gateway.relay.attempt import Attempt
from gateway.relay.continuation.continuation import Continuation
from gateway.relay.continuation.splice import CannotContinue
from gateway.relay.failover import Failures
from gateway.relay.prompt_count import count_prompt
from gateway.relay.relay import Relay, RelayRequest
from gateway.relay.worker_reply import EngineError, WorkerReply
from gateway.scheduler.leases import Lease, Ticket
from gateway.scheduler.router import worker_of
from gateway.usage.record import RequestRecord

log = logging.getLogger(__name__)


class Exchange(Struct):
    _relay: Relay
    _request: RelayRequest
    _record: RequestRecord
    _answer: Answer
    _failures: Failures
    _continuation: Continuation | None = None
    # This is the last attempt that the key must pay for, even if no reply gave its token counts.
    _charged: Attempt | None = None
    # If no other worker succeeds, the client gets this error reply of an engine's.
    _error_reply: WorkerReply | None = None

    @classmethod
    def of(cls, relay: Relay, request: RelayRequest, answer: Answer) -> "Exchange":
        failures = Failures(request.destination, relay.health_checks)
        return cls(relay, request, request.permit.record, answer, failures)

    async def run(self) -> None:
        """Answer the client, or raise RequestError or ClientLeft."""
        router, request, prompt_tokens = self._relay.router, self._request, None
        try:
            if router.redis_index:
                await router.recall(request.parsed.prompt, request.destination.candidates())
            workers = request.destination.candidates()
            while workers:
                ticket = self._ticket(workers)
                try:
                    router.submit(ticket)
                    lease = ticket.lease or await self._wait(ticket, workers)
                    if lease and await self._try(lease):
                        return
                finally:
                    router.withdraw(ticket)
                with request.client.interruptible:
                    workers = await self._workers_for_retry()
            await self._give_up()
        except ShuttingDown:
            cause = "The gateway is shutting down, and drain_timeout has passed."
            raise Unavailable(cause) from None
        except ClientLeft:
            if self._charged and not self._answer.meter.reported:
                engine = self._charged.worker.client
                prompt_tokens = await count_prompt(request, engine, self._relay.parse_queue)
            raise
        finally:
            if self._record.prompt_tokens is None:
                self._estimate_usage(prompt_tokens)

    def _ticket(self, workers: tuple[Worker, ...]) -> Ticket:
        request, parsed = self._request, self._request.parsed
        return Ticket(
            parsed.prompt,
            workers,
            # The first event of a Responses stream comes before the prefill.
            shows_first_token=parsed.streamed and request.route.dialect is not Dialect.RESPONSES,
            session=parsed.session,
            key_name=request.key.account,
            priority=self._record.priority,
            bypasses_tiers=request.tier_use is not None and request.tier_use.must_bypass,
            interrupt=request.client.interruptible.interrupt,
            candidates=self._failures.untried,
        )

    async def _wait(self, ticket: Ticket, workers: tuple[Worker, ...]) -> Lease | None:
        """Wait in the queue for a worker. Return None if the request must be routed afresh."""
        needs_wake = not any(worker.accepts_requests for worker in workers)
        try:
            with self._request.client.interruptible:
                return await self._relay.router.granted(ticket)
        except (Requeued, WorkerHung):
            return ticket.lease
        finally:
            self._record.queue += now() - ticket.arrived
            if needs_wake:
                ready_at = worker_of(ticket.lease).status.ready_at if ticket.lease else None
                self._record.wake += max(0.0, (ready_at or now()) - ticket.arrived)

    async def _try(self, lease: Lease) -> bool:
        """Make an attempt on the leased worker. Return whether the client has been answered."""
        request, answer = self._request, self._answer
        attempt = Attempt(
            self._relay,
            request,
            self._record,
            answer,
            self._failures,
            self._continuation,
            lease,
            worker_of(lease),
        )
        try:
            await attempt.run()
            return True
        except UpstreamError as failure:
            lease.outcomes.note_error()
            is_reported = isinstance(failure, EngineError)
            self._note_failure(lease, str(failure), failure.delivered)
            if not failure.delivered or (is_reported and not self._answer.has_output):
                self._failures.rule_out(attempt.worker)
            # An error is kept for the client, unless it is a continuation's, which may use another
            # API.
            if is_reported and not self._continuation:
                self._error_reply = attempt.reply
        except Interruption as interruption:
            if self._answer.has_output or not isinstance(interruption, Requeued):
                self._note_failure(lease, interruption.cause)
            if isinstance(interruption, ShuttingDown):
                raise
            if isinstance(interruption, TimedOut):
                name, seconds = attempt.worker.name, request.client.settings.request_timeout
                cause = f"Worker {name} took over {seconds:g} s (request_timeout)."
                raise ReplyTooSlow(cause) from None
        finally:
            if attempt.is_chargeable:
                self._charged = attempt
        return False

    def _note_failure(self, lease: Lease, cause: str, delivered: bool = True) -> None:
        worker = worker_of(lease)
        log.warning("Request %s failed on %s: %s", self._record.id, worker.name, cause)
        worker.monitor.check_soon()
        self._failures.add(worker, lease.outcomes, cause, delivered=delivered)

    async def _workers_for_retry(self) -> tuple[Worker, ...]:
        """Return the workers to which the request may go next, or none if it has failed."""
        failures, is_mid_stream = self._failures, self._answer.has_output
        if not failures.causes:
            return self._request.destination.candidates()
        if failures.is_exhausted or (is_mid_stream and not await self._can_continue()):
            return ()
        workers = await failures.next_workers(is_mid_stream=is_mid_stream)
        workers = self._relay.router.outliers.without_failing(workers)
        if self._record.priority is Priority.BACKGROUND and not self._request.parsed.streamed:
            # Do not wait for a restart. A batch does its own retries, which single out a request
            # that crashes engines.
            return tuple(worker for worker in workers if worker.is_available)
        return workers

    async def _can_continue(self) -> bool:
        """Prepare another worker's request for the rest of the stream, if there can be one."""
        answer, queue = self._answer, self._relay.parse_queue
        if not (answer.transcript and answer.takes_events) or answer.has_final_event:
            return False
        if not self._continuation:
            try:
                self._continuation = await Continuation.of(self._request, answer.transcript, queue)
            except CannotContinue as reason:
                log.warning("Request %s can't be continued: %s", self._record.id, reason)
        return self._continuation is not None

    async def _give_up(self) -> None:
        if reply := self._error_reply:
            # vLLM answers 500 when its core dies. If this request was the cause, the SDKs' own
            # retries would kill the remaining workers.
            if self._failures.is_exhausted and reply.status == 500:
                reply.head.append((b"x-should-retry", b"false"))
            if self._answer.client.status is not None:
                self._record.error = WorkerFailed.code
            await reply.pass_on()
        elif self._answer.has_output:
            raise WorkerFailed(f"A worker failed mid-reply ({self._failures}).")
        else:
            raise self._failures.error()

    def _estimate_usage(self, prompt_tokens: int | None) -> None:
        """Fill in the counts of an answer that ended without its own."""
        if self._charged and (guess := self._request.parsed.prompt.tokens):
            guess = math.ceil(guess * self._charged.lease.load.estimates.ratio)
            self._record.note_usage(self._answer.meter.estimate(prompt_tokens or guess))
            self._record.tokens_estimated = True
