"""Refuses a named key's request if its worker would let other keys hit its KV."""

import asyncio
import logging
import math
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from engines.cache import configure
from engines.cache.remote_tier import tier_state_of
from engines.lifecycle.worker import Worker
from engines.tasks import now
from engines.vllm.client import EngineFault
from engines.vllm.salt_support import SaltSupport
from gateway.access import salt_probe
from gateway.access.salt_probe import ProbeRefused, SaltProbe
from gateway.errors import CacheNotPrivate, UpstreamError
from gateway.fleet.registry import context_of

log = logging.getLogger(__name__)

# The test for a leak may go by timing and be wrong, so an engine that fails it is retested.
REFUSAL_SECONDS = 60
# An engine that answers our test with such a status serves no client either, so it can't leak.
_NOT_SERVED = (401, 403, 404, 405)

# A front asks here whether a joined host's engine has a KV connector that kvgate did not set up.
CONNECTOR_PATH = "/kvgate/has_foreign_connector"


@dataclass
class _Findings:
    """What is known of an engine's handling of `cache_salt`, until the engine restarts."""

    incarnation: int
    support: SaltSupport | None = None
    # This maps a route to how it leaks KV (None if it doesn't), and the time of its next test.
    by_route: dict[str, tuple[str | None, float]] = field(default_factory=dict)
    examining: asyncio.Lock = field(default_factory=asyncio.Lock)

    def lacks(self, route: str) -> bool:
        return route not in self.by_route or self.by_route[route][1] <= now()


class CachePrivacy:
    """Tests each route of an engine for KV leaks, when a named key's request first reaches it."""

    def __init__(self) -> None:
        self._findings: WeakKeyDictionary[Worker, _Findings] = WeakKeyDictionary()

    async def require(self, worker: Worker, *, model: str, route: str, takes_tags: bool) -> None:
        """Raise CacheNotPrivate unless the worker keeps different salts' KV apart on this route.

        LMCache learns a request's salt only through `kv_transfer_params`. `takes_tags` says whether
        vLLM passes those on for this request.
        """
        findings = self._findings.get(worker)
        if not findings or findings.incarnation != worker.incarnation:
            findings = self._findings[worker] = _Findings(worker.incarnation)
        if findings.lacks(route):
            await _examine(worker, findings, model, route)
        fault = findings.by_route[route][0]
        if worker.has_kv_connector and not (takes_tags or tier_state_of(worker)):
            fault = "has an LMCache connector that ignores the salt of such a request"
        if fault:
            log.warning("A named key's request is refused: %s %s", worker.name, fault)
            raise CacheNotPrivate(
                f"This key's cache must be private, but the engine {fault}. A key with "
                "`cache_group: default` shares the default key's cache, and needs no salt."
            )


async def has_foreign_connector(worker: Worker) -> bool:
    """Return whether the engine's flags set up a KV connector that may ignore `cache_salt`."""
    if worker.launch:
        return await asyncio.to_thread(configure.may_ignore_salt, worker.launch.command)
    status, answer = await worker.client.call("GET", CONNECTOR_PATH)
    if status != 200:
        raise EngineFault(f"its host answers {status}")
    return answer != b"false"


async def _examine(worker: Worker, findings: _Findings, model: str, route: str) -> None:
    async with findings.examining:
        if not findings.lacks(route):
            return
        try:
            findings.support = findings.support or await SaltSupport.of(worker.client)
            fault = await _fault(worker, findings.support, model, route)
            seconds = REFUSAL_SECONDS if fault else math.inf
        except ProbeRefused as refusal:
            fault, seconds = None if refusal.status in _NOT_SERVED else str(refusal), 0
        except EngineFault as failure:
            raise UpstreamError(str(failure), delivered=False) from None
        findings.by_route[route] = fault, now() + seconds


async def _fault(worker: Worker, support: SaltSupport, model: str, route: str) -> str | None:
    if support.is_gateway:
        return None
    is_cached = worker.stats.has_prefix_cache or worker.has_kv_connector
    if is_cached and route in support.unsalted_routes:
        return f"takes no `cache_salt` on {route}"
    if not worker.is_attached:
        if await has_foreign_connector(worker):
            return "has a KV connector that kvgate did not set up, which may ignore `cache_salt`"
        return None
    context_tokens = context_of(worker, model) or salt_probe.ASSUMED_CONTEXT_TOKENS
    if await SaltProbe(worker.client, route, model, context_tokens).finds_leak():
        return "serves cached KV whatever the `cache_salt`"
    return None
