"""Finds a stored response of the Responses API for the key that made it, and for no other.

A named key's response id ends with a tag derived from the key, so any gateway can tell its owner.
An engine other than vLLM may choose an id without the tag. The owners of those ids, and all
deletions, are kept in memory, and in Redis if there is one:

    kvgate:v1:response:ID   the identity or the name of the owner, or "" once it is deleted
"""

import asyncio
import hashlib
import logging
import math
import re
from collections import OrderedDict
from collections.abc import Callable
from secrets import token_hex
from typing import Generic, NamedTuple, TypeVar

from engines.lifecycle.phases import RUNNING
from engines.lifecycle.worker import Worker
from engines.tasks import now
from engines.vllm.client import EngineFault
from engines.vllm.stored_responses import delete_response, has_response
from gateway.config.keys import DEFAULT_NAME, NamedKey
from gateway.errors import BadRequest, Unavailable, UnknownResponse
from gateway.fleet.registry import Fleet
from gateway.redis_client import PREFIX, RedisClient
from gateway.request.relayed_routes import RESPONSE_ID
from gateway.usage.unseen import id_in

log = logging.getLogger(__name__)

MAX_ENTRIES = 100_000
ENTRY_SECONDS = 24 * 3600
DELETION_SECONDS = 30 * 24 * 3600

_TAG_PREFIX = "_kv2_"
_DELETED = ""

T = TypeVar("T")


class ResponseLocation(NamedTuple):
    stored_id: str
    # This returns the one worker that stores the response, or raises if it is unavailable.
    candidates: Callable[[], tuple[Worker, ...]]


class RecentResponses(Generic[T]):
    """Remembers a fact about each of the last MAX_ENTRIES responses, for up to `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._facts: OrderedDict[str, tuple[float, T]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._facts)

    def get(self, response_id: str) -> T | None:
        expires_at, fact = self._facts.get(response_id, (0, None))
        return fact if expires_at > now() else None

    def put(self, response_id: str, fact: T) -> None:
        self._facts[response_id] = now() + self._seconds, fact
        self._facts.move_to_end(response_id)
        while len(self._facts) > MAX_ENTRIES or next(iter(self._facts.values()))[0] < now():
            self._facts.popitem(last=False)


class ResponseFinder:
    def __init__(self, fleet: Fleet, redis: RedisClient | None) -> None:
        self._fleet = fleet
        self._redis = redis
        # The worker's `incarnation` is noted too, since a restarted engine has lost its responses.
        self._workers = RecentResponses[tuple[Worker, int]](ENTRY_SECONDS)
        self._owners = RecentResponses[str](math.inf)
        # Deletions are kept apart, so that new responses do not push them out.
        self._deletions = RecentResponses[bool](math.inf)

    async def choose_id(self, key: NamedKey, own_id: str | None) -> str | None:
        """Return the id to give a new response, or None to leave the request as it is.

        vLLM stores a response under the request's `request_id`, in place of any that has that id.
        """
        if not own_id:
            return None if key.name == DEFAULT_NAME else id_for(key, f"resp_{token_hex(12)}")
        stored_id = id_for(key, own_id)
        is_malformed = stored_id != own_id and not re.fullmatch(RESPONSE_ID, stored_id)
        if is_malformed or await self._owner_of(stored_id) == _DELETED:
            message = "`request_id` is malformed or was deleted. Leave it out."
            raise BadRequest(message, "request_id")
        return None if stored_id == own_id else stored_id

    def note_reply(self, key: NamedKey, worker: Worker, opening: bytes) -> None:
        """Record whose response this is and where it is, from the first bytes of its reply."""
        if not (response_id := id_in(opening)):
            return
        self._workers.put(response_id, (worker, worker.incarnation))
        if id_for(key, response_id) != response_id and _tag(key) not in response_id:
            self._owners.put(response_id, key.identity)
            if self._redis:
                name = _redis_key(response_id)
                self._redis.send_soon(("SET", name, key.identity, "EX", ENTRY_SECONDS, "NX"))

    async def locate(self, given_id: str, key: NamedKey, param: str) -> ResponseLocation:
        fleet = self._fleet
        # Another key gets the same answer as for a response that does not exist.
        stored_id = await self._stored_id(key, given_id)
        worker = await self._find_worker(stored_id) if stored_id else None
        if worker and not any(fleet.reaches(key.models, model) for model in worker.models):
            worker = None
        incarnation = worker.incarnation if worker else None

        def candidates() -> tuple[Worker, ...]:
            if worker and worker.incarnation == incarnation and worker in fleet.available:
                return (worker,)
            may_come_back = worker is not None and worker.is_attached and worker in fleet.workers
            if may_come_back or not fleet.available:
                raise Unavailable("The worker that may have that response is not ready.")
            raise UnknownResponse(
                "No worker has that response for this key. Each keeps its latest ones until it "
                "restarts, and only with `store` on and VLLM_ENABLE_RESPONSES_API_STORE=1. Send "
                "the whole conversation.",
                param,
            )

        return ResponseLocation(stored_id or given_id, candidates)

    async def delete(self, given_id: str, key: NamedKey) -> None:
        stored_id, candidates = await self.locate(given_id, key, "response_id")

        async def delete_from(worker: Worker) -> None:
            await delete_response(worker.client, stored_id, may_compute=worker.accepts_requests)

        try:
            await delete_from(worker := candidates()[0])
        except EngineFault as fault:
            log.warning("A response can't be deleted from %s: %s", worker.name, fault)
            raise Unavailable("The worker that has that response can't delete it now.") from None
        self._deletions.put(stored_id, True)
        if self._redis:
            await self._redis.send(("SET", _redis_key(stored_id), _DELETED, "EX", DELETION_SECONDS))
        # A client may have used one `request_id` twice, so other workers may store it too.
        others = (each for each in self._fleet.available if each is not worker and each.has_started)
        await asyncio.gather(*map(delete_from, others), return_exceptions=True)

    async def _stored_id(self, key: NamedKey, given_id: str) -> str | None:
        """Return the engine's id for the response that this key means, or None if it has none."""
        owner = await self._owner_of(given_id)
        if owner in (key.identity, key.name):
            return given_id
        # An id that already holds this key's tag (`_kv2_` and a hash) is used as it is. The tag
        # need not come last, since a worker that is itself a kvgate adds another tag after it.
        stored_id = given_id if _tag(key) in given_id else id_for(key, given_id)
        if stored_id != given_id:
            owner = await self._owner_of(stored_id)
        return stored_id if owner is None else None

    async def _owner_of(self, response_id: str) -> str | None:
        if self._deletions.get(response_id):
            return _DELETED
        match self._redis and await self._redis.send(("GET", _redis_key(response_id))):
            case [bytes(owner)]:
                return owner.decode(errors="replace")
        return self._owners.get(response_id)

    async def _find_worker(self, response_id: str) -> Worker | None:
        """Return the worker that stores the response, or None if none does.

        If the id is not on record, the workers are asked. That also finds a response that was made
        through another gateway, or before this one started.
        """
        available = self._fleet.available
        if known := self._workers.get(response_id):
            worker, incarnation = known
            if incarnation == worker.incarnation:
                return worker
            # An attached engine that seems to be down may only be unreachable, and still have it.
            if worker.is_attached and worker not in available:
                detail = worker.status.detail
                raise Unavailable(f"{worker.name} had that response, and is down: {detail}.")
        if not re.fullmatch(RESPONSE_ID, response_id):
            return None
        # A model that is stopped, or is starting on demand, has no stored responses.
        running = [each for each in available if each.is_attached or each.phase in RUNNING]
        asked = (has_response(each.client, response_id) for each in running)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        if True in answers:
            worker = running[answers.index(True)]
            self._workers.put(response_id, (worker, worker.incarnation))
            return worker
        if any(isinstance(answer, BaseException) for answer in answers):
            raise Unavailable("Not every worker could be asked for that response.")
        return None


def id_for(key: NamedKey, wanted_id: str) -> str:
    """Return the id under which the engine is to store a response for this key.

    The default key's ids stay as they are, unless they could be another key's.
    """
    is_plain = key.name == DEFAULT_NAME and _TAG_PREFIX not in wanted_id
    return wanted_id if is_plain or wanted_id.endswith(_tag(key)) else wanted_id + _tag(key)


def _tag(key: NamedKey) -> str:
    return _TAG_PREFIX + hashlib.sha256(f"responses:{key.identity}".encode()).hexdigest()[:16]


def _redis_key(response_id: str) -> str:
    return f"{PREFIX}:response:{response_id}"
