"""A worker whose process the gateway runs, and the hooks that take part in its life."""

from collections.abc import Sequence
from typing import TypeVar, cast

from engines.errors import StartError
from engines.lifecycle.phases import Phase, Status
from engines.lifecycle.worker import SleepPolicy, Timeouts, Worker
from engines.process.log_capture import LogCapture
from engines.tasks import now
from engines.vllm.client import ModelCard, ProbeResult
from engines.vllm.command import Launch

PENDING_DETAIL = "waiting for its turn to start"
DORMANT_DETAIL = "starts on demand"


class WorkerHook:
    """Lets another part of kvgate, such as a KV tier, take part in a launched worker's life."""

    def attach(self, worker: "LaunchedWorker") -> None:
        """Register a new worker that uses this hook."""

    def detach(self, worker: "LaunchedWorker") -> None:
        """Forget a worker that has left the fleet."""

    async def accompany(self, worker: "LaunchedWorker") -> None:
        """Run for as long as the worker exists, whether or not it has a process."""

    def describe(self, worker: "LaunchedWorker", card: ModelCard) -> ModelCard:
        """Add what this hook knows to one of the worker's entries in /v1/models."""
        return card

    def start_obstacle(self, worker: "LaunchedWorker") -> str | None:
        """Say what the worker must wait for before it starts, or return None.

        When this answer or that of `fault` changes, the hook calls `worker.announce_change()`.
        """
        return None

    async def before_start(self, worker: "LaunchedWorker") -> None:
        """Prepare for a start of the worker's process."""

    def adjust(self, worker: "LaunchedWorker", launch: Launch) -> Launch:
        """Change the command or the variables, for this one start."""
        return launch

    async def while_loading(self, worker: "LaunchedWorker") -> None:
        """Run while the engine starts or wakes from level 2, and be cancelled when that ends."""

    def on_line(self, worker: "LaunchedWorker", line: str) -> None:
        """Read a line of the process's output."""

    async def validate(
        self, worker: "LaunchedWorker", report: ProbeResult, output: Sequence[str]
    ) -> None:
        """Check an engine that has started, and raise StartError if it must not serve."""

    def fault(self, worker: "LaunchedWorker") -> StartError | None:
        """Return why the process must be ended at once, whether it is starting or serving."""
        return None

    def mends_start(self, worker: "LaunchedWorker") -> bool:
        """After a failed start, return whether the hook can fix the cause for the next one."""
        return False

    async def before_park(self, worker: "LaunchedWorker") -> None:
        """Finish any work that needs CUDA, since a parked engine's CUDA calls block."""

    async def after_reading_weights(self, worker: "LaunchedWorker") -> None:
        """Check an engine that has woken from level 2, and raise EngineFault if it must restart."""

    def after_exit(self, worker: "LaunchedWorker") -> None:
        """Clean up after the worker's process has ended."""

    def restart_reason(self, worker: "LaunchedWorker") -> str | None:
        """Return a reason to restart the worker once its requests have ended, or None."""
        return None


class LaunchedWorker(Worker):
    launch: Launch

    def __init__(
        self,
        launch: Launch,
        identity: str,
        timeouts: Timeouts,
        sleep_policy: SleepPolicy,
        hooks: Sequence[WorkerHook],
    ) -> None:
        self.launch, self.sleep_policy = launch, sleep_policy
        super().__init__(launch.name, identity, launch.endpoint, timeouts)
        self.gpus, self.ranks = launch.gpus, launch.ranks
        self.max_running, self.max_cached_tokens = launch.max_running, launch.cache_tokens
        self.media_domains = launch.media_domains
        self.has_slow_running_counts = launch.has_slow_running_counts
        self.output = LogCapture(launch.log, launch.environment)
        self.hooks, self.is_spare = hooks, launch.is_spare
        for hook in hooks:
            hook.attach(self)

    @property
    def weights(self) -> str | None:
        """The digest of the weights that the process has loaded, or that the next one will load."""
        return next(iter(self.models.values())).get("weights")

    def move_to(self, gpus: tuple[str, ...]) -> None:
        """Choose the GPUs for the next start. The worker must have no process."""
        if gpus != self.gpus:
            self.launch, self.gpus = self.launch.on(gpus), gpus

    def start_obstacle(self) -> str | None:
        return next(filter(None, (hook.start_obstacle(self) for hook in self.hooks)), None)

    def hook_fault(self) -> StartError | None:
        return next(filter(None, (hook.fault(self) for hook in self.hooks)), None)

    def restart_reason(self) -> str | None:
        return next(filter(None, (hook.restart_reason(self) for hook in self.hooks)), None)

    def _first_status(self) -> Status:
        if self.sleep_policy.on_demand:
            return Status(Phase.DORMANT, DORMANT_DETAIL, now(), keeps_queue=True)
        return Status(Phase.PENDING, PENDING_DETAIL, now())

    def _describe(self, card: ModelCard) -> ModelCard:
        for hook in self.hooks:
            card = hook.describe(self, card)
        return card


Hook = TypeVar("Hook", bound=WorkerHook)


def hook_of(worker: Worker, kind: type[Hook]) -> Hook | None:
    """Return the worker's hook of this kind. An attached worker has none."""
    for hook in cast(LaunchedWorker, worker).hooks if worker.launch else ():
        if isinstance(hook, kind):
            return hook
    return None
