"""Coordinates one engine that spans several hosts (`nnodes`). This host runs rank 0.

The other hosts are followers, and run `gateway/join/follower.py`. Each reports every few seconds.
The answer is a `Seat`, which says which rank to run, or none. A follower keeps its vLLM process for
as long as it gets the same seat.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field, IPvAnyAddress

from engines.errors import StartError
from engines.host import network
from engines.lifecycle.launched import LaunchedWorker, WorkerHook
from engines.text import one_line, printable
from engines.vllm import diagnosis
from engines.vllm.client import ProbeResult
from engines.vllm.command import Launch
from engines.vllm.nodes import Node
from gateway.config import ModelSettings
from gateway.errors import Busy

log = logging.getLogger(__name__)

MAX_FOLLOWERS = 256
# A follower is lost after this many ticks without a report. Ticks are counted instead of seconds,
# so that a stall of the gateway's own event loop is not blamed on the followers.
BEAT_SECONDS = 1.0
LOST_AFTER_BEATS = 10
# A start that fails because a host left is tried this many times, since another host may join.
_ATTEMPTS = 5
_REJOIN = "run `kvgate join` there again."


class Seat(BaseModel, frozen=True):
    """A follower's place in one start of the engine."""

    start_id: str
    rank: int
    master_address: str
    master_port: int
    # The engine has loaded, so the follower should now send the digest of its model's files.
    wants_weights: bool = False


class Failure(BaseModel):
    cause: str = Field(max_length=4000)
    hint: str = Field(max_length=4000)
    attempts: int = Field(_ATTEMPTS, ge=1, le=_ATTEMPTS)


class FollowerReport(BaseModel):
    id: str = Field(max_length=64)
    address: IPvAnyAddress
    is_leaving: bool = False
    # The start for which the follower runs a process, if any. The fields below are about that
    # process.
    start_id: str | None = Field(None, max_length=64)
    failure: Failure | None = None
    weights: str | None = Field(None, max_length=4096)


@dataclass(eq=False)
class _Follower:
    name: str
    report: FollowerReport
    silent_beats: int = 0


class Leader(WorkerHook):
    _worker: LaunchedWorker
    _node: Node

    def __init__(self, entry: ModelSettings) -> None:
        self.entry = entry
        self._followers: dict[str, _Follower] = {}
        # The attributes below describe the current start. `_seated` has ranks 1, 2 and so on.
        self._seated: list[_Follower] = []
        self._start_id = ""
        self._port_holder: socket.socket | None = None
        self._has_loaded = False
        self._fault: StartError | None = None

    def has_seated(self, follower_id: str) -> bool:
        return self._followers.get(follower_id) in self._seated

    def hear(self, name: str, report: FollowerReport, farewell: str | None) -> Seat | None:
        """Take a follower's report and return its seat. A `farewell` says why it has exited."""
        known = self._followers.get(report.id)
        is_news = not known or known.report != report
        if not known:
            if len(self._followers) >= MAX_FOLLOWERS:
                raise Busy(f"The model has {MAX_FOLLOWERS} hosts already.")
            log.info("The host %s follows %s", name, self._worker.name)
        follower = self._followers.setdefault(report.id, _Follower(name, report))
        follower.report, follower.silent_beats = report, 0
        if farewell:
            self._drop(follower, f"it has exited. {farewell}")
        elif report.failure and report.start_id == self._start_id:
            self._blame(follower, report.failure)
        if is_news:
            self._worker.announce_change()
        if follower not in self._seated or not self._port_holder:
            return None
        return Seat(
            start_id=self._start_id,
            rank=self._seated.index(follower) + 1,
            master_address=self._node.master_address,
            master_port=self._node.master_port,
            wants_weights=self._has_loaded,
        )

    def attach(self, worker: LaunchedWorker) -> None:
        self._worker = worker

    async def accompany(self, worker: LaunchedWorker) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            for follower in list(self._followers.values()):
                follower.silent_beats += 1
                if follower.silent_beats > LOST_AFTER_BEATS:
                    self._drop(follower, "it has fallen silent.")

    def start_obstacle(self, worker: LaunchedWorker) -> str | None:
        nodes, present = self.entry.nnodes, 1 + len(self._free())
        if present >= nodes:
            return None
        command = f"kvgate join URL --model {self.entry.names[0]}"
        return f"waiting for its hosts, of which it has {present} of {nodes}; run `{command}`"

    async def before_start(self, worker: LaunchedWorker) -> None:
        if self.start_obstacle(worker):
            raise StartError("A host left just before the start.", _REJOIN, attempts=_ATTEMPTS)
        self._seated, self._start_id = self._free()[: self.entry.nnodes - 1], secrets.token_hex(8)
        log.info("%s spans this host and %s", worker.name, ", ".join(f.name for f in self._seated))
        rank_1 = str(self._seated[0].report.address)
        address = await asyncio.to_thread(network.address_towards, rank_1)
        # Each start gets a new --master-port, so that no rank of an earlier start can connect.
        holder = network.reserve_port()
        port = holder.getsockname()[1]
        self._node = await asyncio.to_thread(Node.at, address, 0, address, port)
        self._port_holder = holder

    def adjust(self, worker: LaunchedWorker, launch: Launch) -> Launch:
        return self._node.apply(launch)

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        """Compare the hosts' copies of the weights, as vLLM would not notice if they differed."""
        self._has_loaded = True
        try:
            async with asyncio.timeout(seconds := worker.timeouts.start_seconds):
                await worker.until(lambda: all(f.report.weights for f in self._seated))
        except TimeoutError:
            raise diagnosis.too_slow(seconds, "comparing its hosts' weights") from None
        if others := [f.name for f in self._seated if f.report.weights != worker.weights]:
            cause = f"The model's files on {', '.join(others)} differ from those on this host."
            raise StartError(cause, "copy the same files to each host, or give --revision.")

    def fault(self, worker: LaunchedWorker) -> StartError | None:
        return self._fault

    def restart_reason(self, worker: LaunchedWorker) -> str | None:
        leaving = (
            f"without {f.name}, which is leaving" for f in self._seated if f.report.is_leaving
        )
        return next(leaving, None)

    def after_exit(self, worker: LaunchedWorker) -> None:
        if self._port_holder:
            self._port_holder.close()
        self._seated, self._start_id, self._port_holder = [], "", None
        self._has_loaded, self._fault = False, None

    def _free(self) -> list[_Follower]:
        """List the followers that have no process, beginning with those that were heard last."""
        followers = sorted(self._followers.values(), key=lambda follower: follower.silent_beats)
        return [f for f in followers if not (f.report.start_id or f.report.is_leaving)]

    def _drop(self, follower: _Follower, cause: str) -> None:
        log.warning("The host %s is out of use: %s", follower.name, printable(cause))
        del self._followers[follower.report.id]
        self._blame(follower, Failure(cause=cause[:4000], hint=_REJOIN))
        self._worker.announce_change()

    def _blame(self, follower: _Follower, failure: Failure) -> None:
        """Record why this start must end. Only the first cause is kept, as later ones follow it."""
        if follower in self._seated and not self._fault:
            rank = self._seated.index(follower) + 1
            cause = f"Rank {rank} on {follower.name} is lost: {failure.cause}"
            cause, hint = (printable(one_line(text)) for text in (cause, failure.hint))
            self._fault = StartError(cause, hint, attempts=failure.attempts)
