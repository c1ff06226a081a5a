"""The state of a joined host's KV tiers, which that host reports to the front gateway.

A `TierReport` copies the attributes of a `Tier` that the router and the status pages read. It keeps
their names, so the same code reads a local tier and a remote one.
"""

from typing import Any, Self, cast

import msgspec
from msgspec import Struct

from engines.cache.tier import Prices, Tier, tier_of
from engines.lifecycle.remote import RemoteWorker
from engines.lifecycle.worker import Worker
from engines.versions import Mode


class _Worker(Struct):
    name: str


class _Versions(Struct):
    lmcache: str | None


class _Identity(Struct):
    model: str
    mode: Mode
    chunk_tokens: int
    versions: _Versions


class _Config(Struct):
    reason: str


class _Connector(Struct):
    has_plugin: bool
    ram_is_shared: bool
    ram_limit_bytes: int
    ram_generation: int
    workers_in_use: list[_Worker]
    report: dict[str, dict[str, Any]]
    last_shared_hit_at: float


class _Store(Struct):
    max_bytes: int


class _Stores(Struct):
    by_name: dict[str, _Store]
    used_bytes: dict[str, int]
    problems: dict[str, str]


class TierReport(Struct):
    identity: _Identity
    config: _Config
    connector: _Connector
    stores: _Stores
    workers: list[_Worker]
    names: list[str]
    shared: str | None
    problem: str | None
    is_bypassed: bool
    prices: Prices
    tokens: dict[str, float]
    began_at: float
    bytes_per_token: int | None
    prefill_seconds_per_token: float | None
    gpu_capacity_tokens: int
    has_quantized_kv: bool | None

    @classmethod
    def of(cls, tier: Tier) -> Self:
        return msgspec.convert(tier, cls, from_attributes=True)

    def update(self, newer: Self, last_shared_hit_at: float) -> None:
        """Copy a newer report in place, since the router would take a new object for a new tier."""
        for name in self.__struct_fields__:
            setattr(self, name, getattr(newer, name))
        self.connector = msgspec.structs.replace(
            newer.connector, last_shared_hit_at=last_shared_hit_at
        )


TierState = Tier | TierReport


def tier_state_of(worker: Worker) -> TierState | None:
    """Return what is known of a worker's KV tiers, on whichever host it runs."""
    if isinstance(worker, RemoteWorker):
        return cast(TierReport | None, worker.tier)
    return tier_of(worker)
