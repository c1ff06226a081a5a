"""Sees one request through: lease a worker, relay, and try another if it fails early."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.types import Receive, Send

from engines.tasks import now
from engines.vllm.diagnosis import hint_for
from engines.workers.worker import Worker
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
from gateway.routing.router import SENT_BACK, Router
from gateway.routing.ticket import Ticket
from gateway.routing.worker_load import Lease

log = logging.getLogger(__name__)

MAX_DELIVERIES = 2  # a request that kills engines must not be handed to all of them
TERMINAL_EVENT_SECONDS = 5
SHUTTING_DOWN = "the gateway is shutting down"
_DRAINED = "The gateway is shutting down, and drain_timeout has passed."
_CLIENT_LEFT = "the client left"
_TOO_SLOW = "it passed request_timeout"


@dataclass(slots=True)
class RelayRequest:
    record: RequestRecord
    call: Call
    dialect: Dialect
    prompt: Fingerprint
    candidates: Callable[[], tuple[Worker, ...]]  # raises if none of them can be waited for
    streamed: bool = False
    session: str | None = None
    is_background: bool = False
    reason: str | None = None  # in place of the router's, when there is no choice to make
    on_output: Callable[[Worker, bytes], None] | None = None


class Relay:
    reply_seconds: float

    def __init__(self, router: Router) -> None:
        self.router = router
        self.deadlines = Deadlines()
        self.upstreams: dict[Worker, Upstream] = {}

    def add(self, worker: Worker) -> None:
        self.upstreams[worker] = Upstream(worker.endpoint)

    def remove(self, worker: Worker) -> None:
        self.upstreams.pop(worker).close()

    async def serve(self, job: RelayRequest, receive: Receive, send: Send) -> None:
        await _Exchange(self, job, send).run(receive)

    def close(self) -> None:
        for upstream in self.upstreams.values():
            upstream.close()


class _Exchange:
    def __init__(self, relay: Relay, job: RelayRequest, send: Send) -> None:
        self._relay = relay
        self._job = job
        self._send = send
        self._deadline: Deadline | None = None
        self._interrupted: str | None = None
        self._client_left = False

        self._unreachable: set[Worker] = set()
        self._delivered_to: list[Worker] = []
        self._failures: list[str] = []
        self._engine_error: tuple[WorkerResponse, Headers] | None = None

    async def run(self, receive: Receive) -> None:
        router, job = self._relay.router, self._job
        if router.shared:
            await router.recall(job.prompt, job.candidates())
        listener = asyncio.create_task(self._listen_for_disconnect(receive))
        # A Responses stream opens before the engine has computed anything.
        timed = job.streamed and job.dialect is not Dialect.RESPONSES
        try:
            while workers := self._worth_trying():
                size, owner = len(job.call.body), job.record.key or ""
                ticket = Ticket(
                    job.prompt, workers, size, timed, job.session, self._interrupt, owner
                )
                ticket.is_background = job.is_background
                with router.submitted(ticket):
                    lease = ticket.lease or await self._wait(ticket)
                    if lease and await self._attempt(lease):
                        return
            await self._give_up()
        finally:
            listener.cancel()

    async def _listen_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._interrupt(_CLIENT_LEFT)

    def _interrupt(self, why: str) -> None:
        if self._deadline and not self._deadline.expired:
            self._interrupted = why
            self._deadline.expire()

    def _worth_trying(self) -> tuple[Worker, ...]:
        if self._client_left:
            raise ClientLeft
        if not self._failures:
            return self._job.candidates()
        if len(self._delivered_to) == MAX_DELIVERIES:
            return ()
        try:
            reachable = [
                w for w in self._job.candidates() if w.may_queue_for and w not in self._unreachable
            ]
        except RequestError:
            return ()
        others = [worker for worker in reachable if worker not in self._delivered_to]
        # With no other, the same one: a silent close may only have been a stale connection.
        return tuple(others or ([] if self._engine_error else reachable))

    async def _wait(self, ticket: Ticket) -> Lease | None:
        record, none_open = (
            self._job.record,
            not any(worker.accepts_requests for worker in ticket.workers),
        )
        try:
            with self._relay.deadlines.after(math.inf) as self._deadline:
                return await self._relay.router.granted(ticket)
        except TimeoutError:
            if self._client_left:
                raise ClientLeft from None
            if self._interrupted == SHUTTING_DOWN:
                raise Unavailable(_DRAINED) from None
            return ticket.lease
        finally:
            record.queue += now() - ticket.arrived
            if none_open:
                woken = ticket.lease.worker.up_since if ticket.lease else None
                record.wake += max(0.0, (woken or now()) - ticket.arrived)
            self._deadline = None

    async def _attempt(self, lease: Lease) -> bool:
        """Return whether the client has been answered."""
        worker, delivery = lease.worker, None
        self._interrupted, record = None, self._job.record
        record.worker, record.reason, record.sent = (
            worker.name,
            self._reason(lease),
            record.elapsed(),
        )
        record.predicted_cached_tokens, record.attempts = (
            lease.predicted_tokens,
            record.attempts + 1,
        )
        try:
            with self._relay.deadlines.after(self._relay.reply_seconds) as self._deadline:
                reply = await self._relay.upstreams[worker].send(
                    self._job.call, new_connection=bool(self._failures)
                )
                try:
                    delivery = WorkerResponse(reply, worker.activity)
                    return await self._deliver(lease, delivery)
                finally:
                    reply.close()
        except UpstreamError as error:
            failure = error
        except TimeoutError:
            if self._client_left:
                worker.activity.abandoned += 1
                raise ClientLeft from None
            if self._interrupted == SENT_BACK and not (delivery and delivery.begun):
                return False
            failure = UpstreamError(self._interrupted or _TOO_SLOW)
        finally:
            self._deadline = None
        return await self._recover(lease, delivery, failure)

    async def _deliver(self, lease: Lease, delivery: WorkerResponse) -> bool:
        record = self._job.record

        def on_output(opening: bytes) -> None:
            record.first_token = record.elapsed()
            self._relay.router.confirm(lease)
            lease.worker.activity.output += bool(self._job.prompt.tokens)
            if self._job.on_output:
                self._job.on_output(lease.worker, opening)

        await delivery.open(on_output)
        labels = [
            (b"x-kvgate-worker", lease.worker.name.encode()),
            (b"x-kvgate-route", self._reason(lease).encode()),
        ]
        if delivery.blames_engine and delivery.is_whole:
            self._engine_error = delivery, labels
            raise UpstreamError(f"it reported an error of its own (HTTP {delivery.status})")
        if delivery.status == 400 and (hint := hint_for(delivery.opening)):
            record.hint = hint
            labels.append((b"x-kvgate-hint", hint.encode()))
        await delivery.send(self._send, labels)
        if usage := delivery.usage:
            lease.ticket.usage = usage
            record.prompt_tokens, record.cached_tokens = usage.prompt_tokens, usage.cached_tokens
            record.output_tokens = usage.output_tokens
        return True

    def _reason(self, lease: Lease) -> str:
        return "failover" if self._failures else self._job.reason or lease.reason

    async def _recover(
        self, lease: Lease, delivery: WorkerResponse | None, why: UpstreamError
    ) -> bool:
        worker = lease.worker
        log.warning("Request %s failed on %s: %s", self._job.record.id, worker.name, why)
        worker.monitor.check_soon()
        final = self._final_error(worker, why)
        if delivery and delivery.begun:
            error = final or WorkerFailed(f"Worker {worker.name} failed mid-reply: {why}.")
            self._job.record.error = error.code
            await self._end_broken_reply(delivery, error)
            return True
        if final:
            raise final
        self._failures.append(f"{worker.name}: {why}")
        if why.delivered:
            self._delivered_to.append(worker)
        else:
            self._unreachable.add(worker)
        return False

    def _final_error(self, worker: Worker, why: UpstreamError) -> RequestError | None:
        """Some failures are no reason to try again."""
        if str(why) == SHUTTING_DOWN:
            return Unavailable(_DRAINED)
        if str(why) == _TOO_SLOW:
            seconds = self._relay.reply_seconds
            return ReplyTooSlow(f"Worker {worker.name} took over {seconds:g} s (request_timeout).")
        return None

    async def _end_broken_reply(self, delivery: WorkerResponse, error: RequestError) -> None:
        # Returning with the reply unfinished makes the server cut the connection.
        if (words := delivery.terminal_event(self._job.dialect, error)) is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(TERMINAL_EVENT_SECONDS):
                    await self._send({"type": "http.response.body", "body": words})

    async def _give_up(self) -> None:
        exhausted = len(self._delivered_to) == MAX_DELIVERIES
        if self._engine_error:
            delivery, labels = self._engine_error
            if exhausted and delivery.status == 500:  # as a dying core does: see PoisonousRequest
                labels = [*labels, (b"x-should-retry", b"false")]
            await delivery.send(self._send, labels)
            return
        failures = "; ".join(self._failures)
        if exhausted and len(set(self._delivered_to)) > 1:
            raise PoisonousRequest(
                f"Two workers failed while running this request, which may be the cause, so it "
                f"was not sent to a third ({failures})."
            )
        if exhausted:
            raise WorkerFailed(f"The worker failed twice on this request ({failures}).")
        kind = LastWorkerLost if self._delivered_to else Unavailable
        raise kind(f"No worker could take the request ({failures}).")
