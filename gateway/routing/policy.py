"""Which worker gets a request: saved prefill weighed against load, both in tokens of prefill."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.routing.fingerprint import Fingerprint
from gateway.routing.replica import Replica

MIN_MATCH_TOKENS = 16  # vLLM caches nothing shorter
REQUEST_TOKENS = 256  # what one running request costs a newcomer, apart from its context
CONTEXT_SHARE = 1 / 32


@dataclass(frozen=True, slots=True)
class Choice:
    replica: Replica
    matched: int  # blocks
    reason: str
    was_tie: bool


def choose(prompt: Fingerprint, replicas: Sequence[Replica]) -> Choice:
    matches = [replica.mirror.match(prompt) for replica in replicas]
    cached = [
        _saving(replica, prompt, blocks) for replica, blocks in zip(replicas, matches, strict=True)
    ]
    longest = max(cached)
    # Copying a prefix is paid for once, and serves everyone who is using it.
    holder = cached.index(longest)
    sharers = _users(replicas[holder], prompt, matches[holder]) if longest > min(cached) else 0
    costs = [
        _load(replica) + (longest - tokens) / (1 + sharers)
        for replica, tokens in zip(replicas, cached, strict=True)
    ]
    lowest = min(costs)
    cheapest = [index for index, cost in enumerate(costs) if cost == lowest]
    winner = min(cheapest, key=lambda index: replicas[index].turns[prompt.tokens > 0])

    if cached[winner] < longest:
        reason = "spill"
    elif prompt.tokens_in(matches[winner]) >= MIN_MATCH_TOKENS:
        reason = "prefix"
    elif longest > 0:
        reason = "tier"
    else:
        reason = "round-robin" if len(cheapest) == len(replicas) else "least-loaded"
    return Choice(replicas[winner], matches[winner], reason, was_tie=len(cheapest) > 1)


def _saving(replica: Replica, prompt: Fingerprint, blocks: int) -> float:
    """The tokens of prefill that this worker's caches are worth."""
    on_gpu = tokens if (tokens := prompt.tokens_in(blocks)) >= MIN_MATCH_TOKENS else 0
    return on_gpu + (replica.tiers.saving(replica.worker, prompt, on_gpu) if replica.tiers else 0)


def _load(replica: Replica) -> float:
    return (
        replica.prefilling + len(replica.leases) * REQUEST_TOKENS + replica.context * CONTEXT_SHARE
    )


def _users(replica: Replica, prompt: Fingerprint, blocks: int) -> int:
    if not blocks:
        return 0
    last = slice(blocks - 1, blocks)
    return sum(lease.prompt.hashes[last] == prompt.hashes[last] for lease in replica.leases)
