"""Lets gateways in front of the same engines agree, through Redis, on which workers sleep.

    kvgate:v1:warden:WORKER   the gateway that is elected to put a model's idle workers to sleep;
                              WORKER is the model's first worker
    kvgate:v1:sleep:WORKER    "GATEWAY sleeping", "GATEWAY waking" or "GATEWAY awake"
    kvgate:v1:busy:WORKER     present while any gateway has requests on the worker

Each key lasts only while it is renewed, so a gateway that is killed leaves nothing to clean up.
"""

import asyncio
import secrets
from collections.abc import Sequence, Set
from enum import StrEnum

from engines.lifecycle.peers import Peers
from engines.lifecycle.phases import AWAKE, Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker
from engines.tasks import now
from gateway.redis_client import PREFIX, RedisClient, RedisCommand

SYNC_SECONDS = 0.2
# After announcing a sleep, a gateway gives the others this long to hear of it.
GRACE_SECONDS = 5 * SYNC_SECONDS
_ELECTION_MS = 3000
_NOTICE_MS = 2000
_BUSY_MS = 500
_ELECT = """
local elected = redis.call('GET', KEYS[1])
if elected and elected ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""


class _Notice(StrEnum):
    SLEEPING = "sleeping"
    WAKING = "waking"
    AWAKE = "awake"


class SleepSync(Peers):
    def __init__(self, client: RedisClient, workers: WorkerPool) -> None:
        super().__init__()
        self._client = client
        self._workers = workers
        self._gateway_id = secrets.token_hex(8)
        self._synced_at = 0.0
        self._planned_sleeps: Set[Worker] = frozenset()
        self._announced_at: dict[Worker, float] = {}
        self._wakes_at_last_sync: dict[Worker, int] = {}
        # The next three attributes hold what was last read from Redis.
        self._elected_for: set[Worker] = set()
        self._others_notices: dict[Worker, str] = {}
        self._busy: set[Worker] = set()

    def announce_sleeps(self, workers: Set[Worker]) -> None:
        self._planned_sleeps = workers

    def may_idle(self, worker: Worker) -> bool:
        return self._is_up_to_date and worker in self._elected_for

    def are_moving(self, worker: Worker) -> bool:
        notice = self._others_notices.get(worker)
        return self._is_up_to_date and notice in (_Notice.SLEEPING, _Notice.WAKING)

    def are_waking(self, worker: Worker) -> bool:
        return self._is_up_to_date and self._others_notices.get(worker) == _Notice.WAKING

    def have_drained(self, worker: Worker) -> bool:
        # Without Redis the other gateways can't be asked, and vLLM's own drain must protect their
        # requests. A worker that swaps or may be stopped is never shared with another gateway.
        if not self._is_up_to_date or worker.may_stop or (worker.launch and worker.launch.swaps):
            return True
        announced_at = self._announced_at.get(worker, self._synced_at)
        return self._synced_at - announced_at >= GRACE_SECONDS and worker not in self._busy

    async def run(self) -> None:
        while True:
            await self._sync([worker for worker in self._workers.local if worker.can_sleep])
            await asyncio.sleep(SYNC_SECONDS)

    @property
    def _is_up_to_date(self) -> bool:
        return not self._client.problem and now() - self._synced_at < GRACE_SECONDS

    async def _sync(self, workers: Sequence[Worker]) -> None:
        """Read the other gateways' keys and renew this one's, in a single round trip."""
        began = now()
        notices = {worker: self._own_notice(worker) for worker in workers}
        commands: list[RedisCommand] = []
        for worker in workers:
            warden = _key("warden", self._first_of_model(worker))
            commands.append(elect(warden, self._gateway_id, _ELECTION_MS))
            commands += ("GET", _key("sleep", worker)), ("EXISTS", _key("busy", worker))
        for worker, notice in notices.items():
            if worker.activity.is_busy or worker.activity.last_served_at > self._synced_at:
                commands.append(("SET", _key("busy", worker), 1, "PX", _BUSY_MS))
            if notice:
                entry = f"{self._gateway_id} {notice}"
                commands.append(("SET", _key("sleep", worker), entry, "PX", _NOTICE_MS))
        if (answers := await self._client.send(*commands)) is None:
            return

        had_notices = any(self._others_notices.values())
        self._elected_for, self._others_notices, self._busy = set(), {}, set()
        for number, worker in enumerate(workers):
            self._take_in(worker, *answers[3 * number : 3 * number + 3])
        self._announced_at = {
            worker: self._announced_at.get(worker, now())
            for worker, notice in notices.items()
            if notice is _Notice.SLEEPING
        }
        self._wakes_at_last_sync = {worker: worker.sleeper.wakes for worker in workers}
        self._synced_at = began
        if had_notices or self._planned_sleeps or any(self._others_notices.values()):
            self.on_news()

    def _own_notice(self, worker: Worker) -> _Notice | None:
        if worker in self._planned_sleeps:
            return _Notice.SLEEPING
        if worker.phase is Phase.WAKING:
            return _Notice.WAKING
        wakes = worker.sleeper.wakes
        has_woken = wakes != self._wakes_at_last_sync.get(worker, wakes)
        sleep_was_called_off = worker in self._announced_at and worker.phase in AWAKE
        return _Notice.AWAKE if has_woken or sleep_was_called_off else None

    def _take_in(self, worker: Worker, is_elected: int, entry: bytes | None, is_busy: int) -> None:
        if is_elected:
            self._elected_for.add(worker)
        if is_busy:
            self._busy.add(worker)
            worker.activity.note_use(now())
        gateway_id, _, notice = (entry or b"").decode(errors="replace").partition(" ")
        if gateway_id == self._gateway_id:
            return
        self._others_notices[worker] = notice
        # Another gateway is waking this engine or has woken it, and reloads its weights. Forget the
        # sleep, so that this gateway does not reload them too.
        if notice in (_Notice.WAKING, _Notice.AWAKE) and worker.phase is Phase.ASLEEP:
            worker.sleeper.forget()

    def _first_of_model(self, worker: Worker) -> Worker:
        same_model = self._workers.same_model_as(worker)
        return min(same_model, key=lambda other: other.identity, default=worker)


def elect(key: str, candidate: str, milliseconds: int) -> RedisCommand:
    """Take or renew a key, unless another candidate holds it. The answer says whether it worked."""
    return "EVAL", _ELECT, 1, key, candidate, milliseconds


def _key(kind: str, worker: Worker) -> str:
    return f"{PREFIX}:{kind}:{worker.identity}"
