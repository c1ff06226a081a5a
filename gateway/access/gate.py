"""Takes a request through the gateway's limits and its key's, and charges the key at its end."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker
from engines.supervisor import Supervisor
from engines.tasks import cancel, now
from gateway.access.admission import Admission
from gateway.access.budgets import Budgets, Reservation
from gateway.access.limits import KeyLimiter, Slot
from gateway.access.shared_limits import SharedLimits
from gateway.config import Settings
from gateway.config.keys import NamedKey, Person
from gateway.config.live import LiveSettings
from gateway.errors import BudgetSpent
from gateway.priority import Priority
from gateway.redis_client import RedisClient
from gateway.request.demand import TokenDemand
from gateway.usage.ledger import Ledger
from gateway.usage.record import RequestRecord, find_usage
from gateway.usage.store import seconds_until
from gateway.usage.unseen import DetachedResponses, OutputCounters

# The limits forget idle keys and people this often, or their tables would grow without end.
FORGET_SECONDS = 600


class Gate:
    def __init__(
        self,
        settings: LiveSettings,
        workers: WorkerPool,
        redis: RedisClient | None,
        supervisor: Supervisor,
    ) -> None:
        folder = settings.current.data_folder
        self._shared_limits = SharedLimits(redis) if redis else None
        self._supervisor = supervisor
        self._late_charges: set[asyncio.Task[None]] = set()
        self.settings = settings
        self.admission = Admission(settings)
        self.limiter = KeyLimiter(self._shared_limits)
        self.ledger = Ledger(folder, redis)
        self.budgets = Budgets(self.ledger, folder, redis)
        self.detached = DetachedResponses()
        self.output_counters = OutputCounters()
        workers.subscribe(self.output_counters)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load today's usage, and then keep saving it to disk and sharing it through Redis."""
        async with AsyncExitStack() as stack:
            enter, supervisor = stack.enter_async_context, self._supervisor
            await enter(self.ledger.running(supervisor))
            await enter(self.budgets.shared.syncer.running("budget exchange", supervisor))
            if self._shared_limits:
                await enter(self._shared_limits.syncer.running("Redis rate limits", supervisor))
            stack.push_async_callback(cancel, self._late_charges)
            stack.push_async_callback(cancel, [supervisor.start("idle accounts", self._forget)])
            yield

    def admit(
        self, record: RequestRecord, key: NamedKey, current_key: Callable[[], NamedKey]
    ) -> "Permit":
        """Count a request as in flight, or raise Busy. The result is for a `with` block.

        `current_key` looks the request's key up again, and raises once it is no longer valid.
        """
        self.admission.enter(record.priority is Priority.BACKGROUND)
        return Permit(self, record, key, self.settings.current, current_key)

    def charge_later(self, charge: Coroutine[Any, Any, None]) -> None:
        self._late_charges.add(task := self._supervisor.start_once("late charge", charge))
        task.add_done_callback(self._late_charges.discard)

    async def _forget(self) -> None:
        while True:
            await asyncio.sleep(FORGET_SECONDS)
            self.limiter.forget_idle()
            self.budgets.forget_idle()
            await self.budgets.shared.sweep()


class Permit(Struct):
    """Holds one request's slots and reserved tokens, and charges its key when it ends."""

    _gate: Gate
    record: RequestRecord
    # `_key` was looked up under `_key_settings`, and is looked up again if the settings change.
    _key: NamedKey
    _key_settings: Settings
    _current_key: Callable[[], NamedKey]
    demand: TokenDemand | None = None
    # A request made for a person takes a slot and a reservation from both the person and the key.
    _slots: tuple[Slot, ...] = ()
    _reservations: tuple[Reservation, ...] = ()
    # The slots are released when this reaches 0. A `background: true` response outlives its
    # request, and is a second holder until the engine ends it.
    _holders: int = 1
    _opening: bytes = b""
    _has_unseen_output: bool = False
    # If the reply has no token counts, its output is taken to be the decode steps that `_worker`
    # has run meanwhile. `_output_before` is that worker's count when the request was sent.
    _worker: Worker | None = None
    _output_before: float = 0.0

    def __enter__(self) -> "Permit":
        return self

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        if not self._holders:
            self._gate.admission.leave(self.record.priority is Priority.BACKGROUND)
            for slot in self._slots:
                self._gate.limiter.release(slot)

    def key(self) -> NamedKey:
        """Return the key as it is now. Raise Unauthorized if it is revoked or has expired."""
        settings = self._gate.settings.current
        # Looking a key up costs a hash, and only new settings or an expiry can change the result.
        if settings is not self._key_settings or self._key.expires:
            self._key, self._key_settings = self._current_key(), settings
        return self._key

    def act_for(self, user: str) -> Person:
        """Put the request under a person's limits too. Raise if the key has too many people."""
        key, day = self.key(), self._gate.ledger.today()
        users = day.users[key.name]
        if key.per_user and user not in users and len(users) >= key.per_user.max_users:
            cause = f"{key.title} has served {len(users)} people today (max_users)."
            raise BudgetSpent(cause, seconds_until(day.ends_at))
        users.add(user)
        self.record.user = user
        return key.for_user(user)

    async def take_slots(self, *, is_follow_up: bool) -> None:
        """Count the request under the rate limits, which may mean a wait or OverQuota."""
        gate, record = self._gate, self.record
        for key, current_key in self._payers():
            # A key may have been given `per_user` while this request waited for its slot.
            has_slot = any(slot.account == key.account for slot in self._slots)
            if (key.max_concurrent or key.requests_per_minute) and not has_slot:
                slot = Slot(key.account, current_key, record.priority, is_follow_up)
                self._slots += (slot,)
                record.queue += await gate.limiter.take(slot, gate.settings.current)

    async def reserve(self, context_tokens: int | None, *, is_batch: bool) -> int | None:
        """Reserve the tokens of `demand`, and return the limit that the output needs, if any."""
        assert self.demand
        budgets, record, demand, output_cap = self._gate.budgets, self.record, self.demand, None
        self._release_reservations()
        for key, current_key in self._payers():
            owner, began = (key.account, current_key, record.priority), now()
            reservation = Reservation(*owner, demand, context_tokens, is_batch)
            self._reservations += (reservation,)
            if not await budgets.try_reserve(reservation):
                seconds = self._gate.settings.current.queue_timeout
                await budgets.wait_to_reserve(reservation, seconds)
                record.queue += now() - began
            if reservation.grant and (limit := reservation.grant.output_limit):
                demand, output_cap = replace(demand, output_limit=limit), limit
        return output_cap

    def _payers(self) -> Iterator[tuple[NamedKey, Callable[[], NamedKey]]]:
        """Yield the person, then the key, so that a waiting person holds no slot of the key."""
        if user := self.record.user:
            yield self._key.for_user(user), lambda: self._current_key().for_user(user)
        yield self._key, self._current_key

    def _release_reservations(self) -> None:
        for reservation in self._reservations:
            self._gate.budgets.release(reservation)
        self._reservations = ()

    def begin_attempt(self, worker: Worker) -> None:
        """Note that the request goes to this worker, or raise if its key may no longer start it."""
        # A key that is revoked in mid-answer may still fail over, so that the answer is finished.
        if self.record.first_token is None:
            self.key()
        self._worker, self._output_before = worker, self._gate.output_counters.reading(worker)

    def note_opening(self, worker: Worker, opening: bytes) -> None:
        """Note the first bytes of a successful reply, to follow `background: true` responses."""
        # `demand` is None only if the request fetches or cancels a stored response.
        if self.demand is None:
            self._gate.detached.note_fetched(worker, opening)
            return
        self._gate.detached.note_new(worker, opening)
        if self.demand.is_detached:
            self._opening = opening

    def note_missing_counts(self, *, shows_output: bool) -> None:
        """Note that the reply ends without final token counts, as when its client has left."""
        # With `n` above 1, a chunk's running counts cover only one of the answers.
        has_several = self.demand is not None and self.demand.sequences > 1
        self._has_unseen_output = has_several or not shows_output

    def charge(self) -> None:
        """Charge a request whose reply has ended, now or as soon as its output is known."""
        demand = self.demand
        is_estimated = self.record.tokens_estimated and demand and demand.sequences
        if demand and is_estimated and (demand.is_detached or self._has_unseen_output):
            self._holders += demand.is_detached
            self._gate.charge_later(self._measure_and_charge(demand))
        else:
            self._charge()

    def _charge(self) -> None:
        record, demand = self.record, self.demand
        if record.tokens_estimated and demand and demand.prompts > 1:
            record.prompt_tokens = max(record.prompt_tokens or 0, demand.prompt_tokens)
        self._gate.ledger.add(record)
        self._release_reservations()

    async def _measure_and_charge(self, demand: TokenDemand) -> None:
        gate, record, worker = self._gate, self.record, self._worker
        assert worker
        ending: bytes | None = b""
        measured = None
        try:
            if demand.is_detached:
                with self:
                    seconds = gate.settings.current.request_timeout
                    ending = await gate.detached.until_ended(worker, self._opening, seconds)
            if usage := find_usage(ending or b""):
                record.note_usage(usage)
                record.tokens_estimated = False
            elif ending is not None or not self._reservations:
                before = self._output_before
                measured = await gate.output_counters.tokens_since(worker, before, demand.sequences)
        finally:
            if record.tokens_estimated:
                due = self._output_due(demand, measured)
                record.output_tokens = max(record.output_tokens or 0, due)
            self._charge()

    def _output_due(self, demand: TokenDemand, measured: int | None) -> int:
        """Return the output tokens to charge. If none were measured, charge all those reserved."""
        if grants := [each.grant for each in self._reservations if each.grant]:
            reserved = min(grant.tokens - grant.margin for grant in grants) - demand.prompt_tokens
            return reserved if measured is None else min(measured, reserved)
        if demand.output_limit is None:
            return measured or 0
        return min(measured or 0, demand.output_limit * demand.sequences)
