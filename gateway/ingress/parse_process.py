"""Parses large bodies in a helper process.

Parsing 60 MB of JSON holds Python's interpreter lock for seconds, even in a thread, and every
stream would stand still meanwhile. The helper starts when it is first needed, and ends when its
input closes.
"""

import asyncio
import os
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from engines.process.spawn import read_stdout, spawn
from gateway.errors import BadRequest, RequestError

LARGE_BYTES = 1 << 20
MAX_SECONDS = 120
_LENGTH = struct.Struct("Q")

T = TypeVar("T")


class ParseProcess:
    def __init__(self) -> None:
        self._streams: tuple[asyncio.StreamWriter, asyncio.StreamReader] | None = None
        self._helper = ExitStack()
        self._turn = asyncio.Lock()

    async def apply(self, parse: Callable[[bytes], T], body: bytes) -> T:
        """Return `parse(body)`. It is pickled, so it must be a module's function or a partial."""
        if len(body) < LARGE_BYTES:
            return parse(body)
        async with self._turn:
            try:
                async with asyncio.timeout(MAX_SECONDS):
                    outcome = await self._exchange(parse, body)
            except BaseException as error:
                # The parsing process may have sent only part of its result, so it can't be reused.
                self.close()
                if isinstance(error, OSError | EOFError):
                    raise BadRequest("The body takes too much time or memory to parse.") from error
                raise
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def close(self) -> None:
        self._streams = None
        self._helper.close()

    async def _start(self) -> tuple[asyncio.StreamWriter, asyncio.StreamReader]:
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process, stdin_socket = await spawn(command, environment, capture_stderr=False)
        # A process that has ended stays a zombie until somebody waits for it.
        threading.Thread(target=process.wait, daemon=True).start()
        self._helper.callback(process.kill)
        _, stdin = await asyncio.open_unix_connection(sock=stdin_socket)
        self._helper.callback(stdin.transport.abort)
        stdout, transport = await read_stdout(process)
        self._helper.callback(transport.close)
        return stdin, stdout

    async def _exchange(self, parse: Callable[[bytes], T], body: bytes) -> T | RequestError:
        if not self._streams or self._streams[1].at_eof():
            self.close()
            self._streams = await self._start()
        stdin, stdout = self._streams
        stdin.write(pickle.dumps((parse, len(body))))
        for start in range(0, len(body), LARGE_BYTES):
            stdin.write(body[start : start + LARGE_BYTES])
            await stdin.drain()
        [length] = _LENGTH.unpack(await stdout.readexactly(_LENGTH.size))
        outcome: T | RequestError = pickle.loads(await stdout.readexactly(length))
        return outcome


def _run_helper() -> None:
    stdin, stdout = sys.stdin.buffer, sys.stdout.buffer
    while stdin.peek(1):  # type: ignore[union-attr]
        parse, length = pickle.load(stdin)
        try:
            reply = pickle.dumps(parse(stdin.read(length)))
        except RequestError as error:
            reply = pickle.dumps(error)
        stdout.writelines((_LENGTH.pack(len(reply)), reply))
        stdout.flush()


if __name__ == "__main__":
    _run_helper()
