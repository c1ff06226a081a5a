"""Refuses a cache group's request if its worker would let other keys hit its KV."""

import asyncio
import logging
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from engines.cache import configure
from engines.cache.tier import tier_of
from engines.versions import Mode
from engines.vllm.client import EngineFault
from engines.vllm.salt_support import SaltSupport
from engines.workers.worker import Worker
from gateway.errors import CacheNotPrivate
from gateway.proxy.upstream import UpstreamError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Findings:
    incarnation: int
    support: SaltSupport
    has_unknown_connector: bool


class CachePrivacy:
    """Examines each engine once, when a cache group's request first reaches it."""

    def __init__(self) -> None:
        self._findings: WeakKeyDictionary[Worker, _Findings] = WeakKeyDictionary()
        self._locks: WeakKeyDictionary[Worker, asyncio.Lock] = WeakKeyDictionary()

    async def require(self, worker: Worker, *, route: str, takes_tags: bool) -> None:
        """`takes_tags` says whether the engine passes the request's `kv_transfer_params` on."""
        findings = await self._findings_of(worker)
        if findings.has_unknown_connector:
            raise _refusal(
                worker,
                "has a KV connector that kvgate did not set up, which may ignore `cache_salt`",
                "Use kvgate's own KV tiers",
            )
        is_cached = worker.stats.has_prefix_cache or worker.has_kv_connector
        if is_cached and route in findings.support.unsalted_routes:
            raise _refusal(worker, f"takes no `cache_salt` on {route}", "Use another route")
        if worker.has_kv_connector and not (takes_tags or _tiers_read_salt(worker)):
            raise _refusal(
                worker,
                "has in-process LMCache, which ignores the salt of a beam search, an embedding or "
                "a score",
                "Set no_cache for the model, or use multiprocess mode",
            )

    async def _findings_of(self, worker: Worker) -> _Findings:
        async with self._locks.setdefault(worker, asyncio.Lock()):
            findings = self._findings.get(worker)
            if not findings or findings.incarnation != worker.incarnation:
                try:
                    findings = self._findings[worker] = await _examine(worker)
                except EngineFault as fault:
                    raise UpstreamError(str(fault), delivered=False) from None
            return findings


async def _examine(worker: Worker) -> _Findings:
    incarnation = worker.incarnation
    support = await SaltSupport.of(worker.client)
    if worker.launch:
        is_unknown = await asyncio.to_thread(configure.may_ignore_salt, worker.launch.command)
    elif worker.has_kv_connector or support.is_gateway:
        is_unknown = False
    else:
        is_unknown = await _uses_connector(worker)
    return _Findings(incarnation, support, is_unknown)


async def _uses_connector(worker: Worker) -> bool:
    """An engine's metrics show its KV connector only once that has been asked for a prompt."""
    stats = await worker.client.stats()
    if stats.external_queries == 0 and not stats.prompt_tokens:
        await worker.client.compute_one_token(next(iter(worker.models)))
        stats = await worker.client.stats()
    return bool(stats.external_queries)


def _tiers_read_salt(worker: Worker) -> bool:
    tier = tier_of(worker)
    return tier is not None and tier.identity.mode is not Mode.IN_PROCESS


def _refusal(worker: Worker, cause: str, fix: str) -> CacheNotPrivate:
    log.warning("A cache group's request is refused: %s %s", worker.name, cause)
    return CacheNotPrivate(f"This key's cache must be private, but the engine {cause}. {fix}.")
