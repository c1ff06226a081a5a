"""Runs the real scheduler over simulated engines, with no sockets and on a virtual clock."""

import asyncio
import math
import time
from collections.abc import Callable
from collections.abc import Sequence as Several
from dataclasses import dataclass
from typing import TypeVar, cast

from engines.tasks import background, now, until_set
from engines.vllm.client import ProbeResult
from engines.vllm.endpoint import Endpoint
from engines.vllm.metrics import EngineMetrics
from engines.workers.health import HEALTHY_INTERVAL_SECONDS
from engines.workers.phases import Phase
from engines.workers.pool import WorkerPool
from engines.workers.worker import Timeouts, Worker
from gateway.errors import Unavailable
from gateway.routing.fingerprint import fingerprint
from gateway.routing.modes import RoutingLogic
from gateway.routing.router import Router
from gateway.routing.scheduler import QueueLimits, Scheduler
from gateway.routing.ticket import Ticket, Usage
from loadtests import virtual_time
from loadtests.engine.batching import Batcher, Card, Sequence
from loadtests.replay import Result, Run, replay
from loadtests.workloads import Call, Conversation

MODEL = "sim"
T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    cards: Several[Card]
    logic: RoutingLogic = RoutingLogic.KVAWARE
    stream: bool = True
    # A message takes this long between the gateway and an engine.
    hop_seconds: float = 0.002
    probe_seconds: float = HEALTHY_INTERVAL_SECONDS


class _Engine(Worker):
    """A worker that is always ready, and whose engine is simulated in this process."""

    def __init__(self, number: int, card: Card) -> None:
        name = f"sim-{number}"
        super().__init__(
            name, name, Endpoint(), Timeouts(math.inf, math.inf), expected_models=[MODEL]
        )
        self._enter(Phase.READY)
        self.batcher = Batcher(card)
        self._progress: dict[Sequence, asyncio.Event] = {}
        self._arrival = asyncio.Event()
        self._first_tokens = 0
        self._first_token_seconds = 0.0

    async def until_first_token(self, sequence: Sequence) -> None:
        began = now()
        self._progress[sequence] = asyncio.Event()
        self.batcher.waiting.append(sequence)
        self._arrival.set()
        await until_set(self._progress[sequence])
        self._first_tokens += 1
        self._first_token_seconds += now() - began

    async def until_finished(self, sequence: Sequence) -> None:
        if not sequence.finished:
            await self._progress[sequence].wait()
        del self._progress[sequence]

    async def compute(self) -> None:
        batcher = self.batcher
        while True:
            if not (batcher.running or batcher.waiting):
                await self._arrival.wait()
            self._arrival.clear()
            began = now()
            seconds = batcher.step()
            steps = batcher.quiet_steps()
            if steps > 1:
                await until_set(self._arrival, seconds * (steps - 1))
                steps = min(steps, int((now() - began) / seconds + 1e-6) + 1)
            await asyncio.sleep(began + steps * seconds - now())
            for sequence in batcher.emit(steps):
                if sequence.finished or sequence.generated == 1:
                    self._progress[sequence].set()

    async def report(self, seconds: float) -> None:
        batcher = self.batcher
        while True:
            stats = EngineMetrics(
                running=len(batcher.running),
                waiting=len(batcher.waiting),
                kv_usage=batcher.kv_usage,
                kv_tokens=batcher.card.kv_tokens,
                first_tokens=self._first_tokens,
                first_token_seconds=self._first_token_seconds,
            )
            self._record_probe(ProbeResult(list(self.models.values()), stats))
            await asyncio.sleep(seconds)


class _TimedScheduler(Scheduler):
    """A scheduler that records each decision's real duration, and the queue's length then."""

    decisions: list[tuple[int, float]]

    def submit(self, ticket: Ticket, now: float) -> None:
        self._timed(lambda: super(_TimedScheduler, self).submit(ticket, now))

    def dispatch(self, now: float) -> float:
        return self._timed(lambda: super(_TimedScheduler, self).dispatch(now))

    def _timed(self, decide: Callable[[], T]) -> T:
        queued, began = len(self.queued), time.perf_counter()
        outcome = decide()
        self.decisions.append((queued, time.perf_counter() - began))
        return outcome


class Simulation:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.scheduler = _TimedScheduler(setup.logic, QueueLimits(wait_seconds=3600))
        self.decisions = self.scheduler.decisions = []

    def run(self, conversations: Several[Conversation], on_result: Callable[[], None]) -> Run:
        return virtual_time.run(self._run(conversations, on_result))

    async def _run(
        self, conversations: Several[Conversation], on_result: Callable[[], None]
    ) -> Run:
        engines = self._engines = tuple(_Engine(*each) for each in enumerate(self.setup.cards))
        pool = WorkerPool()
        self._router = Router(pool, self.scheduler)
        for engine in engines:
            pool.add(engine)
        reports = (engine.report(self.setup.probe_seconds) for engine in engines)
        async with background(*(engine.compute() for engine in engines), *reports):
            return await replay(conversations, self._send, on_result=on_result)

    async def _send(self, call: Call, result: Result, first_token: Callable[[], None]) -> None:
        setup, messages = self.setup, [message.render() for message in call.messages]
        prompt = fingerprint(MODEL, {"messages": messages})
        # Free the prompt's text before queueing, since thousands of requests may wait at once.
        del messages
        ticket = Ticket(prompt, self._engines, shows_first_token=setup.stream)
        with self._router.submitted(ticket):
            try:
                lease = await self._router.granted(ticket)
            except Unavailable:
                result.failure = "HTTP 503"
                return
            engine = cast(_Engine, lease.worker)
            text = "".join("<{role}>{content}".format(**each.render()) for each in call.messages)
            sequence = Sequence.of(text.encode(), "", call.max_tokens, engine.batcher.card)
            await asyncio.sleep(setup.hop_seconds)
            await engine.until_first_token(sequence)
            if not setup.stream:
                await engine.until_finished(sequence)
            await asyncio.sleep(setup.hop_seconds)
            self._router.note_first_output(lease)
            first_token()
            if setup.stream:
                await engine.until_finished(sequence)
            ticket.usage = Usage(sequence.prompt_tokens, sequence.generated, sequence.cached)
        result.prompt_tokens, result.cached_tokens = sequence.prompt_tokens, sequence.cached
        result.output_tokens, result.worker = sequence.generated, engine.name
