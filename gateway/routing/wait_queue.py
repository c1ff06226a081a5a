"""The requests that wait for one set of workers. Keys take turns; each sends its cheapest."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from operator import attrgetter

from gateway.routing.ticket import Ticket
from gateway.routing.worker_load import WorkerLoad

CREDIT = 0.1  # seconds of prefill forgiven for each second waited, so that nothing starves
MAX_HANDICAP_TOKENS = 200_000  # which bounds how long the very longest prompts can be passed
HOLDERS = 3
REQUEST_SECONDS = 0.01  # so that a flood of cached prompts uses up its turn too

_RANK = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Waiter:
    ticket: Ticket
    holders: list[WorkerLoad] = field(default_factory=list)  # of its longest matches
    matched: int = 0
    seconds: float = 0.0
    rank: float = 0.0  # all earn credit at one rate, so waiting alone reorders nobody

    @property
    def missing_block(self) -> int | None:
        hashes = self.ticket.prompt.hashes
        return hashes[self.matched] if self.matched < len(hashes) else None


@dataclass(slots=True)
class _Lane:
    served: float  # seconds of prefill
    waiters: list[Waiter] = field(default_factory=list)


class WaitQueue:
    def __init__(self, replicas: Sequence[WorkerLoad]) -> None:
        self.replicas = replicas
        self.waiters: dict[Ticket, Waiter] = {}  # by arrival
        self.seconds = 0.0  # of prefill, in all
        self._lanes: dict[str, _Lane] = {}
        self._missing: defaultdict[int | None, dict[Waiter, None]] = defaultdict(dict)

    def add(self, ticket: Ticket) -> None:
        if ticket.owner not in self._lanes:  # time spent away earns nothing
            least = min((lane.served for lane in self._lanes.values()), default=0.0)
            self._lanes[ticket.owner] = _Lane(least)
        waiter = self.waiters[ticket] = Waiter(ticket)
        self._file(waiter, self.replicas)

    def remove(self, ticket: Ticket) -> None:
        self._unfile(waiter := self.waiters.pop(ticket))
        lane = self._lanes[ticket.owner]
        lane.served += waiter.seconds + REQUEST_SECONDS if ticket.lease else 0
        if not lane.waiters:
            del self._lanes[ticket.owner]

    def front(self) -> Iterator[Waiter]:
        """In the order of their claims. Valid until the line changes."""
        lanes = sorted(self._lanes.values(), key=attrgetter("served"))
        return filter(None, chain.from_iterable(zip_longest(*(lane.waiters for lane in lanes))))

    def note_cached(self, ticket: Ticket, replica: WorkerLoad) -> None:
        """Whoever lacked one of its blocks has just become cheaper."""
        for block in self._missing.keys() & ticket.prompt.hashes:
            for waiter in list(self._missing.get(block, ())):
                self._unfile(waiter)
                self._file(waiter, dict.fromkeys([replica, *waiter.holders]))

    def _file(self, waiter: Waiter, replicas: Iterable[WorkerLoad]) -> None:
        prompt = waiter.ticket.prompt
        matches = {replica: replica.prefix_index.match(prompt) for replica in replicas}
        best = sorted(matches, key=matches.__getitem__, reverse=True)[:HOLDERS]
        waiter.holders = [replica for replica in best if matches[replica]]
        waiter.matched = matches[best[0]]
        waiter.seconds = best[0].curve.prefill(prompt.tokens, prompt.tokens_in(waiter.matched))
        handicap = min(waiter.seconds, MAX_HANDICAP_TOKENS * best[0].curve.per_token)
        waiter.rank = handicap + CREDIT * waiter.ticket.arrived
        insort(self._lanes[waiter.ticket.owner].waiters, waiter, key=_RANK)
        self._missing[waiter.missing_block][waiter] = None
        self.seconds += waiter.seconds

    def _unfile(self, waiter: Waiter) -> None:
        order = self._lanes[waiter.ticket.owner].waiters
        del order[order.index(waiter, bisect_left(order, waiter.rank, key=_RANK))]
        fellows = self._missing[block := waiter.missing_block]
        del fellows[waiter]
        if not fellows:
            del self._missing[block]
        self.seconds = self.seconds - waiter.seconds if self.waiters else 0.0
