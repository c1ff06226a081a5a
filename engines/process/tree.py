"""Runs a command under a parent process, the reaper, that ends it and all its descendants."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import psutil

from engines.process import reaper
from engines.process.log_capture import LogCapture
from engines.process.spawn import read_output, spawn

log = logging.getLogger(__name__)

STOP_GRACE_SECONDS = 10
# A process that is stuck in the GPU driver survives SIGKILL. After this long, kvgate stops
# waiting for it and starts its replacement anyway.
KILL_WAIT_SECONDS = 60
_LAST_OUTPUT_SECONDS = 1
_POLL_SECONDS = 0.05


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class ProcessTree:
    """A running command and its descendants. `pid` is the command's own process id, once known."""

    def __init__(
        self,
        reaper_process: "subprocess.Popen[bytes]",
        reaper_socket: socket.socket,
        capture: LogCapture,
        on_line: Callable[[str], None],
    ) -> None:
        self.pid: int | None = None
        self._reaper = reaper_process
        self._socket = reaper_socket
        self._capture = capture
        self._reading = asyncio.create_task(self._read_output(on_line))

    async def wait(self) -> int:
        """Return the command's exit status. Raise if reading its output has crashed."""
        while True:
            # A crash of the reader kills the command, so the exit status would hide the cause.
            if self._reading.done():
                self._reading.result()
            if (status := self._reaper.poll()) is not None:
                return reaper.shell_exit_status(status)
            await asyncio.sleep(_POLL_SECONDS)

    async def until_command_ends(self) -> None:
        """Wait for the command's own process to end. Its descendants may still be running."""
        with suppress(psutil.NoSuchProcess):
            while self.pid is None or await asyncio.to_thread(_pid_is_alive, self.pid):
                await asyncio.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        """Kill the command and all its descendants at once, with no grace period."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def stop(self) -> None:
        """Send SIGTERM, then SIGKILL after a grace period, and wait until the tree is gone."""
        try:
            self._reaper.terminate()
            await self._until_reaper_exits(STOP_GRACE_SECONDS)
            self.kill()
            with suppress(TimeoutError):
                async with asyncio.timeout(KILL_WAIT_SECONDS):
                    await self._until_reaper_exits(None)
                    await self._kill_process_group()
            await asyncio.wait([self._reading], timeout=_LAST_OUTPUT_SECONDS)
            await self._capture.flush()
        finally:
            self.kill()
            if not self._reading.done():
                self._reading.cancel()
            elif not self._reading.cancelled() and (error := self._reading.exception()):
                log.error("Reading the output of process %s failed", self.pid, exc_info=error)

    async def _until_reaper_exits(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._reaper.poll() is None:
                    await asyncio.sleep(_POLL_SECONDS)

    async def _kill_process_group(self) -> None:
        """Kill what is left of the command if its parent, the reaper, was killed before cleanup."""
        with suppress(ProcessLookupError):
            while True:
                os.killpg(self._reaper.pid, signal.SIGKILL)
                if not await asyncio.to_thread(_group_is_alive, self._reaper.pid):
                    return
                await asyncio.sleep(_POLL_SECONDS)

    async def _read_output(self, on_line: Callable[[str], None]) -> None:
        assert self._reaper.stdout
        with self._socket, self._reaper.stdout:
            pid = await asyncio.get_running_loop().sock_recv(self._socket, 32)
            self.pid = int(pid) if pid else None
            while chunk := await read_output(self._reaper, 1 << 16):
                for line in self._capture.feed(chunk):
                    on_line(line)
            self._capture.feed(b"")


def _pid_is_alive(pid: int) -> bool:
    return is_alive(psutil.Process(pid))


def _group_is_alive(group: int) -> bool:
    for process in psutil.process_iter(["status"]):
        with suppress(ProcessLookupError):
            if os.getpgid(process.pid) == group and process.info["status"] != psutil.STATUS_ZOMBIE:
                return True
    return False


@asynccontextmanager
async def run_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    capture: LogCapture,
    on_line: Callable[[str], None],
) -> AsyncIterator[ProcessTree]:
    """Run a command for the length of the block. Afterwards `capture` has its last output."""
    under_reaper = [sys.executable, "-I", "-S", reaper.__file__, *command]
    process, reaper_socket = await spawn(under_reaper, environment, capture_output=True)
    capture.begin_process()
    tree = ProcessTree(process, reaper_socket, capture, on_line)
    try:
        yield tree
    finally:
        await tree.stop()
