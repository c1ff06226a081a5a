"""Parses bodies in a helper process.

Parsing 60 MB of JSON holds Python's interpreter lock for seconds, even in a thread, and every
stream would stand still meanwhile. A helper starts when it is first needed, and ends when its
input closes.
"""

import asyncio
import gc
import os
import pickle
import resource
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from engines.process.spawn import spawn
from gateway.errors import BadRequest

_WRITE_BYTES = 256 << 10
_LENGTH = struct.Struct("Q")

T = TypeVar("T")


class ParseProcess:
    def __init__(self) -> None:
        self._streams: tuple[asyncio.StreamWriter, asyncio.StreamReader] | None = None
        self._helper = ExitStack()

    async def apply(
        self, parse: Callable[[bytes], T], body: bytes, seconds: float, memory_bytes: int
    ) -> T:
        """Return `parse(body)`. `parse` is pickled, so it can't be a lambda or a closure."""
        if not self._streams or self._streams[1].at_eof() or self._streams[0].is_closing():
            self.close()
            self._streams = await self._start()
        stdin, stdout = self._streams
        try:
            async with asyncio.timeout(seconds):
                stdin.write(pickle.dumps((parse, len(body), memory_bytes)))
                for start in range(0, len(body), _WRITE_BYTES):
                    stdin.write(memoryview(body)[start : start + _WRITE_BYTES])
                    await stdin.drain()
                [length] = _LENGTH.unpack(await stdout.readexactly(_LENGTH.size))
                outcome: T | Exception = pickle.loads(await stdout.readexactly(length))
        except BaseException as error:
            # The helper may still be parsing, or have sent a part of its result, so it is ended.
            self.close()
            if isinstance(error, TimeoutError):
                cause = f"The body takes over {seconds:g} s to parse (parse_timeout)."
                raise BadRequest(cause) from None
            if isinstance(error, OSError | EOFError):
                raise BadRequest("The body takes too much memory to parse.") from error
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._streams = None
        self._helper.close()

    async def _start(self) -> tuple[asyncio.StreamWriter, asyncio.StreamReader]:
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process, connection = await spawn(command, environment, capture_output=False)
        # A process that has ended stays a zombie until somebody waits for it.
        threading.Thread(target=process.wait, daemon=True).start()
        self._helper.callback(process.kill)
        stdout, stdin = await asyncio.open_unix_connection(sock=connection)
        self._helper.callback(stdin.transport.abort)
        return stdin, stdout


def _run_helper() -> None:
    stdin, stdout = sys.stdin.buffer, sys.stdout.buffer
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    while stdin.peek(1):  # type: ignore[union-attr]
        parse, length, memory_bytes = pickle.load(stdin)
        # `setrlimit` fails if the operator has set a lower hard limit, which then applies.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, hard_limit))
        # Parsed JSON has no cycles, and looking for them would take most of the time.
        gc.disable()
        try:
            reply = pickle.dumps(parse(stdin.read(length)))
        except MemoryError:
            return
        except Exception as error:  # noqa: BLE001 - the gateway raises it
            reply = pickle.dumps(error)
        gc.enable()
        stdout.writelines((_LENGTH.pack(len(reply)), reply))
        stdout.flush()


if __name__ == "__main__":
    _run_helper()
