"""Runs a command under a parent process, the reaper, that ends it and all its descendants."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import psutil

from engines.process import reaper
from engines.process.log_capture import LogCapture
from engines.process.spawn import UNDER_REAPER, read_output, spawn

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
    """A running command and its descendants. `pid` is the command's own process id."""

    def __init__(
        self,
        reaper_process: "subprocess.Popen[bytes]",
        reaper_socket: socket.socket,
        capture: LogCapture,
        on_line: Callable[[str], None],
    ) -> None:
        self.pid: int | None = None
        self.has_started = asyncio.Event()
        self._reaper = reaper_process
        self._socket = reaper_socket
        self._exit = asyncio.create_task(self._follow_reaper())
        self._reading = asyncio.create_task(self._read_output(capture, on_line))

    async def wait(self) -> int:
        """Return the command's exit status. Raise if reading its output has crashed."""
        await asyncio.wait([self._exit])
        # A crash of the reader kills the command, so the exit status would hide the cause.
        if self._reading.done():
            self._reading.result()
        return self._exit.result()

    async def has_command_ended(self) -> bool:
        """Return whether the command's own process is gone. Its descendants may still run."""
        with suppress(psutil.NoSuchProcess):
            return not await asyncio.to_thread(lambda: is_alive(psutil.Process(self.pid)))
        return True

    def kill(self) -> None:
        """Kill the command and all its descendants at once, with no grace period."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def stop(self) -> None:
        """Send SIGTERM, then SIGKILL after a grace period, and wait until the tree is gone."""
        try:
            self._reaper.terminate()
            await asyncio.wait([self._exit], timeout=STOP_GRACE_SECONDS)
            self.kill()
            with suppress(TimeoutError, ProcessLookupError):
                await asyncio.wait_for(self._kill_process_group(), KILL_WAIT_SECONDS)
            await asyncio.wait([self._reading], timeout=_LAST_OUTPUT_SECONDS)
        finally:
            self.kill()
            self._exit.cancel()
            if not self._reading.cancel() and (error := self._reading.exception()):
                log.error("Reading the output of process %s failed", self.pid, exc_info=error)

    async def _kill_process_group(self) -> None:
        """Wait for the reaper to exit, then kill its process group.

        If the reaper was itself killed, it has left the command's processes running in that group.
        """
        await asyncio.wait([self._exit])
        os.killpg(self._reaper.pid, signal.SIGKILL)
        while await asyncio.to_thread(_group_is_alive, self._reaper.pid):
            await asyncio.sleep(_POLL_SECONDS)
            os.killpg(self._reaper.pid, signal.SIGKILL)

    async def _follow_reaper(self) -> int:
        """Read the command's process id from the reaper, then wait for the exit status."""
        with self._socket, suppress(ConnectionError):
            while pid := await asyncio.get_running_loop().sock_recv(self._socket, 32):
                self.pid = int(pid)
                self.has_started.set()
        self.has_started.set()
        # The kernel closes the socket a moment before it has the exit status.
        while (status := self._reaper.poll()) is None:
            await asyncio.sleep(0.001)
        return reaper.shell_exit_status(status)

    async def _read_output(self, capture: LogCapture, on_line: Callable[[str], None]) -> None:
        assert self._reaper.stdout
        try:
            with self._reaper.stdout:
                while chunk := await read_output(self._reaper, 1 << 16):
                    for line in capture.feed(chunk):
                        on_line(line)
                capture.feed(b"")
        except Exception:
            self.kill()
            raise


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
    process, reaper_socket = await spawn(
        [*UNDER_REAPER, *command], environment, capture_output=True
    )
    capture.begin_process()
    tree = ProcessTree(process, reaper_socket, capture, on_line)
    try:
        await tree.has_started.wait()
        yield tree
    finally:
        await tree.stop()
        await capture.flush()
