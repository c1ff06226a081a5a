"""What the scheduler makes of a request, found out without changing any of its books."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.routing.fingerprint import Fingerprint
from gateway.routing.prompt import BYTES_PER_TOKEN, Part
from gateway.routing.scheduler import Scheduler
from gateway.routing.ticket import Ticket
from gateway.routing.worker_load import WorkerLoad


@dataclass(frozen=True)
class Divergence:
    """Where the prompt stops matching anything cached: within these bytes of this part."""

    part: str
    role: str | None
    after_bytes: int
    before_bytes: int
    parts_after: int


def explain(
    scheduler: Scheduler, ticket: Ticket, parts: Sequence[Part], now: float
) -> dict[str, Any]:
    prompt, replicas = ticket.prompt, [scheduler.replicas[worker] for worker in ticket.workers]
    offers = scheduler.scorer.offers(ticket, replicas, now, {})
    winner, reason = scheduler.favourite(ticket, now) or (None, None)
    return {
        "prompt_tokens": prompt.tokens,
        "winner": winner and winner.worker.name,
        "reason": reason,
        "diverges_at": _divergence(prompt, parts, replicas),
        "workers": [
            {
                "engine_id": offer.replica.worker.name,
                "state": offer.replica.worker.state,
                "cached_tokens": prompt.tokens_in(offer.matched),
                "prefill_seconds": offer.prefill,
                "wait_seconds": offer.wait,
                "cost_seconds": offer.cost,
                "would_queue": not (offer.is_free and offer.replica.worker.accepts_requests),
            }
            for offer in offers
        ],
    }


def _divergence(
    prompt: Fingerprint, parts: Sequence[Part], replicas: Sequence[WorkerLoad]
) -> Divergence | None:
    matched = max(replica.prefix_index.match(prompt) for replica in replicas)
    if matched == len(prompt.hashes):
        return None
    start, end = (prompt.tokens_in(blocks) * BYTES_PER_TOKEN for blocks in (matched, matched + 1))
    offset = 0
    for number, (label, role, size) in enumerate(parts, 1):
        # The first unmatched block ends in this part; it may begin with a scrap of the last.
        if offset + size >= end:
            return Divergence(
                label, role, max(0, start - offset), end - offset, len(parts) - number
            )
        offset += size
    return None
