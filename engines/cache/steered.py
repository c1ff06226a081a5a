"""LMCache's server with kvgate's policy in it, which loads only what beats recomputing.

The policy itself is in plugin/kvgate_lmcache. This module starts it and reads its report.
"""

import json
import logging
from typing import Any

from engines.cache.multiprocess import Multiprocess
from engines.cache.options import CacheOptions
from engines.tasks import now
from engines.versions import Versions, release
from engines.vllm.client import EngineFault

log = logging.getLogger(__name__)

# The plugin builds on this version's internals.
LMCACHE_RELEASE = (0, 5, 7)
# kvgate's plugin is not used if one of these LMCache server options is set. They configure work
# that the plugin takes over, or a KV layout that it does not handle.
_CONFLICTING_OPTIONS = (
    "extra_config.",
    "kv_load_policy",
    "l2_adapter",
    "l2_store_policy",
    "separate_object_groups",
)


def can_steer(versions: Versions, options: CacheOptions) -> bool:
    if release(versions.lmcache) != LMCACHE_RELEASE:
        return False
    for name in options.other:
        if name.replace("-", "_").startswith(_CONFLICTING_OPTIONS):
            log.warning("With %s set, LMCache loads every hit, even if recomputing is sooner", name)
            return False
    return True


class Steered(Multiprocess):
    takes_prices = True
    _is_silent = False

    @property
    def is_down(self) -> bool:
        return super().is_down or self._is_silent

    def _connector_names(self) -> dict[str, str]:
        return {
            "kv_connector": "KvgateConnector",
            "kv_connector_module_path": "kvgate_lmcache.connector",
        }

    def _server_flags(self) -> dict[str, Any]:
        defaults = {
            # The plugin evicts when it needs room, so LMCache must not evict ahead of it.
            "eviction_trigger_watermark": 1.0,
            # The plugin's report replaces LMCache's statistics, which slow each lookup.
            "disable_observability": True,
        }
        return defaults | super()._server_flags()

    def _store_arguments(self) -> list[str]:
        config = {"stores": self._adapters(), "eviction": self._server_flags()["eviction_policy"]}
        module = {"module_path": "kvgate_lmcache.server", "config": config}
        return ["--server-module", json.dumps(module)]

    async def _read_status(self) -> bool:
        try:
            report = json.loads(await self._call("GET", "/kvgate"))
        except (EngineFault, ValueError):
            self._is_silent = True
            return False
        if _shared_hits(report) > _shared_hits(self.report):
            self.last_shared_hit_at = now()
        self.report = report
        self._is_silent = False
        return True

    async def resume_s3(self) -> None:
        """Do nothing: the plugin never gives up on S3."""

    async def chunks_loaded(self) -> float:
        await self._read_status()
        return float(sum(tier.get("loaded_objects", 0) for tier in self.report.values()))


def _shared_hits(report: dict[str, dict[str, Any]]) -> int:
    return sum(counters["hits"] for name, counters in report.items() if name != "ram")
