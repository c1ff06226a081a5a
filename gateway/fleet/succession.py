"""Keeps the engines running while an ASGI server replaces the processes that share them.

Engines end with the process that launched them, the leader. A handover goes like this:

1. The leader says that it is leaving. The followers queue new requests, and finish running ones.
2. The leader stops the engines and exits. If it is killed, the handover begins here.
3. The newest follower becomes the leader, and launches the engines on the same sockets.
"""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from engines.errors import SetupError
from engines.sleep.controller import SleepController
from engines.supervisor import Supervisor
from engines.tasks import background, cancel
from engines.workers.pool import WorkerPool
from engines.workers.worker import Worker
from gateway.config import Settings
from gateway.fleet.reconciler import Reconciler
from gateway.fleet.run_dir import RunDir

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class _Notice(msgspec.Struct):
    """What the leader tells the followers, through a file in the run folder."""

    format: int = 1
    is_leaving: bool = False
    # The cause and the hint for each worker that the leader has given up on, by its name.
    failures: dict[str, tuple[str, str]] = {}


class Succession:
    def __init__(
        self,
        settings: Settings,
        run_dir: RunDir,
        workers: WorkerPool,
        *,
        reconciler: Reconciler,
        sleep_controller: SleepController,
        stopping: asyncio.Event,
    ) -> None:
        """`stopping` is set once this process has been told to exit."""
        self._settings = settings
        self._run_dir = run_dir
        self._workers = workers
        self._reconciler = reconciler
        self._sleep_controller = sleep_controller
        self._stopping = stopping
        self._must_take_over = not run_dir.leads
        self._notice_path = run_dir.path / "leader.json"
        self._started_path = run_dir.path / "started"

    @asynccontextmanager
    async def taking_part(self, supervisor: Supervisor) -> AsyncIterator[None]:
        """Follow or lead for the length of the block."""
        task = supervisor.start("succession", self._run)
        try:
            yield
        finally:
            await cancel([task])
            if self._run_dir.leads:
                with suppress(OSError):
                    await asyncio.to_thread(self._write, self._notice(is_leaving=True))

    async def note_started(self) -> None:
        await asyncio.to_thread(self._started_path.touch)

    async def until_others_have_started(self) -> None:
        """Wait until this is a follower in a gateway that has already begun to serve.

        Such a process need not wait for engines that are restarting, as its requests can. uvicorn
        abandons a rolling restart if a new process takes more than a few seconds to start.
        """
        if not self._must_take_over:
            await asyncio.Future()
        while not await asyncio.to_thread(self._started_path.exists):
            await asyncio.sleep(_POLL_SECONDS)
        # Leave time for the first probe of the attached engines.
        await asyncio.sleep(10 * _POLL_SECONDS)

    async def _run(self) -> None:
        while not self._run_dir.leads:
            await self._follow()
            await asyncio.sleep(_POLL_SECONDS)
        async with background(self._keep_publishing()):
            if self._must_take_over:
                log.info("The process that ran the engines has left, so this one takes over")
                self._sleep_controller.take_control_of_idle_sleep()
                await self._reconciler.take_over(self._settings)
                self._must_take_over = False
                await self.note_started()
            await asyncio.Future()

    async def _follow(self) -> None:
        run_dir, launched = self._run_dir, self._launched()
        notice = await asyncio.to_thread(self._read)
        is_stopping = self._stopping.is_set()
        # A process that is stopping can't wait for the next engines, so it goes on using these.
        must_wait = notice.is_leaving and not is_stopping
        self._sleep_controller.hold(launched if must_wait else ())
        is_busy = any(worker.accepts_requests or worker.activity.in_flight for worker in launched)
        await asyncio.to_thread(run_dir.set_following, is_busy or not must_wait)

        await asyncio.to_thread(run_dir.refuse_to_lead if is_stopping else run_dir.try_to_lead)
        is_abandoned = is_stopping and not await asyncio.to_thread(run_dir.has_leader_or_candidate)
        for worker in launched:
            if is_abandoned:
                worker.give_up(SetupError("The gateway is shutting down.", ""))
            elif failure := notice.failures.get(worker.name):
                worker.give_up(SetupError(*failure))
            else:
                self._reconciler.revive(worker)

    async def _keep_publishing(self) -> None:
        published = None
        while True:
            notice = self._notice(is_leaving=False)
            if notice != published:
                await asyncio.to_thread(self._write, notice)
                published = notice
            await asyncio.sleep(_POLL_SECONDS)

    def _launched(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.endpoint.socket]

    def _notice(self, *, is_leaving: bool) -> _Notice:
        errors = {worker.name: worker.status.error for worker in self._workers if worker.launch}
        failures = {name: (error.cause, error.hint) for name, error in errors.items() if error}
        return _Notice(is_leaving=is_leaving, failures=failures)

    def _read(self) -> _Notice:
        with suppress(FileNotFoundError):
            return msgspec.json.decode(self._notice_path.read_bytes(), type=_Notice)
        return _Notice()

    def _write(self, notice: _Notice) -> None:
        with tempfile.NamedTemporaryFile(dir=self._run_dir.path, delete=False) as draft:
            draft.write(msgspec.json.encode(notice))
        Path(draft.name).replace(self._notice_path)
