"""Starts a child process without blocking the event loop.

asyncio's own subprocess functions fork, and wait for the program to be loaded, on the loop.
"""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from engines.process import reaper

# A command with this prefix runs under reaper.py, so it and its children end with the gateway.
UNDER_REAPER = (sys.executable, "-I", "-S", reaper.__file__)
MAX_LINE_BYTES = 1 << 20


async def spawn(
    command: Sequence[str], environment: Mapping[str, str], *, capture_output: bool
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Start a command, and return its process and a socket that is its standard input.

    The child must exit when that socket closes. It then ends however the gateway ends, and also
    if this call is cancelled. It runs in a session of its own, so that Ctrl-C reaches only the
    gateway, which drains first.

    With `capture_output`, its standard output and error go to one pipe, which the caller closes.
    Otherwise its standard output is the same socket, and its standard error is the gateway's.
    """

    def start() -> "subprocess.Popen[bytes]":
        with childs_end:
            return subprocess.Popen(
                command,
                env=environment,
                stdin=childs_end.fileno(),
                stdout=subprocess.PIPE if capture_output else childs_end.fileno(),
                stderr=subprocess.STDOUT if capture_output else None,
                start_new_session=True,
            )

    our_end, childs_end = socket.socketpair()
    try:
        our_end.setblocking(False)
        return await asyncio.to_thread(start), our_end
    except BaseException:
        our_end.close()
        raise


async def read_output(process: "subprocess.Popen[bytes]", max_bytes: int) -> bytes:
    """Return the next bytes of the process's captured output, or b"" at its end.

    uvloop's pipe transport closes its descriptor twice. The second close can hit a file that a
    thread has opened in between, so that transport is not used.
    """
    assert process.stdout
    loop, descriptor = asyncio.get_running_loop(), process.stdout.fileno()
    readable = asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
    return os.read(descriptor, max_bytes)


async def output_of(command: Sequence[str], environment: Mapping[str, str]) -> bytes:
    """Run a command to its end, and return the last line of its output. Cancelling kills it."""
    process, our_end = await spawn([*UNDER_REAPER, *command], environment, capture_output=True)
    assert process.stdout
    try:
        with our_end, process.stdout:
            output = b""
            while more := await read_output(process, MAX_LINE_BYTES):
                output = (output + more)[-MAX_LINE_BYTES:]
        return output.strip().rpartition(b"\n")[2]
    finally:
        await asyncio.to_thread(process.wait)
