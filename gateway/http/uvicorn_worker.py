"""Finds the uvicorn server that runs this process as one of its workers, also under gunicorn.

ASGI tells an application neither whether other processes run it too, nor how to keep one of them
from accepting connections. So this module asks uvicorn itself.
"""

import asyncio
import signal
import socket
from dataclasses import dataclass
from typing import Any

import uvicorn

_HEARTBEAT_SECONDS = 0.5


@dataclass(frozen=True)
class UvicornWorker:
    _server: uvicorn.Server
    # The parent process has opened this socket, and has handed it to each of its workers.
    listener: socket.socket

    @classmethod
    def find(cls) -> "UvicornWorker | None":
        """Return None under another server, or if uvicorn is going to open its own socket."""
        for task in asyncio.all_tasks():
            coroutine: Any = task.get_coro()
            while frame := getattr(coroutine, "cr_frame", None):
                if frame.f_code is uvicorn.Server.serve.__code__ and frame.f_locals["sockets"]:
                    return cls(frame.f_locals["self"], frame.f_locals["sockets"][0])
                coroutine = coroutine.cr_await
        return None

    @property
    def has_own_backlog(self) -> bool:
        """Return whether each worker has a socket of its own, as under gunicorn's --reuse-port."""
        return bool(self.listener.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT))

    @property
    def should_exit(self) -> bool:
        return self._server.should_exit

    def report_started(self) -> None:
        """Let a rolling restart go on, although the application has not finished its start-up."""
        self._server.started = True

    async def send_heartbeats(self) -> None:
        """gunicorn kills a silent worker, and uvicorn's own heartbeat begins after start-up."""
        while notify := self._server.config.callback_notify:
            await notify()
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def exit_before_start(self) -> None:
        """End this process without returning from the application's start-up.

        If the start-up returned, uvicorn would accept connections here. If it raised, uvicorn would
        stop all of its workers.
        """
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
