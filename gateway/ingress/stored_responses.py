"""Lets a key reach its own stored responses of the Responses API, and no others."""

import re
from collections.abc import Callable
from contextlib import suppress

from engines.vllm.client import EngineFault
from engines.workers.worker import Worker
from gateway.config.keys import DEFAULT_NAME, NamedKey
from gateway.errors import BadRequest, Unavailable, UnknownResponse
from gateway.fleet.registry import Fleet
from gateway.ingress.relayed_routes import RESPONSE_ID
from gateway.ingress.response_affinity import ResponseAffinity
from gateway.ingress.response_owners import ResponseOwners, new_response_id

_FIRST_ID = re.compile(rb'"id": ?"([^"\\]{1,200})"')


class StoredResponses:
    def __init__(self, fleet: Fleet, affinity: ResponseAffinity, owners: ResponseOwners) -> None:
        self._fleet = fleet
        self._affinity = affinity
        self._owners = owners

    async def choose_id(self, key: NamedKey, own_id: str | None) -> str | None:
        """Return the id to give a new response, or None to leave the request as it is.

        vLLM stores a response under the request's `request_id`, in place of any that has that id.
        """
        if not own_id:
            return None if key.name == DEFAULT_NAME else new_response_id(key.name)
        if key.role != "admin" and not await self._is_free_for(key, own_id):
            raise BadRequest("`request_id` is taken or malformed. Leave it out.", "request_id")
        return None

    def note_reply(self, key_name: str, worker: Worker, opening: bytes) -> None:
        """Record whose response this is and where it is, from the first bytes of its reply."""
        if match := _FIRST_ID.search(opening, 0, 1024):
            response_id = match[1].decode(errors="replace")
            self._affinity.record(response_id, worker)
            self._owners.record(response_id, key_name)

    async def locate(
        self, response_id: str, key: NamedKey, param: str
    ) -> Callable[[], tuple[Worker, ...]]:
        """Return a function that lists the request's only candidate: the response's worker."""
        fleet = self._fleet
        is_owner = await self._owners.is_owner(key, response_id)
        if is_owner is None:
            is_owner = key.role == "admin"
        # Another key gets the same answer as for a response that does not exist.
        worker = await self._affinity.find(response_id, fleet.available) if is_owner else None
        if worker and not any(fleet.reaches(key.models, model) for model in worker.models):
            worker = None
        incarnation = worker.incarnation if worker else None

        def candidates() -> tuple[Worker, ...]:
            if worker and worker.incarnation == incarnation and worker in fleet.available:
                return (worker,)
            # An attached engine that seems to be down may only be unreachable for a while, and may
            # still have the stored response.
            may_come_back = worker is not None and not worker.launch and worker in fleet.workers
            if may_come_back or not fleet.available:
                raise Unavailable("The worker that may have that response is not ready.")
            raise UnknownResponse(
                "No worker has that response for this key. Each keeps its own until it restarts, "
                "and only with `store` on and VLLM_ENABLE_RESPONSES_API_STORE=1. Send the whole "
                "conversation.",
                param,
            )

        return candidates

    async def delete(self, response_id: str, key: NamedKey) -> None:
        candidates = await self.locate(response_id, key, "response_id")
        [worker] = candidates()
        await self._owners.delete(response_id)
        # vLLM has no such route, and keeps the response. The worker may be another gateway, though.
        with suppress(EngineFault):
            await worker.client.call("DELETE", f"/v1/responses/{response_id}")

    async def _is_free_for(self, key: NamedKey, response_id: str) -> bool:
        if not re.fullmatch(RESPONSE_ID, response_id):
            return False
        is_owner = await self._owners.is_owner(key, response_id)
        if is_owner is None:
            return not await self._affinity.find(response_id, self._fleet.available)
        return is_owner
