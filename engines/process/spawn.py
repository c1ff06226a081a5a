"""Starts a child process without blocking the event loop.

asyncio's own subprocess functions fork, and wait for the program to be loaded, on the loop.
"""

import asyncio
import socket
import subprocess
from collections.abc import Mapping, Sequence


async def spawn(
    command: Sequence[str], environment: Mapping[str, str], *, capture_stderr: bool
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Start a command, and return its process and a socket that is its standard input.

    The child must exit when that socket closes. It then ends however the gateway ends, and also
    if this call is cancelled. It runs in a session of its own, so that Ctrl-C reaches only the
    gateway, which drains first.
    """

    def start() -> "subprocess.Popen[bytes]":
        with childs_end:
            return subprocess.Popen(
                command,
                env=environment,
                stdin=childs_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if capture_stderr else None,
                start_new_session=True,
            )

    our_end, childs_end = socket.socketpair()
    try:
        our_end.setblocking(False)
        return await asyncio.to_thread(start), our_end
    except BaseException:
        our_end.close()
        raise


async def read_stdout(
    process: "subprocess.Popen[bytes]",
) -> tuple[asyncio.StreamReader, asyncio.BaseTransport]:
    """Connect a stream to the process's standard output. Closing the transport closes the pipe."""
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), process.stdout
    )
    return reader, transport
