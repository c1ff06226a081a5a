"""Reads large bodies in another process.

Parsing 60 MB of JSON can hold the interpreter for seconds, in a thread too, and every stream would
stand still meanwhile. The helper is started when first needed, and ends when its input closes.
"""

import asyncio
import os
import pickle
import struct
import sys
from collections.abc import Callable
from typing import TypeVar

from gateway.errors import BadRequest, RequestError

LARGE_BYTES = 1 << 20
MAX_SECONDS = 120
_LENGTH = struct.Struct("Q")

T = TypeVar("T")


class ParseProcess:
    def __init__(self) -> None:
        self._helper: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def apply(self, work: Callable[[bytes], T], raw: bytes) -> T:
        """`work` must be a module's function, or a partial of one, so that it can be pickled."""
        if len(raw) < LARGE_BYTES:
            return work(raw)
        async with self._turn:
            try:
                async with asyncio.timeout(MAX_SECONDS):
                    outcome = await self._exchange(work, raw)
            except BaseException as error:
                self.close()  # it may be halfway through a reply
                if isinstance(error, OSError | EOFError):
                    raise BadRequest("The body takes too much time or memory to parse.") from error
                raise
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def close(self) -> None:
        if self._helper and self._helper.returncode is None:
            self._helper.kill()
        self._helper = None

    async def _exchange(self, work: Callable[[bytes], T], raw: bytes) -> T | RequestError:
        if not self._helper or self._helper.returncode is not None:
            self._helper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the gateway, which drains first
            )
        sink, source = self._helper.stdin, self._helper.stdout
        assert sink
        assert source
        sink.write(pickle.dumps((work, len(raw))))
        for start in range(0, len(raw), LARGE_BYTES):
            sink.write(raw[start : start + LARGE_BYTES])
            await sink.drain()
        [length] = _LENGTH.unpack(await source.readexactly(_LENGTH.size))
        outcome: T | RequestError = pickle.loads(await source.readexactly(length))
        return outcome


def _help() -> None:
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while source.peek(1):  # type: ignore[union-attr]
        work, length = pickle.load(source)
        try:
            reply = pickle.dumps(work(source.read(length)))
        except RequestError as error:
            reply = pickle.dumps(error)
        sink.writelines((_LENGTH.pack(len(reply)), reply))
        sink.flush()


if __name__ == "__main__":
    _help()
