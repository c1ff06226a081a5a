"""A process tree that starts, and ends, as one."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import psutil

from engines.process import reaper
from engines.process.log_capture import LogCapture

STOP_GRACE_SECONDS = 10
# A process stuck in the GPU driver survives SIGKILL; past this, its successor is tried anyway.
KILL_WAIT_SECONDS = 60
_POLL_SECONDS = 0.05


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class ProcessTree:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._reaper = process

    @property
    def pid(self) -> int | None:
        """The command's own process."""
        with suppress(psutil.Error, ValueError):
            children = psutil.Process(self._reaper.pid).children()
            return min(children, key=psutil.Process.create_time).pid
        return None

    async def wait(self) -> int:
        # Process.wait() may also wait for the output pipe, which an orphan can hold open.
        while self._reaper.returncode is None:
            await asyncio.sleep(_POLL_SECONDS)
        return reaper.as_a_shell_reports(self._reaper.returncode)

    def kill(self) -> None:
        assert self._reaper.stdin
        self._reaper.stdin.close()

    async def stop(self) -> None:
        """Ask, then insist. Returns when the whole tree is gone."""
        try:
            with suppress(ProcessLookupError, TimeoutError):
                self._reaper.terminate()
                await asyncio.wait_for(self.wait(), STOP_GRACE_SECONDS)
        finally:
            self.kill()
        with suppress(TimeoutError):
            async with asyncio.timeout(KILL_WAIT_SECONDS):
                await self.wait()
                # The keeper leaves nothing behind, unless somebody killed the keeper.
                while self._kill_group():
                    await asyncio.sleep(_POLL_SECONDS)

    def _kill_group(self) -> bool:
        """Return whether anything in the group was still alive."""
        try:
            os.killpg(self._reaper.pid, signal.SIGKILL)
        except ProcessLookupError:
            return False
        for process in psutil.process_iter(["status"]):
            with suppress(ProcessLookupError):
                in_group = os.getpgid(process.pid) == self._reaper.pid
                if in_group and process.info["status"] != psutil.STATUS_ZOMBIE:
                    return True
        return False


@asynccontextmanager
async def run_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    output: LogCapture,
    on_line: Callable[[str], None],
) -> AsyncIterator[ProcessTree]:
    """Run `command` for the length of the block. Afterwards `output` has all that it wrote."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", reaper.__file__, *command),
        env=dict(environment),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,  # Ctrl-C is for the gateway, which drains first
    )

    async def copy_output() -> None:
        assert process.stdout
        while chunk := await process.stdout.read(1 << 16):
            for line in output.feed(chunk):
                on_line(line)
        output.feed(b"")

    tree, copying = ProcessTree(process), asyncio.create_task(copy_output())
    try:
        yield tree
    finally:
        await tree.stop()
        with suppress(TimeoutError):
            await asyncio.wait_for(copying, 1)
