"""Keeps standard streams that are closed, full or unread from harming a command."""

import atexit
import io
import os
import select
import sys
import threading
from contextlib import suppress
from typing import TextIO

# Once this much waits for a stream's reader, further output is dropped.
MAX_UNWRITTEN_BYTES = 1 << 20
DRAIN_SECONDS = 1


class _Output(io.BufferedIOBase):
    """Writes to a file descriptor from a thread, so that no caller waits or gets an error."""

    def __init__(self, descriptor: int) -> None:
        self.unwritten_bytes = 0
        self._descriptor = descriptor
        self._queued: list[bytes] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        with self._changed:
            if self.unwritten_bytes < MAX_UNWRITTEN_BYTES:
                self._queued.append(data)
                self.unwritten_bytes += len(data)
                self._changed.notify_all()
        return len(data)

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.unwritten_bytes, DRAIN_SECONDS)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queued)
                data, self._queued = b"".join(self._queued), []
            # The disk may be full, or the pipe's reader may have left.
            with suppress(OSError):
                self._write_all(memoryview(data))
            with self._changed:
                self.unwritten_bytes -= len(data)
                self._changed.notify_all()

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                # Another program that shares the pipe or terminal has made it non-blocking.
                select.select([], [self._descriptor], [])


_outputs: dict[int, _Output] = {}


def reopen_closed() -> None:
    """Point each closed standard stream at /dev/null.

    Otherwise a socket or a results file would get the stream's number, and with it the log.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    # Python has set a stream to None if it was closed at start-up.
    sys.stdin = sys.stdin or os.fdopen(0, "r", closefd=False)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def never_wait_or_fail() -> None:
    """Drop output that can't be written. This suits commands whose output is not their result."""
    # A program that calls the command's function may have put in streams of its own.
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _lossy(sys.stdout)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _lossy(sys.stderr)
    atexit.register(drain)


def is_stderr_behind() -> bool:
    """Return whether standard error's reader is so far behind that output may soon be dropped."""
    return 2 in _outputs and _outputs[2].unwritten_bytes > MAX_UNWRITTEN_BYTES // 2


def drain() -> None:
    """Wait until all output is written, but for at most DRAIN_SECONDS for each stream."""
    for output in _outputs.values():
        output.drain()


def _lossy(stream: TextIO) -> TextIO:
    output = _outputs[stream.fileno()] = _Output(stream.fileno())
    return io.TextIOWrapper(output, stream.encoding, stream.errors, line_buffering=True)  # type: ignore[type-var]
