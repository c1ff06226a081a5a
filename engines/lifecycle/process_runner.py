"""Starts, restarts and ends the process of a launched worker."""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NoReturn, cast

from engines.backoff import Backoff
from engines.errors import OutOfResources, StartError, UnreadableGpuUuid
from engines.lifecycle.deep_sleep import DeepSleepRunner
from engines.lifecycle.health import Hung
from engines.lifecycle.launched import DORMANT_DETAIL, PENDING_DETAIL, LaunchedWorker
from engines.lifecycle.phases import Desired, Goal, Phase, State
from engines.lifecycle.remote import MirrorRunner
from engines.lifecycle.runner import WorkerRunner
from engines.lifecycle.worker import Worker
from engines.process.restarts import keep_restarting
from engines.process.tree import STOP_GRACE_SECONDS, ProcessTree, run_process
from engines.supervisor import describe_crash
from engines.tasks import background, first_of, now
from engines.text import one_line
from engines.vllm import diagnosis
from engines.vllm.client import EngineFault, ProbeResult
from engines.vllm.secret_flags import without_secrets

log = logging.getLogger(__name__)

# After this many starts in a row have failed, requests get a 503 with the cause, and do not wait.
MAX_AWAITED_STARTS = 2
# When a start on demand has failed, requests get its cause at once for this long, and none of them
# starts the process again. The time doubles with each further failure.
FIRST_REFUSAL_SECONDS = 60.0
MAX_REFUSAL_SECONDS = 3600.0
EXIT_STATUS_SECONDS = 0.5

_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM}


class ProcessRunner(DeepSleepRunner):
    def __init__(self, worker: LaunchedWorker) -> None:
        super().__init__(worker)
        # How far the current start has come.
        self._stage = ""
        # How many starts have failed since the engine last served, and why the last of them did.
        self._failed_starts = 0
        self._last_start_failure = ""
        self._refusals = Backoff(FIRST_REFUSAL_SECONDS, MAX_REFUSAL_SECONDS)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            if self._worker.is_spare:
                for hook in self._worker.hooks:
                    hook.detach(self._worker)

    async def _keep_serving(self) -> NoReturn:
        worker = self._worker
        async with background(*(hook.accompany(worker) for hook in worker.hooks)):
            while True:
                await first_of(self._keep_starting(), worker.until(lambda: worker.desired.error))
                if error := worker.desired.error:
                    self._enter(Phase.STOPPED, keeps_queue=False)
                    self._enter(Phase.BACKING_OFF, f"gave up. {one_line(error.cause)}", error=error)
                    await self._back_off(None)

    async def _keep_starting(self) -> NoReturn:
        worker, log_file = self._worker, self._worker.launch.log
        while True:
            try:
                await keep_restarting(self._run_once, self._pause)
            except StartError as error:
                report = error.report(worker.name, log_file)
                if worker.starts_on_demand:
                    log.error("%s", report)
                    await self._refuse_requests(error)
                else:
                    detail = f"gave up. {error.cause} See {log_file}"
                    self._enter(Phase.BACKING_OFF, detail, keeps_queue=False, error=report)
                    await self._back_off(None)

    async def _pause(self, seconds: float, error: StartError | None) -> None:
        """Wait after a failure. A process that was told to end needs no pause."""
        worker = self._worker
        if error:
            # Clients are waiting for a model that starts on demand, so it gets at most one retry.
            attempts = min(error.attempts, MAX_AWAITED_STARTS)
            if worker.starts_on_demand and self._failed_starts >= attempts:
                raise error
            keeps_queue = worker.status.keeps_queue and self._failed_starts < MAX_AWAITED_STARTS
            detail = f"{error.cause} Trying again in {seconds:g} s."
            self._enter(Phase.BACKING_OFF, detail, keeps_queue=keeps_queue)
            if isinstance(error, UnreadableGpuUuid):
                worker.launch = await asyncio.to_thread(worker.launch.with_gpu_indices)
            await self._back_off(seconds)
        elif worker.state is State.FAILED:
            self._enter(Phase.BACKING_OFF, worker.status.detail)
            await self._back_off(seconds)

    async def _refuse_requests(self, error: StartError) -> None:
        worker, seconds = self._worker, self._refusals.next_seconds()
        worker.public_failure = "It failed to start." + f" {error.cause}" * error.is_public
        detail = f"{error.cause} Fix: {error.hint} No request starts it for {seconds:g} s"
        self._enter(Phase.BACKING_OFF, f"{detail}. See {worker.launch.log}", keeps_queue=False)
        await self._back_off(seconds)
        worker.public_failure = None

    async def _back_off(self, seconds: float | None) -> None:
        """Wait before the next start, unless an operator asks for a restart."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._next_order([Goal.RESTART])

    async def _until_start_is_desired(self) -> None:
        worker = self._worker
        is_replaced = worker.phase in (Phase.STARTING, Phase.BACKING_OFF)
        is_restart = worker.phase is Phase.STARTING or worker.desired.goal is Goal.RESTART
        if worker.starts_on_demand and not is_restart:
            self._enter(Phase.DORMANT, self._with_cause(DORMANT_DETAIL), keeps_queue=True)
        else:
            # A worker that swaps with others on a GPU is given memory only when a request waits for
            # it. So requests must be able to queue for it while it has no process.
            keeps_queue = (
                worker.status.keeps_queue or worker.launch.swaps or worker.starts_on_demand
            )
            self._enter(Phase.PENDING, self._with_cause(PENDING_DETAIL), keeps_queue=keeps_queue)
        await self._next_order([Goal.SERVE])
        worker.restarts += is_replaced

    async def _run_once(self) -> float | None:
        """Start the process when told to, and serve until it fails or is told to end.

        Return how many seconds it served, or None if the start was called off. Raise StartError if
        it did not start for any other reason.
        """
        worker = self._worker
        await self._until_start_is_desired()
        try:
            if not await self._until_free_to_start():
                self._enter(Phase.STOPPING, f"stopping ({worker.desired.reason})")
                return None
            self._enter_stage("starting Python")
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(worker.timeouts.start_seconds):
                    tree = await stack.enter_async_context(self._process())
                outcome = await first_of(self._until_started(tree), self._until_called_off())
                if isinstance(outcome, Desired):
                    if outcome.goal is Goal.STOP:
                        self._enter(Phase.STOPPING, f"stopping ({outcome.reason})")
                    tree.kill()
                    if worker.phase is Phase.STARTING and (fault := worker.hook_fault()):
                        raise fault
                    return None
                if isinstance(outcome, ProbeResult):
                    return await self._serve_process(tree, outcome)
            raise diagnosis.diagnose(worker.output.tail, outcome)
        except Exception as error:
            if worker.phase is not Phase.STARTING:
                raise
            failure = error if isinstance(error, StartError) else self._unexpected(error)
            self._failed_starts += 1
            self._last_start_failure = failure.cause
            if any(hook.mends_start(worker) for hook in worker.hooks):
                failure.attempts = max(failure.attempts, self._failed_starts + 1)
            raise failure from None
        finally:
            worker.pid = None
            worker.sleeper.note_process_ended()
            worker.adapters.note_new_process()
            for hook in worker.hooks:
                hook.after_exit(worker)

    async def _until_free_to_start(self) -> bool:
        """Wait for whatever the hooks need. Return False if the start is called off meanwhile."""
        worker, seconds = self._worker, self._worker.timeouts.start_seconds

        def is_called_off() -> bool:
            return worker.desired.goal is Goal.STOP

        try:
            async with asyncio.timeout(seconds):
                while (obstacle := worker.start_obstacle()) and not is_called_off():
                    self._enter_stage(obstacle)
                    await worker.until(
                        lambda: worker.start_obstacle() != self._stage or is_called_off()
                    )
        except TimeoutError:
            cause = f"After {seconds:g} s it was still {self._stage}."
            raise StartError(cause, "do that sooner, or raise --start-timeout.") from None
        return not obstacle

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[ProcessTree]:
        worker = self._worker
        for hook in worker.hooks:
            await hook.before_start(worker)
        launch = worker.launch
        for hook in worker.hooks:
            launch = hook.adjust(worker, launch)
        # vLLM refuses to listen on a socket path that its previous process left behind.
        await asyncio.to_thread(launch.socket.unlink, missing_ok=True)
        config_file = launch.socket.with_suffix(".yaml")
        command = await asyncio.to_thread(without_secrets, launch.command, config_file)
        async with run_process(command, launch.environment, worker.output, self._on_line) as tree:
            worker.pid = tree.pid
            yield tree

    async def _until_started(self, tree: ProcessTree) -> ProbeResult | int:
        """Return the engine's first good probe, or its exit status if it exits before that."""
        worker, seconds = self._worker, self._worker.timeouts.start_seconds
        try:
            async with asyncio.timeout(seconds), self._loading():
                outcome = await first_of(worker.monitor.until_healthy(), tree.wait())
        except TimeoutError:
            tree.kill()
            raise diagnosis.too_slow(seconds, self._stage) from None
        if isinstance(outcome, ProbeResult):
            for hook in worker.hooks:
                await hook.validate(worker, outcome, worker.output.tail)
        return outcome

    async def _until_called_off(self) -> Desired:
        worker = self._worker
        await worker.until(
            lambda: worker.desired.goal is Goal.STOP or self._must_kill() or worker.hook_fault()
        )
        return worker.desired

    def _must_kill(self) -> bool:
        return self._worker.pid is not None and self._worker.desired.pid_to_kill == self._worker.pid

    async def _until_given_up(self) -> NoReturn:
        worker = self._worker
        await worker.until(lambda: self._must_kill() or worker.hook_fault())
        if fault := worker.hook_fault():
            raise EngineFault(fault.cause.removesuffix("."))
        raise EngineFault("it did not answer, and an operator ended it")

    async def _serve_process(self, tree: ProcessTree, probe: ProbeResult) -> float:
        worker = self._worker
        worker.started_at = now()
        worker.start_seconds = worker.seconds_in_phase
        self._failed_starts = 0
        self._refusals.reset()
        try:
            ended = first_of(_until_exit(tree), self._until_given_up())
            order = await first_of(self._serve(probe), ended)
            if order.goal is Goal.RESTART:
                self._enter(Phase.STARTING, "restarting")
            else:
                self._enter(Phase.STOPPING, f"stopping ({order.reason})")
        except EngineFault as fault:
            if worker.phase in (Phase.WAKING, Phase.SLEEPING_DEEPER):
                worker.sleeper.note_failure()
            self._fail(fault, self._restarting_after(fault))
            if not isinstance(fault, Hung):
                await self._prefer_exit_status(tree)
            tree.kill()
        except Exception as error:
            log.exception("Supervising %s failed", worker.name)
            self._fail(error, f"kvgate failed to supervise it ({describe_crash(error)})")
        finally:
            if worker.sleeper.is_parked:
                tree.kill()  # A parked engine can't exit on SIGTERM, as CUDA calls block.
        return now() - worker.started_at

    async def _prefer_exit_status(self, tree: ProcessTree) -> None:
        """After a failed probe, wait briefly for an exit status, which explains a crash better."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(_until_exit(tree), EXIT_STATUS_SECONDS)
            # The exit status arrives only after vLLM's children have ended, which can take seconds.
            if await tree.has_command_ended():
                with suppress(TimeoutError):
                    await asyncio.wait_for(_until_exit(tree), STOP_GRACE_SECONDS)
        except EngineFault as fault:
            self._enter(Phase.FAILED, self._restarting_after(fault))

    def _restarting_after(self, fault: EngineFault) -> str:
        on_demand = self._worker.starts_on_demand
        next_step = "a request starts it again" if on_demand else "restarting it"
        return f"{fault}; {next_step}. See {self._worker.launch.log}"

    def _unexpected(self, error: Exception) -> StartError:
        cause = f"kvgate could not run its process ({describe_crash(error)})."
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            hint = "check the limits on open files, processes and memory (`ulimit -a`)."
            return OutOfResources(cause, hint, attempts=3)
        log.error("Starting %s failed", self._worker.name, exc_info=error)
        return StartError(cause, "see the traceback in the gateway's own log.", attempts=3)

    def _on_line(self, line: str) -> None:
        for hook in self._worker.hooks:
            hook.on_line(self._worker, line)
        if self._worker.phase is Phase.STARTING and (stage := diagnosis.stage(line)):
            self._enter_stage(stage)
            self._worker.monitor.check_soon()

    def _enter_stage(self, stage: str) -> None:
        self._stage = stage
        self._enter(Phase.STARTING, self._with_cause(stage))

    def _with_cause(self, detail: str) -> str:
        """Append why the last start failed, so that the 503 for a refused request explains it."""
        if not self._failed_starts:
            return detail
        return f"{detail}. Its last start failed: {self._last_start_failure}"


def runner_of(worker: Worker) -> WorkerRunner:
    if worker.launch:
        return ProcessRunner(cast(LaunchedWorker, worker))
    return MirrorRunner(worker) if worker.is_remote else WorkerRunner(worker)


async def _until_exit(tree: ProcessTree) -> NoReturn:
    raise EngineFault(f"it {diagnosis.describe_exit(await tree.wait())}")
