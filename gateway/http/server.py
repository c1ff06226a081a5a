"""The HTTP server that the `kvgate` command runs: its socket, TLS, and accept loop."""

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from email.utils import formatdate
from functools import partial
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from engines.errors import SetupError
from engines.tasks import background, cancel
from gateway.config import Settings
from gateway.config.live import LiveSettings
from gateway.http.client_connection import KEEP_ALIVE_SECONDS, ClientConnection
from gateway.http.connections import Connections
from gateway.http.headers import Headers

log = logging.getLogger(__name__)

BACKLOG = 4096
SWEEP_SECONDS = 0.5
# When the server stops, handlers that are still running are cancelled after this long.
STOP_SECONDS = 1
_FULL_RETRY_SECONDS = 0.01


class Listener:
    """The listening socket, with its URL for other hosts and its URL for this host."""

    def __init__(self, settings: Settings) -> None:
        self.tls = _tls_context(settings) if settings.ssl_certfile else None
        self.socket = _bind(settings.host, settings.port)
        loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host)
        self.url = self.url_at(socket.gethostname() if loopback else settings.host)
        self.local_host = loopback or settings.host
        self.local_url = self.url_at(self.local_host)

    def url_at(self, host: str) -> str:
        scheme, port = "https" if self.tls else "http", self.socket.getsockname()[1]
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def _bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both
        )
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"Address already in use: another server has port {port} on {host}.",
                "Stop it if it is an earlier one of yours, or choose another --port.",
            ) from None
        raise SetupError(
            f"Can't listen on {host}, port {port}: {error}.",
            "Give a --host of this machine, and a --port above 1023.",
        ) from None


def _tls_context(settings: Settings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(str(settings.ssl_certfile), settings.ssl_keyfile, password="")
    except OSError as error:
        raise SetupError(
            f"Can't serve TLS with {settings.ssl_certfile}: {error.strerror}.",
            "--ssl-certfile and --ssl-keyfile must be a matching PEM pair with no passphrase.",
        ) from None
    return context


class HttpServer:
    """Accepts connections in batches, and hands each to a `ClientConnection`.

    uvloop accepts one connection a turn, so a burst of new clients would wait seconds behind the
    streams that are already running.
    """

    def __init__(
        self,
        app: ASGIApp,
        listener: Listener,
        settings: LiveSettings,
        has_valid_key: Callable[[Headers], bool],
    ) -> None:
        self.connections = Connections(settings, has_valid_key)
        self._app = app
        self._listener = listener
        self._loop = asyncio.get_running_loop()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._listener.socket.setblocking(False)
        self._listen()
        try:
            async with background(self._sweep()):
                yield
        finally:
            self._loop.remove_reader(self._listener.socket.fileno())
            self._listener.socket.close()
            for connection in self.connections.open:
                connection.close_when_idle()
            if handlers := self.connections.tasks:
                await asyncio.wait(handlers, timeout=STOP_SECONDS)
                await cancel(handlers)

    async def _sweep(self) -> None:
        while True:
            self.connections.date = formatdate(usegmt=True).encode()
            self.connections.enforce_limits()
            await asyncio.sleep(SWEEP_SECONDS)

    def _listen(self) -> None:
        if (descriptor := self._listener.socket.fileno()) >= 0:
            self._loop.add_reader(descriptor, self._accept)

    def _pause_listening(self, seconds: float) -> None:
        """Leave new connections in the kernel's backlog for a while."""
        self._loop.remove_reader(self._listener.socket.fileno())
        self._loop.call_later(seconds, self._listen)

    def _accept(self) -> None:
        # A connection is waiting to be accepted, so it is worth closing a keyless one for it.
        if not self.connections.make_room():
            self._pause_listening(_FULL_RETRY_SECONDS)
        for _ in range(self.connections.room):
            try:
                accepted, _address = self._listener.socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("Can't accept connections: %s", error.strerror)
                self._pause_listening(1)
                return
            ClientConnection(self._app, self.connections, accepted, self._listener.tls)


@asynccontextmanager
async def serving_on_unix_socket(app: ASGIApp, path: Path) -> AsyncIterator[None]:
    """Serve the gateway's own child processes, which are trusted and need no connection limits."""
    config = await asyncio.to_thread(_uvicorn_config, app)
    new_protocol = partial(HttpToolsProtocol, config, ServerState(), {})
    loop = asyncio.get_running_loop()
    server = await loop.create_unix_server(new_protocol, path, backlog=BACKLOG)
    try:
        yield
    finally:
        server.close()
        await asyncio.to_thread(path.unlink, missing_ok=True)


def _uvicorn_config(app: ASGIApp) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    config.load()
    return config
