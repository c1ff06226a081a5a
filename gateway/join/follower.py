"""Runs this host's rank of a multi-node vLLM engine (`nnodes`), whose rank 0 runs on the front."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, NoReturn

from engines.errors import SetupError
from engines.host.resources import allow_all_descriptors
from engines.lifecycle.weights import weights_of
from engines.process.log_capture import LogCapture
from engines.process.tree import run_process
from engines.tasks import Changes, StopRequests, background, first_of, now
from engines.vllm import diagnosis
from engines.vllm.command import Launch
from engines.vllm.nodes import Node
from engines.vllm.secret_flags import without_secrets
from gateway.config import Settings
from gateway.config.field_types import explained
from gateway.fleet.engine_choice import install_engine
from gateway.fleet.leader import Failure, FollowerReport, Seat
from gateway.fleet.planner import LaunchPlanner
from gateway.fleet.run_dir import RunDir
from gateway.hosts.protocol import Welcome
from gateway.join.membership import Membership

log = logging.getLogger(__name__)

# The rank is stopped once the front has not answered for this long, since it can't work alone.
LOST_AFTER_SECONDS = 15


def is_for_a_follower(offer: dict[str, Any]) -> bool:
    return any(entry.get("nnodes", 1) > 1 for entry in offer["models"])


class Follower:
    def __init__(
        self,
        membership: Membership,
        read_settings: Callable[[], Settings],
        address: str,
        home: RunDir,
    ) -> None:
        """Raise SetupError if this host can't run a rank. This blocks."""
        self._membership = membership
        self._read_settings = read_settings
        self._settings = settings = read_settings()
        self._planner = LaunchPlanner(settings, home)
        with explained("--host: "):
            self._report = FollowerReport(id=secrets.token_hex(16), address=address)
        self._plan()
        self._seat: Seat | None = None
        self._welcomed_at = -math.inf
        self._changes = Changes()
        membership.hello.models = settings.deployments[0].names[:1]
        membership.hello.follower, membership.on_welcome = self._report, self._note_welcome

    async def run(self) -> None:
        """Run ranks for the front until a stop signal, then let it drain. May raise SetupError."""
        allow_all_descriptors()
        membership, stop = self._membership, StopRequests()
        renewing = membership.keep(None, self._is_in_touch, on_new_offer=None)
        async with aclosing(membership):
            await first_of(first_of(renewing, self._take_seats()), self._until_drained(stop))
        await membership.say_farewell(SetupError("It was told to stop.", ""))

    def _plan(self) -> None:
        self._planned_offer = self._membership.offer
        self._settings = install_engine(self._read_settings())
        (spec,) = self._planner.plan(self._settings, {}).new.values()
        self._launch = spec.launch
        self._output = LogCapture(spec.launch.log, spec.launch.environment)

    def _note_welcome(self, welcome: Welcome) -> None:
        if self._welcomed_at == -math.inf:
            url, hello = self._membership.url, self._membership.hello
            print(f"kvgate has joined {url} as {hello.name}, for {hello.models[0]}.", flush=True)
        self._seat, self._welcomed_at = welcome.seat, now()
        self._changes.notify()

    def _is_in_touch(self) -> bool:
        return now() - self._welcomed_at < LOST_AFTER_SECONDS

    def _tell(self, **news: object) -> None:
        for name, value in news.items():
            setattr(self._report, name, value)
        self._membership.has_news.set()
        self._changes.notify()

    async def _until_drained(self, stop: StopRequests) -> None:
        await stop.wait()
        self._tell(is_leaving=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout):
                await first_of(self._changes.until(self._has_nothing_to_drain), stop.wait())

    def _has_nothing_to_drain(self) -> bool:
        return bool(self._report.failure or not self._report.weights)

    async def _take_seats(self) -> NoReturn:
        front = self._membership
        while True:
            await self._changes.until(lambda: self._seat or not is_for_a_follower(front.offer))
            if not (seat := self._seat):
                raise SetupError("The model no longer spans hosts.", "Run `kvgate join` again.")
            self._tell(start_id=seat.start_id)
            await self._take(seat)
            self._tell(start_id=None, failure=None, weights=None)

    async def _take(self, seat: Seat) -> None:
        """Run the rank that `seat` assigns, and return once the front has stopped that engine."""

        def is_over() -> bool:
            return not self._seat or self._seat.start_id != seat.start_id

        if self._membership.offer is not self._planned_offer:
            await asyncio.to_thread(self._plan)
        if failure := await first_of(self._run_rank(seat), self._changes.until(is_over)):
            log.warning("Rank %d has ended: %s", seat.rank, failure.cause)
            self._tell(failure=failure)
            await self._changes.until(is_over)
        else:
            log.info("Rank %d has ended with rank 0", seat.rank)

    async def _run_rank(self, seat: Seat) -> Failure:
        place = str(self._report.address), seat.rank, seat.master_address, seat.master_port
        launch = (await asyncio.to_thread(Node.at, *place)).apply(self._launch)
        config_file = launch.socket.with_suffix(".yaml")
        command = await asyncio.to_thread(without_secrets, launch.command, config_file)
        log.info("Starting rank %d; its log is %s", seat.rank, launch.log)
        async with run_process(command, launch.environment, self._output, lambda _: None) as tree:
            try:
                async with background(self._report_weights(launch)):
                    status = await first_of(tree.wait(), self._until_out_of_touch())
            except (SetupError, OSError) as error:
                return Failure(cause=f"it can't read the model: {error}", hint="check its files.")
            finally:
                # The rank has no state to save, and may be blocked in a call to the other ranks.
                tree.kill()
        return self._failure_of(status)

    def _failure_of(self, status: int | None) -> Failure:
        see = f"Its log there is {self._launch.log}."
        if status is None:
            return Failure(cause="it could not reach the front.", hint="check the network.")
        if self._report.weights:
            return Failure(cause=f"it {diagnosis.describe_exit(status)}. {see}", hint="read that.")
        error = diagnosis.diagnose(self._output.tail, status)
        said = f" It said: {error.evidence}" * bool(error.evidence)
        return Failure(cause=f"{error.cause}{said} {see}", hint=error.hint, attempts=error.attempts)

    async def _report_weights(self, launch: Launch) -> None:
        # Hash the weights while the engine loads, so that the call below finds the digest cached.
        with suppress(SetupError, OSError):
            await weights_of(launch)
        await self._changes.until(lambda: self._seat and self._seat.wants_weights)
        self._tell(weights=await weights_of(launch))

    async def _until_out_of_touch(self) -> None:
        while self._is_in_touch():
            await asyncio.sleep(self._welcomed_at + LOST_AFTER_SECONDS - now())
