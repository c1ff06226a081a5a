"""Describes a request's lookup in the KV tiers: its keys, and the cost of recomputing their KV."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# The keys in a request's `kv_transfer_params` under which the gateway sends a Price and a Check.
PRICE_PARAM = "lmcache.kvgate.price"
CHECK_PARAM = "lmcache.kvgate.check"
# The connector sets this entry if it will store the prompt again when the request ends. LMCache's
# server may then evict the prompt from RAM while the request runs (see duplicates.py).
COPY_BACK_PARAM = "lmcache.kvgate.copy_back"


@dataclass(frozen=True)
class Price:
    """What recomputing a prompt would cost. The defaults describe an 8B model on an idle H100."""

    seconds_per_token: float = 30e-6
    # A prefill also delays other requests, so its cost is its duration times this factor.
    weight: float = 1.0
    # The request would wait this long for the GPU before its prefill began.
    wait_seconds: float = 0.0

    @classmethod
    def of(cls, request_params: Mapping[str, Any] | None) -> "Price | None":
        given = (request_params or {}).get(PRICE_PARAM)
        return cls(**given) if given else None


@dataclass(frozen=True)
class Check:
    """Marks a request with which the gateway tests a tier. It always loads, and is not counted."""

    # The tiers use this salt in place of the request's `cache_salt`. With a new `cache_salt`, the
    # request thus misses the GPU's prefix cache but still hits a tier, and no cache is emptied.
    salt: str
    # Whether to evict the prompt from RAM before the lookup, so that it must come from disk or S3.
    skip_ram: bool = False

    @classmethod
    def of(cls, request_params: Mapping[str, Any] | None) -> "Check | None":
        given = (request_params or {}).get(CHECK_PARAM)
        return cls(**given) if given else None


@dataclass(frozen=True)
class Lookup:
    """The objects that hold a prompt's KV, in the prompt's order.

    Each of a worker's GPUs stores its part of a chunk as one object. So that no token is counted
    twice, `object_tokens` is the chunk size divided by the number of those GPUs.
    """

    keys: Sequence[Hashable]
    # The number of leading keys whose KV is already in the GPU's prefix cache.
    on_gpu: int
    object_bytes: int
    object_tokens: float
    price: Price
    check: Check | None = None

    def prefill_seconds(self, objects: int) -> float:
        return objects * self.object_tokens * self.price.seconds_per_token

    def budget_seconds(self, objects: int) -> float:
        """Return how long loading that many objects may take and still beat recomputing them."""
        return self.price.wait_seconds + self.price.weight * self.prefill_seconds(objects)
