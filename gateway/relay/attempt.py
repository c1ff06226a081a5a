"""Sends a request to the worker that it has leased, and passes that worker's reply on."""

from urllib.parse import quote

from msgspec import Struct

from engines.cache import request_params
from engines.lifecycle.worker import Worker
from engines.text import printable
from engines.vllm.diagnosis import hint_for
from gateway.errors import ClientLeft, Requeued, TimedOut, UpstreamError, route_not_served
from gateway.fleet.registry import context_of
from gateway.http.headers import LEASE, REQUEUED, UNSERVED, Headers
from gateway.relay import engine_errors
from gateway.relay.answer import Answer
from gateway.relay.continuation.continuation import Continuation
from gateway.relay.failover import Failures
from gateway.relay.relay import Relay, RelayRequest
from gateway.relay.worker_reply import EngineError, WorkerReply, reply_on
from gateway.request.rewrite import Body
from gateway.request.tier_use import TierUse
from gateway.scheduler.leases import Lease
from gateway.usage.record import RequestRecord

_RANK_HEADER = b"x-data-parallel-rank"


class Attempt(Struct):
    _relay: Relay
    _request: RelayRequest
    _record: RequestRecord
    _answer: Answer
    _failures: Failures
    _continuation: Continuation | None
    lease: Lease
    worker: Worker
    reply: WorkerReply | None = None
    # The key must pay for this attempt's prompt, even if the reply is never finished.
    is_chargeable: bool = False

    async def run(self) -> None:
        """Return once the client has been answered.

        Raise UpstreamError if the worker failed, and ClientLeft or an Interruption if the request
        was stopped.
        """
        request, lease, client = self._request, self.lease, self._request.client
        headers = request.headers
        if (
            self.worker.ranks > 1
            and request.parsed.prompt.tokens
            and not client.header(_RANK_HEADER)
        ):
            headers = [*headers, (_RANK_HEADER, b"%d" % lease.rank.number)]
        if self.worker.is_remote:
            headers = [*headers, (LEASE, self._record.priority.encode())]
        reason = "response-id" if request.follows_response else lease.reason
        reason = "failover" if self._failures.causes else reason
        request.permit.begin_attempt(self.worker)
        self._record.note_attempt(self.worker.name, reason, lease.predicted_cached_tokens)
        self._relay.deadlines[client.interruptible] = lease.began + client.settings.request_timeout
        try:
            with client.interruptible:
                await self._deliver(headers)
        except (ClientLeft, TimedOut) as error:
            # The openai SDK hangs up at a stream's last event, which may be before the engine has
            # ended its reply. That client has its whole answer.
            if not self._answer.has_final_event:
                self._note_unfinished(is_abandoned=isinstance(error, ClientLeft))
                raise
            self._answer.end_events(b"")
        finally:
            del self._relay.deadlines[client.interruptible]
        self._note_finished()

    async def _deliver(self, headers: Headers) -> None:
        request, worker, use = self._request, self.worker, self._request.tier_use
        route, target, body, splice = request.route, request.target, request.body, None
        if request.parsed.is_private:
            model, takes_tags = self._record.model or "", use is not None and use.takes_tags
            privacy = self._relay.cache_privacy
            await privacy.require(worker, model=model, route=route.path, takes_tags=takes_tags)
        if continuation := self._continuation:
            route, splice = continuation.route, continuation.splice
            target, body = route.path, await continuation.body_for(worker.client)
        if use or request.output_cap:
            body = self._adapted(body)
        # After a failure, a pooled connection may be as stale as the one that has just failed.
        connection = await self._relay.upstreams[worker].send(
            route.method, target, headers, body.pieces(), may_reuse=not self._failures.causes
        )
        try:
            if worker.is_remote and (cause := connection.header(UNSERVED)):
                undelivered = UpstreamError(printable(cause.decode("latin-1")), delivered=False)
                raise Requeued if cause == REQUEUED else undelivered
            reply = self.reply = reply_on(connection, worker, route, self._answer, splice)
            self._label(reply.head)
            await reply.read_opening(request.claim)
            if request.parsed.prompt.tokens and (reply.refusal or self._failures.causes):
                self._compare_with_peers(reply)
            self._note_opening(reply)
            await reply.pass_on()
        finally:
            connection.close()

    def _adapted(self, body: Body) -> Body:
        """Add the fields that depend on the worker."""
        request, fields = self._request, dict[str, object]()
        use, cap, demand = request.tier_use, request.output_cap, request.parsed.demand
        if use and self.worker.has_kv_connector and (params := _tier_params(use, self.lease)):
            fields["kv_transfer_params"] = use.own_params | params
        if cap and demand and demand.output_limit is None:
            # The budget's cap may have been set before the model started and reported its context
            # length. vLLM refuses a limit above that length, so such a cap is dropped.
            context_tokens = context_of(self.worker, self._record.model or "")
            if context_tokens and cap >= context_tokens:
                fields[demand.limit_field] = None
        return body.adding(fields)

    def _label(self, head: Headers) -> None:
        request, worker, record = self._request, self.worker, self._record
        head.append((b"x-kvgate-worker", worker.name.encode()))
        head.append((b"x-kvgate-route", str(record.reason).encode()))
        if request.output_cap:
            head.append((b"x-kvgate-output-cap", b"%d" % request.output_cap))
        if request.is_batch_line and (model := record.model):
            # A batch checks this header, so that it never mixes answers from different weights.
            own_weights = worker.models.get(model, {}).get("weights")
            if weights := own_weights or self._relay.fleet.weights_of(model):
                head.append((b"x-kvgate-weights", quote(str(weights)).encode()))

    def _compare_with_peers(self, reply: WorkerReply) -> None:
        """Use this reply to judge whether earlier failures were the request's fault or a worker's.

        If this worker refuses the request, and has lately refused others that its peers then
        served, raise EngineError, so that a peer gets this one too.
        """
        outliers = self._relay.router.outliers
        for worker, outcomes, cause in self._failures.causes:
            if reply.refusal:
                outcomes.excuse()
            elif worker is not self.worker:
                outliers.blame(worker, outcomes, cause)
        if reply.refusal and not self._failures.causes:
            if outliers.doubts(self.lease, reply.status):
                raise EngineError(reply.refusal)
            self.lease.outcomes.note_error()

    def _note_opening(self, reply: WorkerReply) -> None:
        request, record, answer = self._request, self._record, self._answer
        if reply.status < 300:
            if not self._continuation:
                record.first_token = record.elapsed()
                answer.opening, self.is_chargeable = reply.opening, True
                request.permit.note_opening(self.worker, reply.opening)
            self._relay.router.note_first_output(self.lease)
            # A reply to /tokenize and the like does not show that the engine's core works.
            if request.parsed.prompt.tokens:
                self.worker.activity.outputs += 1
            if request.parsed.may_be_stored:
                self._relay.stored_responses.note_reply(request.key, self.worker, answer.opening)
        elif reply.status == 400 and (hint := hint_for(reply.opening)):
            # `kvgate connect` causes this 400 on purpose, so it is not reported to the operator.
            if not request.client.header(b"x-kvgate-probe"):
                record.hint = hint
            reply.head.append((b"x-kvgate-hint", hint.encode()))
        elif reply.status == 404 and engine_errors.is_missing_route(reply.opening):
            raise route_not_served(record.model, record.route, request.route.needs)

    def _note_finished(self) -> None:
        parsed, reply = self._request.parsed, self.reply
        if reply and parsed.prompt.tokens and not reply.refusal:
            self.lease.outcomes.note_success()
        if reply and reply.status == 200 and (usage := self._answer.meter.reported):
            self._record.note_usage(usage)
            # The scheduler learns from these counts, but a continued stream's cover two workers.
            if not self._continuation:
                self.lease.ticket.usage = usage
        else:
            self._request.permit.note_missing_counts(shows_output=parsed.streamed)

    def _note_unfinished(self, *, is_abandoned: bool) -> None:
        """Have the API key charged for a request whose client left, or that timed out."""
        self.is_chargeable = True
        self.worker.activity.abandoned_requests += is_abandoned
        shows_output = self._request.parsed.streamed and not self._answer.meter.has_fallen_silent
        self._request.permit.note_missing_counts(shows_output=shows_output)


def _tier_params(use: TierUse, lease: Lease) -> request_params.Params:
    """Return the `kv_transfer_params` that the leased worker's KV connector needs."""
    tier = lease.load.tiers.tier if lease.load.tiers else None
    if use.must_bypass or (tier and tier.is_bypassed):
        return request_params.bypass()
    params = use.tags | request_params.for_every_connector(use.own_params)
    if tier and tier.connector.has_plugin and (price := lease.recompute_price):
        params[request_params.PRICE_PARAM] = {
            # Convert from estimated tokens to real ones, which the cache server counts.
            "seconds_per_token": price.seconds_per_token / lease.load.estimates.ratio,
            "weight": price.weight,
            "wait_seconds": price.wait_seconds,
        }
    return params
