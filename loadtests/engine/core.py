"""The simulated engine core, which runs the batches. Like vLLM's, it can freeze or die alone."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from engines.tasks import now
from loadtests.engine.batching import Batcher, Card, Sequence

# A child process stands in for vLLM's engine core. Each step waits for it to echo a byte, so
# stopping it freezes the engine. Like vLLM's core it outlives a killed parent, here by ten minutes.
_CHILD = """
import os, time
while beat := os.read(0, 1):
    os.write(1, beat)
time.sleep(600)
"""


class EngineDead(Exception):
    pass


class Core:
    def __init__(self, card: Card, speed: float = 1.0, tokens_per_event: int = 1) -> None:
        self.batcher = Batcher(card)
        self.dead = asyncio.Event()
        # Clearing this event freezes the simulated engine core. Use it in place of SIGSTOP when
        # the engine runs inside the test's own process.
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.first_tokens, self.first_token_seconds = 0, 0.0
        self.aborted_requests = 0
        # The real time that steps have lost for good, because this machine was too busy.
        self.late_seconds = 0.0
        self._speed = speed
        self._tokens_per_event = tokens_per_event
        self._child: asyncio.subprocess.Process | None = None
        self._work = asyncio.Event()
        self._progress: dict[Sequence, asyncio.Event] = {}

    async def generate(self, sequence: Sequence) -> AsyncGenerator[int, None]:
        """Run the sequence, and yield the number of new tokens whenever some are generated."""
        progress = self._progress[sequence] = asyncio.Event()
        self.batcher.waiting.append(sequence)
        self._work.set()
        reported, began = 0, now()
        try:
            while reported < sequence.max_tokens:
                if not self.dead.is_set():
                    await progress.wait()
                if self.dead.is_set():
                    raise EngineDead
                progress.clear()
                if not reported:
                    self.first_tokens += 1
                    self.first_token_seconds += now() - began
                new, reported = sequence.generated - reported, sequence.generated
                yield new
        finally:
            del self._progress[sequence]
            self.batcher.remove(sequence)

    def abort_all(self) -> None:
        self.aborted_requests += len(self._progress)
        for sequence, progress in self._progress.items():
            sequence.max_tokens, sequence.aborted = sequence.generated, True
            progress.set()

    def resume(self) -> None:
        self.batcher.paused = False
        self.thawed.set()
        self._work.set()

    def die(self) -> None:
        self.dead.set()
        for progress in self._progress.values():
            progress.set()

    @asynccontextmanager
    async def with_child(self) -> AsyncIterator[None]:
        pipe = asyncio.subprocess.PIPE
        child = self._child = await asyncio.create_subprocess_exec(
            sys.executable, "-I", "-S", "-c", _CHILD, "VLLM::EngineCore", stdin=pipe, stdout=pipe
        )
        exited = asyncio.create_task(child.wait())
        exited.add_done_callback(lambda _: self.die())
        try:
            yield
        finally:
            if child.returncode is None:
                child.kill()
            await exited

    async def run(self) -> None:
        loop, batcher = asyncio.get_running_loop(), self.batcher
        while not self.dead.is_set():
            await self._work.wait()
            due = loop.time()
            while batcher.running or (batcher.waiting and not batcher.paused):
                await self._heartbeat()
                # Count from the previous step's planned end, so that timer delays do not add up.
                late_seconds = max(0, loop.time() - 0.05 - due)
                self.late_seconds += late_seconds
                due += late_seconds + batcher.step() / self._speed
                await asyncio.sleep(max(0, due - loop.time()))
                for sequence in batcher.emit():
                    if sequence.finished or (sequence.generated - 1) % self._tokens_per_event == 0:
                        self._progress[sequence].set()
            self._work.clear()

    async def _heartbeat(self) -> None:
        await self.thawed.wait()
        if (child := self._child) and child.stdin and child.stdout:
            child.stdin.write(b".")
            if not await child.stdout.read(1):
                await asyncio.Event().wait()
