"""Handles the relayed routes: admits a request, reads and parses it, and hands it to the relay.

These requests do not go through FastAPI, whose routing would cost more than all of this.
"""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from msgspec import Struct
from starlette.datastructures import QueryParams

from engines.lifecycle.worker import Worker
from gateway.access import people
from gateway.access.gate import Permit
from gateway.config.keys import NamedKey
from gateway.errors import BadRequest, RequestError, Unavailable, WrongMethod
from gateway.fleet.registry import Fleet
from gateway.http import headers
from gateway.http.budget import MemoryClaim
from gateway.http.downstream import Downstream
from gateway.http.headers import Headers
from gateway.priority import LEVELS, Priority, Sender
from gateway.relay.answer import Answer, Transcript
from gateway.relay.continuation.continuation import APIS
from gateway.relay.exchange import Exchange
from gateway.relay.failover import Destination
from gateway.relay.meter import Meter
from gateway.relay.relay import RelayRequest
from gateway.request.fingerprint import Fingerprint
from gateway.request.media_fetch import MediaFetch
from gateway.request.parse import (
    HiddenCounts,
    ParsedRequest,
    ParseRules,
    parse_form_request,
    parse_json_request,
)
from gateway.request.relayed_routes import DELETE_RESPONSE, Route, RouteMatch
from gateway.request.rewrite import Body, Replacement, as_members
from gateway.request.tier_use import TierUse
from gateway.routing_logic import RoutingLogic
from gateway.runtime.service import Service
from gateway.usage.record import RequestRecord

# Each `Replacement` in a body takes about this much memory, in addition to its text.
REPLACEMENT_BYTES = 400
_NO_PROMPT = ParsedRequest(None, Fingerprint())
_has_kv_connector = attrgetter("has_kv_connector")


class ModelWorkers(Struct, frozen=True):
    """Routes a request to any worker of its model, unless it refers to a stored response."""

    fleet: Fleet
    model: str

    def candidates(self) -> tuple[Worker, ...]:
        return self.fleet.candidates(self.model)


async def serve(
    service: Service,
    match: RouteMatch,
    client: Downstream,
    record: RequestRecord,
    current_key: Callable[[], NamedKey],
) -> None:
    scope = client.scope
    if scope["method"] != match.route.method:
        raise WrongMethod(f"{match.route.path} takes {match.route.method}.")
    key: NamedKey = scope["key"]
    record.priority = _priority_of(key, client)
    client.sender = Sender(key.name, record.priority is Priority.BACKGROUND)
    with service.gate.admit(record, key, current_key) as permit:
        if (key.max_concurrent or key.requests_per_minute) and not key.per_user:
            with client.reading_ahead(), client.interruptible:
                await permit.take_slots(is_follow_up=bool(match.response_id))
            key = scope["key"] = permit.key()
        try:
            with client.new_claim() as claim:
                await Inference(service, *match, client, key, record, permit, claim).run()
        finally:
            permit.charge()
        # The worker and the body's memory are released by now. While a slow client reads the rest,
        # the request still counts against its key's limits, and a drain waits for it.
        await client.flush()


class Inference(Struct):
    """Takes one admitted request from its body to its answer."""

    _service: Service
    _route: Route
    _response_id: str | None
    _client: Downstream
    _key: NamedKey
    _record: RequestRecord
    _permit: Permit
    _claim: MemoryClaim

    async def run(self) -> None:
        client, service, record = self._client, self._service, self._record
        is_deletion = self._route is DELETE_RESPONSE
        raw = b"" if is_deletion else await client.read_body(self._claim)
        if self._key.per_user:
            await self._admit_person(raw)
        if is_deletion:
            return await self._delete_response()
        request = await self._prepare(raw)
        answer = _new_answer(request)
        try:
            try:
                await Exchange.of(service.relay, request, answer).run()
            except Unavailable:
                if answer.has_output or not record.model or service.fleet.serving(record.model):
                    raise
                # A reload removed the model while the request waited. If the client named an
                # alias, that may now stand for another model.
                await Exchange.of(service.relay, await self._prepare(raw), answer).run()
        except RequestError as error:
            if client.status is None:
                raise
            record.error = error.code
            # No variable holds the error's copy: the reference cycle would keep the body in memory.
            dialect, is_admin = self._route.dialect, self._key.role == "admin"
            answer.end_with_error(dialect, error if is_admin else error.without_details())
        finally:
            answer.stop_heartbeats()

    async def _admit_person(self, raw: bytes) -> None:
        """Apply the rate limits of a `per_user` key. The person's name may be in the body."""
        client, parse = self._client, self._service.parse_queue.parse
        with client.interruptible:
            user = people.user_in_headers(client)
            if not user and raw and not self._route.multipart:
                user = await parse(people.user_in_body, raw, client.sender)
            if user:
                self._key = client.scope["key"] = self._permit.act_for(user)
            if client.header(people.TASK_HEADER) == people.TITLE_TASK:
                await asyncio.sleep(people.TITLE_DELAY_SECONDS)
                self._record.queue += people.TITLE_DELAY_SECONDS
            await self._permit.take_slots(is_follow_up=bool(self._response_id))

    async def _prepare(self, raw: bytes) -> RelayRequest:
        """Settle where the request may go, and what the engine must get."""
        client, service, record, key = self._client, self._service, self._record, self._key
        # The steps below add to this dict the fields that must be set in the engine's body.
        fields: dict[str, object] = {}
        destination: Destination
        target, parsed, output_cap = self._route.path, _NO_PROMPT, None
        is_batch_line = client.header(b"x-kvgate-batch") == b"1"
        with client.interruptible:
            if given_id := self._response_id:
                destination = await service.stored_responses.locate(given_id, key, "response_id")
                target = target.format(id=destination.stored_id)
            else:
                parsed = await parse_request(service, self._route, client, raw, record.priority)
                record.model = service.fleet.resolve(parsed.model, key.models)
                destination = ModelWorkers(service.fleet, record.model)
            if parsed.previous_response_id or parsed.may_be_stored:
                destination = await self._name_responses(parsed, fields) or destination
            record.streamed, self._permit.demand = parsed.streamed, parsed.demand
            tier_use = parsed.tier_use and self._check_tier_use(parsed.tier_use, fields)
            if key.has_budget and (demand := parsed.demand):
                demand.check()
                context_tokens = service.fleet.context_tokens(record.model or "")
                if output_cap := await self._permit.reserve(context_tokens, is_batch=is_batch_line):
                    fields |= demand.fields_for(output_cap)
            elif parsed.hidden_counts is not HiddenCounts.NONE and self._has_slow_counts():
                # Token counts in every chunk would slow this engine, so ask only for the final
                # ones. The key has no budget, so an estimate will do if the stream breaks off.
                fields["stream_options"] = {"include_usage": True}
            media = await self._fetch_media(parsed, len(raw)) if parsed.remote_media else ()
        body = Body(raw, parsed.replacements + media, parsed.members + as_members(fields))
        if parsed.replacements:
            sizes = (len(each.value) + REPLACEMENT_BYTES for each in parsed.replacements)
            self._claim.require(sum(sizes))
        if body.members:
            # The added fields count as memory too: a preset can copy large client fields into them.
            self._claim.require(len(body.members))
        if query := client.scope["query_string"]:
            target += "?" + query.decode("latin-1")
        return RelayRequest(
            client,
            key,
            self._permit,
            self._claim,
            self._route,
            parsed,
            destination,
            not isinstance(destination, ModelWorkers),
            target,
            self._headers_for_worker(),
            body,
            tier_use,
            output_cap,
            is_batch_line,
        )

    async def _name_responses(
        self, parsed: ParsedRequest, fields: dict[str, object]
    ) -> Destination | None:
        """Map response ids to those that the engine stores. Return where the previous one is."""
        responses, location = self._service.stored_responses, None
        if previous_id := parsed.previous_response_id:
            location = await responses.locate(previous_id, self._key, "previous_response_id")
            if location.stored_id != previous_id:
                fields["previous_response_id"] = location.stored_id
        if parsed.may_be_stored and (id := await responses.choose_id(self._key, parsed.request_id)):
            fields["request_id"] = id
        return location

    def _check_tier_use(self, use: TierUse, fields: dict[str, object]) -> TierUse | None:
        """Return how the request may use the KV tiers, or None if its model has no KV connector."""
        workers = self._service.fleet.serving(self._record.model or "")
        if not any(map(_has_kv_connector, workers)):
            return None
        if use.fault:
            raise BadRequest(*use.fault)
        if use.new_salt:
            fields["cache_salt"] = use.new_salt
        return use

    def _has_slow_counts(self) -> bool:
        workers = self._service.fleet.serving(self._record.model or "")[:1]
        return any(worker.has_slow_running_counts for worker in workers)

    async def _fetch_media(self, parsed: ParsedRequest, body_bytes: int) -> tuple[Replacement, ...]:
        settings = self._client.settings
        workers = self._service.fleet.serving(self._record.model or "")
        # The engine will get no URL, so its --allowed-media-domains must be enforced here.
        lists = (worker.media_domains for worker in workers)
        allowed = next(filter(None, lists), settings.media_hosts)
        fetch = MediaFetch(allowed, settings.max_body_size - body_bytes, self._claim)
        return await fetch.contents(parsed.remote_media)

    def _headers_for_worker(self) -> Headers:
        client = self._client
        sent = headers.without(headers.NOT_TO_WORKER, client.headers, client.header(b"connection"))
        if client.header(b"x-vllm-priority") is not None and self._record.priority != Priority.HIGH:
            # A negative value would put the request ahead of others inside the engine.
            sent = [each for each in sent if each[0] != b"x-vllm-priority" or b"-" not in each[1]]
        if self._key.priority is Priority.BACKGROUND:
            # The worker may be another kvgate, which needs the priority to share out its own GPUs.
            sent.append((b"x-kvgate-priority", b"background"))
        sent.append((b"x-request-id", client.request_id))
        return sent

    async def _delete_response(self) -> None:
        await self._service.stored_responses.delete(self._response_id or "", self._key)
        deleted = {"id": self._response_id, "object": "response", "deleted": True}
        self._client.begin(200, [(b"content-type", b"application/json")])
        self._client.write(json.dumps(deleted).encode(), is_last=True)


async def parse_request(
    service: Service, route: Route, client: Downstream, raw: bytes, priority: Priority
) -> ParsedRequest:
    """Parse the body, and parse it again if a reload has changed its alias or preset meanwhile."""
    if route.method == "GET":
        return ParsedRequest(QueryParams(client.scope["query_string"]).get("model"), Fingerprint())
    fleet, settings, key = service.fleet, client.settings, client.scope["key"]
    session_name = settings.session_key if settings.routing_logic is RoutingLogic.SESSION else None
    session = client.header(session_name.lower().encode()) if session_name else None
    rules = ParseRules(
        route,
        fleet.names,
        fleet.sole_model or "",
        session_header=session.decode("latin-1") if session else None,
        session_field=session_name,
        content_type=client.header(b"content-type", b""),
        may_use_tiers=route.takes_kv_params and any(map(_has_kv_connector, fleet.workers)),
        cache_group=key.private_cache,
        key_identity=key.identity,
        fetches_media=key.role != "admin",
        may_raise_priority=priority is Priority.HIGH,
        has_budget=key.has_budget,
    )
    parser = partial(parse_form_request if route.multipart else parse_json_request, rules=rules)
    parsed = await service.parse_queue.parse(parser, raw, client.sender)
    # A reload can change what the name stands for while the body waits to be parsed.
    if fleet.names is not rules.aliases:
        used = rules.aliases.target_of_request(parsed.model, rules.sole_model)
        if used != fleet.names.target_of_request(parsed.model, fleet.sole_model or ""):
            return await parse_request(service, route, client, raw, priority)
    return parsed


def _new_answer(request: RelayRequest) -> Answer:
    parsed, settings = request.parsed, request.client.settings
    may_continue = parsed.streamed and request.route.path in APIS
    transcript = Transcript() if may_continue and not settings.no_stream_continuation else None
    answer = Answer(request.client, Meter(parsed.hidden_counts), transcript, settings.heartbeat)
    if parsed.streamed:
        answer.expect_stream()
    return answer


def _priority_of(key: NamedKey, client: Downstream) -> Priority:
    """Return the key's priority, or a lower one that the request asks for."""
    asked = [Priority.BACKGROUND] if client.header(b"x-kvgate-batch") == b"1" else []
    if key.per_user and client.header(people.TASK_HEADER) in people.BACKGROUND_TASKS:
        asked.append(Priority.BACKGROUND)
    if client.header(b"x-kvgate-priority") is not None:
        values = (value for name, value in client.headers if name == b"x-kvgate-priority")
        try:
            asked += (Priority(value.decode("latin-1").strip().lower()) for value in values)
        except ValueError:
            raise BadRequest("x-kvgate-priority must be high, normal or background.") from None
    return max(key.priority, *asked, key=LEVELS.__getitem__) if asked else key.priority
