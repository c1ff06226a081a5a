"""Passes the file descriptors of a worker's GPU memory to LMCache's server, over Unix sockets.

In sleep mode, vLLM's GPU memory can be shared only as a file descriptor, which LMCache's ZMQ
messages can't carry. So a message holds an id for each descriptor, and the worker offers the
descriptor on a socket that is named by this id.
"""

import os
import selectors
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

TAKE_SECONDS = 10


def _path(export_id: bytes) -> Path:
    return Path(os.environ["VLLM_RPC_BASE_PATH"], export_id.hex())


@contextmanager
def offering(descriptors: Mapping[bytes, int]) -> Iterator[Callable[[float], None]]:
    """Offer descriptors. The yielded function hands over any that the server asks for in time."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for export_id, descriptor in descriptors.items():
            path = _path(export_id)
            listener = stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
            stack.callback(path.unlink)
            selector.register(listener, selectors.EVENT_READ, (listener, descriptor))

        def serve(seconds: float) -> None:
            for ready, _ in selector.select(seconds):
                listener, descriptor = ready.data
                with listener.accept()[0] as server:
                    socket.send_fds(server, [b"."], [descriptor])

        yield serve


def take(export_id: bytes) -> int:
    """Fetch a descriptor that a worker offers. The caller must close it."""
    with socket.socket(socket.AF_UNIX) as worker:
        worker.settimeout(TAKE_SECONDS)
        worker.connect(str(_path(export_id)))
        _, [descriptor], _, _ = socket.recv_fds(worker, 1, 1)
    return descriptor
