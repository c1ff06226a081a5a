"""A worker whose process the gateway starts, restarts and ends."""

import asyncio
from collections.abc import Sequence
from typing import NoReturn

from engines.errors import StartError, UnreadableGpuUuid
from engines.process.backoff import RestartBackoff
from engines.process.log_capture import LogCapture
from engines.process.tree import ProcessTree, run_process
from engines.tasks import first_of, now
from engines.vllm import diagnosis
from engines.vllm.client import EngineFault, ProbeResult
from engines.vllm.command import Launch
from engines.vllm.sleep import SleepPolicy
from engines.workers.worker import Restart, State, Timeouts, Wish, Worker

_WAITING = "waiting for its turn"


class WorkerHook:
    """Something that runs along with a launched worker, and has a say in whether it may serve."""

    def before_start(self, worker: "LaunchedWorker") -> None:
        pass

    def on_line(self, worker: "LaunchedWorker", line: str) -> None:
        pass

    async def validate(
        self, worker: "LaunchedWorker", report: ProbeResult, output: Sequence[str]
    ) -> None:
        """Raises StartError to keep it from serving."""


class LaunchedWorker(Worker):
    launch: Launch

    def __init__(
        self,
        launch: Launch,
        identity: str,
        timeouts: Timeouts,
        *,
        sleep_policy: SleepPolicy,
        expected_models: Sequence[str],
        hooks: Sequence[WorkerHook] = (),
    ) -> None:
        super().__init__(
            launch.name,
            identity,
            launch.endpoint,
            timeouts,
            sleep_policy=sleep_policy,
            expected_models=expected_models,
        )
        self.launch = launch
        self.output = LogCapture(launch.log, launch.environment)
        self._hooks = hooks
        self._tree: ProcessTree | None = None
        self.ask(Wish.SLEEP, _WAITING)

    @property
    def pid(self) -> int | None:
        return self._tree.pid if self._tree else None

    def roll(self, why: str) -> None:
        """Ask for a restart that lets running requests end first."""
        if self.is_up:
            self.restart_reason = why

    async def _live(self) -> None:
        restarts = RestartBackoff()
        while True:
            self._expected |= self.launch.swaps  # only a waiting request can win it room
            await self._obey_until_serve(State.STARTING)
            try:
                delay = restarts.after_serving(await self._live_once())
            except StartError as error:
                if (retry := restarts.after_failed_start(error.attempts)) is None:
                    self.gave_up, self._expected = error.report(self.name, self.launch.log), False
                    self._enter(State.FAILED, f"gave up. {error.cause} See {self.launch.log}")
                    return
                if isinstance(error, UnreadableGpuUuid):
                    self.launch = self.launch.with_gpu_indices()
                delay = retry
                self._enter(State.FAILED, f"{error.cause} Trying again in {delay:g} s.")
            finally:
                self.ask(Wish.SLEEP, _WAITING)
            await asyncio.sleep(delay)
            self.restarts += 1

    async def _live_once(self) -> float:
        """Start the process, serve until it fails, and end it. Return how long it served."""
        launch = self.launch
        output = self.output = LogCapture(launch.log, launch.environment)
        self._enter(State.STARTING, "starting Python")
        self.sleeper.forget()
        for hook in self._hooks:
            hook.before_start(self)
        launch.socket.unlink(missing_ok=True)  # vLLM won't bind over a stale one
        async with run_process(launch.command, launch.environment, output, self._on_line) as tree:
            self._tree = tree
            outcome = await self._until_started(tree)
            if isinstance(outcome, ProbeResult):
                for hook in self._hooks:
                    await hook.validate(self, outcome, output.tail)
                began = now()
                try:
                    await first_of(self._serve(outcome), self._until_exit(tree))
                except Restart:
                    self._go_down(State.STARTING, "restarting")
                except EngineFault as fault:
                    self._fail(EngineFault(f"{fault}; restarting it. See {launch.log}"))
                    tree.kill()
                return now() - began
        raise diagnosis.diagnose(output.tail, outcome)

    async def _until_started(self, tree: ProcessTree) -> ProbeResult | int:
        """The first good probe, or else the exit status."""
        try:
            async with asyncio.timeout(self.timeouts.start_seconds):
                return await first_of(self.monitor.until_healthy(lambda _: None), tree.wait())
        except TimeoutError:
            tree.kill()
            raise diagnosis.too_slow(self.timeouts.start_seconds, self.detail) from None

    async def _until_exit(self, tree: ProcessTree) -> NoReturn:
        raise EngineFault(f"it {diagnosis.describe_exit(await tree.wait())}")

    def _on_line(self, line: str) -> None:
        for hook in self._hooks:
            hook.on_line(self, line)
        if self.state is State.STARTING and (stage := diagnosis.stage(line)):
            self._enter(State.STARTING, stage)
