"""Holds each key and person to their budgets, by reserving a request's tokens before it starts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from engines.tasks import now
from gateway.access import grants
from gateway.access.grants import Balance, Grant
from gateway.access.shared_budgets import Post, SharedBudgets
from gateway.access.waiting import WaitingLine
from gateway.config.keys import NamedKey
from gateway.errors import BudgetSpent, OverQuota
from gateway.priority import Priority
from gateway.redis_client import RedisClient
from gateway.request.demand import TokenDemand
from gateway.usage.ledger import Day, Ledger
from gateway.usage.store import DAY_SECONDS, seconds_until

# A request that waits for tokens gets a 429 once its key's queue has not moved for this long.
WAIT_SECONDS = 10


class Budget(NamedTuple):
    """A key's or person's token budget for this day or month, and how much of it is spent."""

    period: str
    tokens: int
    spent: int
    ends_at: int

    @property
    def tokens_left(self) -> int:
        return max(0, self.tokens - self.spent)


@dataclass(eq=False, slots=True)
class Reservation:
    """One request's claim on the budget of its key, or of its person."""

    account: str
    # This looks the key up afresh, since it may be edited, and raises if it has been revoked.
    key: Callable[[], NamedKey]
    priority: Priority
    demand: TokenDemand
    context_tokens: int | None
    # A batch's request waits for the budget to renew, rather than have its answer cut short.
    is_batch: bool
    grant: Grant | None = None


class _KeyReservations(WaitingLine):
    def __init__(self) -> None:
        super().__init__()
        self.grants: dict[Reservation, Grant] = {}
        self.last_wait_ended_at = -math.inf


class Budgets:
    def __init__(self, ledger: Ledger, data_folder: Path, redis: RedisClient | None) -> None:
        self.shared = SharedBudgets(self._own_post, data_folder, redis)
        self._ledger = ledger
        self._reservations: defaultdict[str, _KeyReservations] = defaultdict(_KeyReservations)

    async def try_reserve(self, reservation: Reservation) -> bool:
        """Reserve the tokens and return True, or return False if running requests hold them.

        Raise BudgetSpent if too few are left. The caller must always `release` the reservation.
        """
        name, key = reservation.account, reservation.key()
        if not (key.tokens_per_day or key.tokens_per_month):
            return True
        own, held = self._own_post(name), self._reservations[name]
        offer = self._grant(reservation, key, own)
        if not offer or held.has_waiters_above(reservation.priority):
            return False
        held.grants[reservation] = offer
        await self.shared.exchange(name)
        # Check again with the other gateways' reservations, which the exchange has just fetched.
        if not (confirmed := self._grant(reservation, key, own)):
            self.release(reservation)
            return False
        smaller = confirmed if confirmed.tokens < offer.tokens else offer
        reservation.grant = held.grants[reservation] = smaller
        return True

    async def wait_to_reserve(self, reservation: Reservation, queue_seconds: float) -> None:
        name, held = reservation.account, self._reservations[reservation.account]
        # WAIT_SECONDS does not apply to background work, nor to a request that waits behind it.
        priorities = {each.priority for each in (reservation, *held.grants)}
        is_patient, began = reservation.key().queue or Priority.BACKGROUND in priorities, now()

        async def try_again() -> bool:
            await self.shared.exchange(name)
            if await self.try_reserve(reservation):
                held.last_wait_ended_at = now()
                return True
            if not is_patient and now() - max(began, held.last_wait_ended_at) > WAIT_SECONDS:
                raise _reserved_by_others(reservation.key())
            return False

        if not await held.wait(reservation.priority, try_again, queue_seconds):
            raise _reserved_by_others(reservation.key())

    def release(self, reservation: Reservation) -> None:
        """Free the reserved tokens. Record the usage first, or the spent ones would look free."""
        held = self._reservations[reservation.account]
        if held.grants.pop(reservation, None):
            self.shared.post_soon(reservation.account)
            if reservation.grant:
                held.room_was_made.set()

    def forget_idle(self) -> None:
        for account, held in list(self._reservations.items()):
            if not (held.grants or any(held.waiting.values())):
                del self._reservations[account]
                self.shared.posts.pop(account, None)

    def _own_post(self, account: str) -> Post:
        day, held = self._ledger.today(), self._reservations[account].grants.values()
        return Post(
            day.number,
            day.origin,
            spent=day.tokens_by_origin(account)[day.origin],
            reserved=sum(grant.tokens for grant in held),
            margin=max((grant.margin for grant in held), default=0),
        )

    def _grant(self, reservation: Reservation, key: NamedKey, own: Post) -> Grant | None:
        name, demand, context = reservation.account, reservation.demand, reservation.context_tokens
        day, posts = self._ledger.today(), [own, *self.shared.posts.get(name, ())]
        spent = day.tokens_by_origin(name)
        # This gateway's spending is taken from the snapshot `own`, and not from the ledger. A
        # request that has ended since would otherwise count twice, as reserved and as spent.
        del spent[own.origin]
        for post in posts:
            if post.day == day.number:
                spent[post.origin] = max(spent[post.origin], post.spent)
        reserved, margin = sum(post.reserved for post in posts), max(post.margin for post in posts)
        budget = min(budgets_of(key, day, spent.total()), key=attrgetter("tokens_left"))
        balance = Balance(budget.tokens, budget.spent, reserved, margin)
        if not grants.is_affordable(demand, balance) or (
            reservation.is_batch and grants.is_better_tomorrow(demand, balance, context)
        ):
            raise _spent(key, budget)
        return grants.grant(demand, balance, context, reservation.priority is Priority.BACKGROUND)


def budgets_of(key: NamedKey, day: Day, spent_today: int) -> Iterator[Budget]:
    """Yield the month's budget, then the day's. If both are spent, a refusal names the first."""
    if key.tokens_per_month:
        spent = day.earlier_in_month[key.account] + spent_today
        yield Budget("month", key.tokens_per_month, spent, day.next_month * DAY_SECONDS)
    if key.tokens_per_day:
        yield Budget("day", key.tokens_per_day, spent_today, day.ends_at)


def _reserved_by_others(key: NamedKey) -> OverQuota:
    cause = f"{key.title} has running requests that have reserved the rest of its tokens."
    return OverQuota(f"{cause} A request reserves as many as its limit on the output allows.", 1)


def _spent(key: NamedKey, budget: Budget) -> BudgetSpent:
    whole = f"its {budget.tokens} tokens of this {budget.period}"
    cause = f"has used {whole}"
    if budget.tokens_left:
        cause = f"has {budget.tokens_left} of {whole} left, too few for this"
    renews_on = datetime.fromtimestamp(budget.ends_at, UTC).date()
    renewal = f"The next {budget.period} begins at 00:00 UTC on {renews_on}."
    return BudgetSpent(f"{key.title} {cause}. {renewal}", seconds_until(budget.ends_at))
