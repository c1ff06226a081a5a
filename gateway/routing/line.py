"""The requests that wait for one set of workers, the cheapest first."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from gateway.routing.replica import Replica
from gateway.routing.ticket import Ticket

CREDIT = 0.1  # seconds of prefill forgiven for each second waited, so that nothing starves
HOLDERS = 3

_RANK = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Waiter:
    ticket: Ticket
    holders: list[Replica] = field(default_factory=list)  # of its longest matches
    matched: int = 0
    seconds: float = 0.0
    rank: float = 0.0  # all earn credit at one rate, so waiting alone reorders nobody

    @property
    def missing_block(self) -> int | None:
        hashes = self.ticket.prompt.hashes
        return hashes[self.matched] if self.matched < len(hashes) else None


class Line:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self.waiters: dict[Ticket, Waiter] = {}  # by arrival
        self.order: list[Waiter] = []
        self.seconds = 0.0  # of prefill, in all
        self._missing: defaultdict[int | None, dict[Waiter, None]] = defaultdict(dict)

    def add(self, ticket: Ticket) -> None:
        waiter = self.waiters[ticket] = Waiter(ticket)
        self._file(waiter, self.replicas)

    def remove(self, ticket: Ticket) -> None:
        self._unfile(self.waiters.pop(ticket))

    def note_cached(self, ticket: Ticket, replica: Replica) -> None:
        """Whoever lacked one of its blocks has just become cheaper."""
        for block in self._missing.keys() & ticket.prompt.hashes:
            for waiter in list(self._missing.get(block, ())):
                self._unfile(waiter)
                self._file(waiter, dict.fromkeys([replica, *waiter.holders]))

    def _file(self, waiter: Waiter, replicas: Iterable[Replica]) -> None:
        prompt = waiter.ticket.prompt
        matches = {replica: replica.mirror.match(prompt) for replica in replicas}
        best = sorted(matches, key=matches.__getitem__, reverse=True)[:HOLDERS]
        waiter.holders = [replica for replica in best if matches[replica]]
        waiter.matched = matches[best[0]]
        waiter.seconds = best[0].curve.prefill(prompt.tokens, prompt.tokens_in(waiter.matched))
        waiter.rank = waiter.seconds + CREDIT * waiter.ticket.arrived
        insort(self.order, waiter, key=_RANK)
        self._missing[waiter.missing_block][waiter] = None
        self.seconds += waiter.seconds

    def _unfile(self, waiter: Waiter) -> None:
        del self.order[self.order.index(waiter, bisect_left(self.order, waiter.rank, key=_RANK))]
        fellows = self._missing[block := waiter.missing_block]
        del fellows[waiter]
        if not fellows:
            del self._missing[block]
        self.seconds = self.seconds - waiter.seconds if self.order else 0.0
