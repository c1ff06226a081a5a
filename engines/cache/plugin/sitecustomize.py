"""Keeps the host's other users away from the sockets of vLLM, PyTorch and LMCache.

Any user can connect to a loopback port, and these libraries have no setting that avoids opening
one. So import hooks replace their listeners with files and Unix sockets in a private folder.

Python runs this file at the start of every process, including those that vLLM spawns, so it also
installs the hooks of kvgate_start.py. It needs only the standard library.
"""

import importlib.util
import os
import re
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any
from uuid import uuid4


def _in_run_folder(name: str) -> str:
    return f"{os.environ['VLLM_RPC_BASE_PATH']}/{name}"


def confine_vllm(network_utils: Any) -> None:
    """Move the file through which vLLM's ranks meet, which holds NCCL's secret, out of /tmp."""
    network_utils.get_file_store_init_method = lambda: f"file://{_in_run_folder(uuid4().hex)}"


def confine_torch(distributed: Any) -> None:
    """Have a worker's ranks meet through files, and stop listening once they are connected."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    # A model that spans hosts keeps the real TCPStore, because its ranks share no folder.
    if "KVGATE_SPANS_HOSTS" not in os.environ:
        distributed.TCPStore = rendezvous.TCPStore = _store_in_run_folder(distributed.FileStore)
    gloo = distributed.ProcessGroupGloo
    connect = gloo.__init__

    def connect_and_stop_listening(*args: Any, **kwargs: Any) -> None:
        before = _descriptors()
        connect(*args, **kwargs)
        close_listeners(dict(_descriptors().items() - before.items()))

    gloo.__init__ = connect_and_stop_listening


def _store_in_run_folder(file_store: type) -> type:
    class RunFolderStore(file_store):  # type: ignore[misc]
        """Stands in for TCPStore, which lets anyone on the network read and write."""

        def __init__(
            self,
            host_name: str,
            port: int,
            world_size: int | None = None,
            is_master: bool = False,
            timeout: timedelta = timedelta(seconds=300),
            *_: object,
            master_listen_fd: int | None = None,
            **__: object,
        ) -> None:
            if master_listen_fd is not None:
                os.close(master_listen_fd)
            if is_master:
                # Nothing listens on the port, but its number is part of the file's name. It stays
                # bound, so that no other store is given the same number and file.
                self._holder = socket.socket()
                self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self._holder.bind(("127.0.0.1", port))
                port = self._holder.getsockname()[1]
            self.host, self.port = host_name, port
            # Each start of a worker has a new process session id, so it never reads a stale file.
            super().__init__(_in_run_folder(f"store-{os.getsid(0)}-{port}"))
            self.set_timeout(timeout)

    return RunFolderStore


def _descriptors() -> dict[int, str]:
    """Map each open descriptor to what it refers to, such as "socket:[1234]"."""
    targets = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets[int(link.name)] = str(link.readlink())
    return targets


def close_listeners(descriptors: dict[int, str]) -> None:
    """Close the listening sockets that the epoll instances among these descriptors watch.

    Gloo later removes its listener from epoll, and aborts if that fails. So an eventfd that never
    becomes readable takes over the listener's descriptor number and its registration.
    """
    listeners = [fd for fd, target in descriptors.items() if "socket" in target and _listens(fd)]
    for poller in (fd for fd, target in descriptors.items() if "eventpoll" in target):
        with select.epoll.fromfd(os.dup(poller)) as epoll:
            for listener in listeners:
                with suppress(FileNotFoundError):  # Another instance watches this listener.
                    epoll.unregister(listener)
                    silent = os.eventfd(0)
                    os.dup2(silent, listener, inheritable=False)
                    os.close(silent)
                    epoll.register(listener, select.EPOLLIN)


def _listens(descriptor: int) -> bool:
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        return bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    return False


def confine_cache_server(_http_server: Any) -> None:
    """Let `lmcache server` listen on Unix sockets, by `--host ipc://PATH --http-host PATH`.

    If this patch is ever missing, the server fails to bind those addresses, and opens no TCP port.
    """
    zmq_socket, config = sys.modules["zmq"].Socket, sys.modules["uvicorn"].Config
    bind, configure = zmq_socket.bind, config.__init__

    def bind_to_path(self: Any, address: str) -> Any:
        return bind(self, address.replace("tcp://ipc://", "ipc://"))

    def configure_with_path(self: Any, *args: Any, host: str, **kwargs: Any) -> None:
        configure(self, *args, uds=host, **kwargs)

    zmq_socket.bind, config.__init__ = bind_to_path, configure_with_path


class OnImport:
    """An import hook that runs the modules whose names match a pattern inside a context."""

    def __init__(self, names: str, context: Callable[[Any], AbstractContextManager[None]]) -> None:
        self._names = re.compile(names)
        self._context = context

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if not (self._names.fullmatch(name) and (spec := PathFinder.find_spec(name, path))):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_in_context(module: Any) -> None:
            with self._context(module):
                execute(module)

        loader.exec_module = execute_in_context
        return spec


def after_import(name: str, action: Callable[[Any], None]) -> OnImport:
    @contextmanager
    def then_act(module: Any) -> Iterator[None]:
        yield
        action(module)

    return OnImport(re.escape(name), then_act)


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own file of this name, which this one hides."""
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if (spec := PathFinder.find_spec(__name__, others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    import kvgate_start

    sys.meta_path[:0] = [
        after_import("vllm.utils.network_utils", confine_vllm),
        after_import("torch.distributed", confine_torch),
        after_import("lmcache.v1.multiprocess.http_server", confine_cache_server),
        after_import(kvgate_start.LOADER, kvgate_start.hasten_loading),
        OnImport(kvgate_start.LARGE_IMPORTS, kvgate_start.uncollected),
    ]
    # vLLM's forked engine core inherits asyncio's signal wakeup pipe. A signal to the core would
    # then also reach the handlers of the API server, its parent.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    _run_hidden_sitecustomize()
