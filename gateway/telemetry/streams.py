"""Keeps a closed, full or unread stdout or stderr from blocking or crashing kvgate."""

import io
import logging
import os
import select
import sys
from contextlib import suppress
from functools import cache
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue
from threading import Condition
from typing import Any, TextIO

# Once this many lines wait for a stream's reader, further output is dropped.
MAX_UNWRITTEN_LINES = 20_000
DRAIN_SECONDS = 1


class StreamQueue(QueueHandler):
    """Hands output to a thread that writes it to a file descriptor, so no caller waits or fails."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(SimpleQueue())
        self._descriptor = descriptor
        # The bound is in lines, since one record may hold the log lines of many requests.
        self._unwritten_lines = 0
        self._changed = Condition()
        listener = QueueListener(self.queue)
        listener.handle = self._write  # type: ignore[method-assign]
        listener.start()

    def put(self, data: bytes) -> bool:
        """Return False if the output is dropped, because its reader is too far behind."""
        with self._changed:
            if has_room := self._unwritten_lines < MAX_UNWRITTEN_LINES:
                self._unwritten_lines += data.count(b"\n") or 1
                self.enqueue(logging.makeLogRecord({"msg": data}))
        return has_room

    def flush(self) -> None:
        """Wait briefly until all is written. The logging module also calls this at exit."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten_lines, DRAIN_SECONDS)

    def _write(self, record: Any) -> None:
        data = record.msg
        # The disk may be full, or the pipe's reader may have left.
        with suppress(OSError):
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    # Another program that shares the pipe or terminal has made it non-blocking.
                    select.select([], [self._descriptor], [])
        with self._changed:
            self._unwritten_lines -= record.msg.count(b"\n") or 1
            self._changed.notify_all()


queue_for = cache(StreamQueue)


class _LossyFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        queue_for(self.fileno()).put(bytes(data))
        return len(data)


class _LossyText(io.TextIOWrapper):
    def __init__(self, stream: TextIO) -> None:
        file = _LossyFile(stream.fileno(), "w", closefd=False)
        super().__init__(file, stream.encoding, stream.errors, line_buffering=True)


def reopen_closed() -> None:
    """Point each closed standard stream at /dev/null.

    Otherwise the next socket or file to be opened would get that descriptor, and the log with it.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    # Python has set a stream to None if it was closed at start-up.
    sys.stdin = sys.stdin or os.fdopen(0, "r", closefd=False)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def never_wait_or_fail() -> None:
    """Make stdout and stderr drop what they can't write, for commands that only log there."""
    # A stream is left alone if a program that embeds kvgate, or a test, has replaced it.
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _LossyText(sys.stdout)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _LossyText(sys.stderr)


def write_to_stderr(text: str) -> bool:
    """Write without waiting for the reader. Return False if the text is dropped."""
    stream = sys.stderr
    is_real = stream is sys.__stderr__ or isinstance(stream, _LossyText)
    if stream and is_real:
        return queue_for(stream.fileno()).put(text.encode(stream.encoding, "backslashreplace"))
    # The progress display has replaced stderr, in order to print the text above its bars.
    with suppress(AttributeError, OSError, ValueError):
        stream.write(text)
    return True
