"""Says for each KV tier how full it is, what it has supplied, and whether that saved time."""

import time
from collections.abc import Iterable
from typing import Any

from gateway.scheduler.leases import WorkerLoad
from gateway.scheduler.tier_index import TierIndex
from gateway.scheduler.tier_sizing import FP8_FACTOR
from gateway.scheduler.ttft_model import REFERENCE_TOKENS

_LINK_FIELDS = (
    "bytes_per_second",
    "loaded_bytes",
    "damaged_objects",
    "uploaded_bytes",
    "upload_waiting_bytes",
    "upload_dropped_bytes",
)


def tier_reports(loads: Iterable[WorkerLoad]) -> list[dict[str, Any]]:
    """Return one report for each model that has tiers, on each host."""
    by_index = {load.tiers: load for load in loads if load.tiers}
    return [_report(index, load) for index, load in by_index.items()]


def _report(index: TierIndex, load: WorkerLoad) -> dict[str, Any]:
    tier = index.tier
    is_counted = tier.connector.has_plugin
    seconds_per_token = load.speed.ttft.reference_seconds / REFERENCE_TOKENS
    ram_bytes, rows = tier.connector.ram_limit_bytes, {}
    for name in tier.names:
        row = _counted(index, name) if is_counted else _estimated(index, name, seconds_per_token)
        hit_rate = tier.tokens.get(name, 0) / (sum(tier.tokens.values()) or 1)
        rows[name] = _fill(index, name) | row | {"hit_rate": hit_rate}
    return {
        "model": tier.identity.model,
        "host": load.worker.host,
        "mode": tier.identity.mode,
        "problem": tier.problem,
        "bypassed": tier.is_bypassed,
        "estimated": not is_counted,
        "period_seconds": time.time() - tier.began_at,
        "tokens": tier.tokens,
        "tiers": rows,
        "hit_rate_by_ram": [
            {"factor": factor, "ram_bytes": int(factor * ram_bytes), "hit_rate": rate}
            for factor, rate in index.sizing.hit_rates().items()
        ],
        "with_fp8_kv": _with_fp8_kv(index, rows) if tier.has_quantized_kv is False else None,
    }


def _with_fp8_kv(index: TierIndex, rows: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Say what `--kv-cache-dtype fp8` would gain. A capacity that is not known is left out."""
    tier, sizing = index.tier, index.sizing
    capacities = {"gpu": tier.gpu_capacity_tokens}
    if token_bytes := tier.bytes_per_token:
        capacities |= {name: row["capacity_bytes"] // token_bytes for name, row in rows.items()}
    return {
        "changes_answers": True,
        "hit_rate": sizing.fp8_hit_rate(),
        "present_hit_rate": sizing.hit_rates()[1],
        "capacity_tokens": {name: FP8_FACTOR * now for name, now in capacities.items() if now},
    }


def _fill(index: TierIndex, name: str) -> dict[str, int | None]:
    """Return a tier's used and total bytes. The use of disk or S3 is None until it is listed."""
    tier = index.tier
    if name == "ram":
        estimate = index.ram_used_tokens * index.bytes_per_token
        used_bytes = tier.connector.report.get(name, {}).get("used_bytes", estimate)
        return {"used_bytes": used_bytes, "capacity_bytes": tier.connector.ram_limit_bytes}
    capacity_bytes = tier.stores.by_name[name].max_bytes
    return {"used_bytes": tier.stores.used_bytes.get(name), "capacity_bytes": capacity_bytes}


def _counted(index: TierIndex, name: str) -> dict[str, Any]:
    """Return a tier's hits and saved time, as kvgate's plugin counts them in vLLM or LMCache."""
    counters = index.tier.connector.report.get(name, {})
    if not counters.get("loaded_objects"):
        # The plugin reports a guessed speed until it has loaded something, so show none.
        counters = counters | {"bytes_per_second": None}
    return {
        "hits": counters.get("hits", 0),
        "hit_tokens": int(counters.get("hit_tokens", 0)),
        "passed_over": counters.get("passed_over", 0),
        "prefill_seconds": counters.get("prefill_seconds", 0),
        "saved_seconds": counters.get("saved_seconds", 0),
        **{field: counters.get(field) for field in _LINK_FIELDS},
    }


def _estimated(index: TierIndex, name: str, seconds_per_token: float) -> dict[str, Any]:
    """Estimate a tier's hits and saved time from the hits that the router predicted.

    The time to load a token from the tier is the one that the latest tier check measured.
    """
    prices = index.tier.prices
    price = prices.ram if name == "ram" else prices.shared
    prefill_seconds = index.planned_tokens[name] * seconds_per_token
    return {
        "hits": index.planned_hits[name],
        "hit_tokens": index.planned_tokens[name],
        "passed_over": 0,
        "prefill_seconds": prefill_seconds,
        "saved_seconds": prefill_seconds * (1 - price),
        **dict.fromkeys(_LINK_FIELDS),
    }
