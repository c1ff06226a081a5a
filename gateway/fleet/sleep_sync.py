"""Gateways in front of the same engines agree, through Redis, on who sleeps when.

    kvgate:v1:warden:WORKER   the gateway that may idle a model; WORKER is its first replica
    kvgate:v1:sleep:WORKER    "GATEWAY sleeping", "GATEWAY waking" or "GATEWAY awake"
    kvgate:v1:busy:WORKER     present while any gateway has work on it

Each key lasts only while it is renewed, so a gateway that is killed leaves nothing to clean up.
"""

import asyncio
import secrets
from collections.abc import Sequence

from engines.sleep.controller import Peers, SleepController
from engines.tasks import now
from engines.workers.worker import State, Worker
from gateway.redis_client import PREFIX, RedisClient

SYNC_SECONDS = 0.2
GRACE_SECONDS = 5 * SYNC_SECONDS
_WARDEN_MS, _NOTICE_MS, _BUSY_MS = 3000, 2000, 500
_ELECT = """
local warden = redis.call('GET', KEYS[1])
if warden and warden ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""


class SleepSync(Peers):
    def __init__(
        self, connection: RedisClient, workers: Sequence[Worker], sleep_controller: SleepController
    ) -> None:
        super().__init__()
        self._connection = connection
        self._workers = workers
        self._sleep_controller = sleep_controller
        self._name = secrets.token_hex(8)
        self._synced_at = 0.0
        self._wards: set[Worker] = set()
        self._closed: dict[Worker, str] = {}  # with what the other gateway is doing to it
        self._busy: set[Worker] = set()
        self._announced: dict[Worker, float] = {}
        self._wakes: dict[Worker, int] = {}

    def may_idle(self, worker: Worker) -> bool:
        return self._is_informed and worker in self._wards

    def have_closed(self, worker: Worker) -> bool:
        return self._is_informed and worker in self._closed

    def are_waking(self, worker: Worker) -> bool:
        return self._is_informed and self._closed.get(worker) == "waking"

    def have_let_go(self, worker: Worker) -> bool:
        """Without Redis, only the engine's own drain protects their requests."""
        if not (self._is_informed and _is_shared(worker)):
            return True
        heard = self._synced_at - self._announced.get(worker, self._synced_at) >= GRACE_SECONDS
        return heard and worker not in self._busy

    @property
    def _is_informed(self) -> bool:
        return not self._connection.problem and now() - self._synced_at < GRACE_SECONDS

    async def run(self) -> None:
        while True:
            if not self._connection.problem:
                async with self._connection.attempt():
                    await self._sync([worker for worker in self._workers if worker.can_sleep])
            await asyncio.sleep(SYNC_SECONDS)

    async def _sync(self, workers: Sequence[Worker]) -> None:
        began, pipeline = now(), self._connection.redis.pipeline(transaction=False)
        notices = {worker: notice for worker in workers if (notice := self._notice(worker))}
        for worker in workers:
            pipeline.eval(
                _ELECT, 1, _key("warden", self._first_replica(worker)), self._name, str(_WARDEN_MS)
            )
            pipeline.get(_key("sleep", worker))
            pipeline.exists(_key("busy", worker))
        for worker in workers:
            activity = worker.activity
            if activity.in_flight or activity.last_served > self._synced_at:
                pipeline.set(_key("busy", worker), 1, px=_BUSY_MS)
            if worker in notices:
                pipeline.set(
                    _key("sleep", worker), f"{self._name} {notices[worker]}", px=_NOTICE_MS
                )
        answers = iter(await pipeline.execute())

        self._wards, self._closed, self._busy = set(), {}, set()
        for worker in workers:
            self._hear(
                worker,
                next(answers),
                (next(answers) or b"").decode(errors="replace"),
                next(answers),
            )
        leaving = (worker for worker, notice in notices.items() if notice == "sleeping")
        self._announced = {worker: self._announced.get(worker, now()) for worker in leaving}
        self._wakes = {worker: worker.sleeper.wakes for worker in workers}
        self._synced_at = began

    def _notice(self, worker: Worker) -> str | None:
        if worker in self._sleep_controller.bound_for_sleep:
            return "sleeping"
        if worker.state is State.WAKING:
            return "waking"
        woke = worker.sleeper.wakes != self._wakes.get(worker, worker.sleeper.wakes)
        changed_its_mind = worker in self._announced and worker.is_up
        return "awake" if woke or changed_its_mind else None

    def _hear(self, worker: Worker, is_warden: int, notice: str, busy: int) -> None:
        if is_warden:
            self._wards.add(worker)
        if busy:
            self._busy.add(worker)
            worker.activity.last_used = now()
        gateway, _, news = notice.partition(" ")
        if gateway == self._name:
            return
        if news in ("sleeping", "waking"):
            self._closed[worker] = news
        if news in ("waking", "awake") and worker.state is State.ASLEEP:
            worker.sleeper.forget()  # that gateway sees to its weights

    def _first_replica(self, worker: Worker) -> Worker:
        model = next(iter(worker.models), None)
        replicas = (other for other in self._workers if model in other.models)
        return min(replicas, key=lambda replica: replica.identity, default=worker)


def _is_shared(worker: Worker) -> bool:
    return not (worker.launch and worker.launch.swaps)


def _key(kind: str, worker: Worker) -> str:
    return f"{PREFIX}:{kind}:{worker.identity}"
