"""Orders the requests that wait for one set of workers.

API keys take turns, and within a key the request with the cheapest prefill goes first.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from operator import attrgetter

from gateway.routing.ticket import Ticket
from gateway.routing.worker_load import WorkerLoad

# Each second of waiting takes this many seconds off a request's cost, so that none starves.
AGING_RATE = 0.1
# A longer prompt is ranked as if it had this many tokens, which limits how long others can pass it.
MAX_RANKED_TOKENS = 200_000
# A waiting request remembers this many of the workers that have the most of its prompt cached.
MAX_HOLDERS = 3
# Each request adds this much to the time that its API key has been served, besides its prefill.
# Otherwise a key that sends only cached prompts would always go first.
REQUEST_SECONDS = 0.01

_RANK = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Waiter:
    """A queued request, with its best cache match and its place in the order."""

    ticket: Ticket
    holders: list[WorkerLoad] = field(default_factory=list)
    matched_blocks: int = 0
    prefill_seconds: float = 0.0
    # All requests age at the same rate, so the passing of time never changes their order.
    rank: float = 0.0

    @property
    def first_missing_block(self) -> int | None:
        hashes = self.ticket.prompt.hashes
        return hashes[self.matched_blocks] if self.matched_blocks < len(hashes) else None


@dataclass(slots=True)
class _KeyQueue:
    """One API key's waiting requests, and how much prefill time the key has been given."""

    served_seconds: float
    waiters: list[Waiter] = field(default_factory=list)


class WaitQueue:
    def __init__(self, loads: Sequence[WorkerLoad]) -> None:
        self.loads = loads
        # The waiting requests, in order of arrival.
        self.waiters: dict[Ticket, Waiter] = {}
        self.prefill_seconds = 0.0
        self._by_key: dict[str, _KeyQueue] = {}
        self._by_missing_block: defaultdict[int | None, dict[Waiter, None]] = defaultdict(dict)

    def add(self, ticket: Ticket) -> None:
        if ticket.key_name not in self._by_key:
            # An API key that joins the queue starts with the served time of the least served key,
            # so it saves up no credit while idle.
            least = min((queue.served_seconds for queue in self._by_key.values()), default=0.0)
            self._by_key[ticket.key_name] = _KeyQueue(least)
        waiter = self.waiters[ticket] = Waiter(ticket)
        self._insert(waiter, self.loads)

    def remove(self, ticket: Ticket) -> None:
        waiter = self.waiters.pop(ticket)
        self._take_out(waiter)
        queue = self._by_key[ticket.key_name]
        if ticket.lease:
            queue.served_seconds += waiter.prefill_seconds + REQUEST_SECONDS
        if not queue.waiters:
            del self._by_key[ticket.key_name]

    def in_order(self) -> Iterator[Waiter]:
        """Iterate over the requests in serving order. Do not change the queue while iterating."""
        queues = sorted(self._by_key.values(), key=attrgetter("served_seconds"))
        rounds = zip_longest(*(queue.waiters for queue in queues))
        return (waiter for waiter in chain.from_iterable(rounds) if waiter is not None)

    def note_cached(self, ticket: Ticket, load: WorkerLoad) -> None:
        """Re-rank the waiting requests that share a prefix with a prompt just sent to a worker."""
        for block in self._by_missing_block.keys() & ticket.prompt.hashes:
            for waiter in list(self._by_missing_block.get(block, ())):
                self._take_out(waiter)
                self._insert(waiter, dict.fromkeys([load, *waiter.holders]))

    def _insert(self, waiter: Waiter, loads: Iterable[WorkerLoad]) -> None:
        """Queue the request, ranked by its prefill time on the worker with its longest prefix."""
        prompt = waiter.ticket.prompt
        matches = {load: load.prefix_index.match(prompt) for load in loads}
        best = sorted(matches, key=matches.__getitem__, reverse=True)[:MAX_HOLDERS]
        ttft = best[0].scoring_ttft
        waiter.holders = [load for load in best if matches[load]]
        waiter.matched_blocks = matches[best[0]]
        cached_tokens = prompt.tokens_in(waiter.matched_blocks)
        plan = best[0].plan_loads(waiter.ticket, cached_tokens, waiter.ticket.arrived)
        if plan.load_seconds:
            cached_tokens += plan.ram_tokens + plan.shared_tokens
        waiter.prefill_seconds = ttft.prefill_seconds(prompt.tokens, cached_tokens)
        cost_seconds = min(waiter.prefill_seconds, MAX_RANKED_TOKENS * ttft.seconds_per_token)
        waiter.rank = cost_seconds + AGING_RATE * waiter.ticket.arrived
        insort(self._by_key[waiter.ticket.key_name].waiters, waiter, key=_RANK)
        self._by_missing_block[waiter.first_missing_block][waiter] = None
        self.prefill_seconds += waiter.prefill_seconds

    def _take_out(self, waiter: Waiter) -> None:
        ranked = self._by_key[waiter.ticket.key_name].waiters
        del ranked[ranked.index(waiter, bisect_left(ranked, waiter.rank, key=_RANK))]
        block = waiter.first_missing_block
        del self._by_missing_block[block][waiter]
        if not self._by_missing_block[block]:
            del self._by_missing_block[block]
        self.prefill_seconds -= waiter.prefill_seconds
        # Reset the total prefill time of an empty queue, so that rounding errors do not add up.
        if not self.waiters:
            self.prefill_seconds = 0.0
