"""A worker whose process the gateway starts, restarts and ends."""

import asyncio
from collections.abc import Sequence
from typing import NoReturn

from engines.errors import StartError
from engines.process.backoff import Restarts
from engines.process.log_capture import Output
from engines.process.tree import ProcessTree, running
from engines.tasks import first_of, now
from engines.vllm import diagnosis
from engines.vllm.client import EngineFault, Report
from engines.vllm.command import Launch
from engines.vllm.sleep import SleepPolicy
from engines.workers.worker import Patience, Restart, State, Wish, Worker

_WAITING = "waiting for its turn"


class Companion:
    """Something that runs along with a launched worker, and has a say in whether it may serve."""

    def before_start(self, worker: "LaunchedWorker") -> None:
        pass

    def on_line(self, worker: "LaunchedWorker", line: str) -> None:
        pass

    async def vet(self, worker: "LaunchedWorker", report: Report, output: Sequence[str]) -> None:
        """Raises StartError to keep it from serving."""


class LaunchedWorker(Worker):
    launch: Launch

    def __init__(
        self,
        launch: Launch,
        identity: str,
        patience: Patience,
        *,
        sleep_policy: SleepPolicy,
        expected_models: Sequence[str],
        companions: Sequence[Companion] = (),
    ) -> None:
        super().__init__(
            launch.name,
            identity,
            launch.endpoint,
            patience,
            sleep_policy=sleep_policy,
            expected_models=expected_models,
        )
        self.launch = launch
        self.output = Output(launch.log, launch.environment)
        self._companions = companions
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
        restarts = Restarts()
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
                if error.cause == diagnosis.UNREADABLE_UUID:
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
        output = self.output = Output(launch.log, launch.environment)
        self._enter(State.STARTING, "starting Python")
        self.sleeper.forget()
        for companion in self._companions:
            companion.before_start(self)
        launch.socket.unlink(missing_ok=True)  # vLLM won't bind over a stale one
        async with running(launch.command, launch.environment, output, self._on_line) as tree:
            self._tree = tree
            outcome = await self._until_started(tree)
            if isinstance(outcome, Report):
                for companion in self._companions:
                    await companion.vet(self, outcome, output.tail)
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

    async def _until_started(self, tree: ProcessTree) -> Report | int:
        """The first good probe, or else the exit status."""
        try:
            async with asyncio.timeout(self.patience.start_seconds):
                return await first_of(self.monitor.until_healthy(lambda _: None), tree.wait())
        except TimeoutError:
            tree.kill()
            raise diagnosis.too_slow(self.patience.start_seconds, self.detail) from None

    async def _until_exit(self, tree: ProcessTree) -> NoReturn:
        raise EngineFault(f"it {diagnosis.describe_exit(await tree.wait())}")

    def _on_line(self, line: str) -> None:
        for companion in self._companions:
            companion.on_line(self, line)
        if self.state is State.STARTING and (stage := diagnosis.stage(line)):
            self._enter(State.STARTING, stage)
