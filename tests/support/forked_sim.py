"""A `kvgate-sim` that starts in a fraction of the time, since the suite launches hundreds.

The gateway launches a small proxy, which has the simulated engine run in a fork of a process that
has already imported it. The proxy has the command line and the environment, passes on SIGINT and
SIGTERM, and exits as the engine does. If the proxy is killed, so is the engine. But the engine and
its core are not the proxy's children, and SIGSTOP does not reach them. A test of those has
the mark `unforked_sim`.
"""

import fcntl
import gc
import marshal
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from engines.process.reaper import die_with_parent
from tests.support.forked import exiting_quickly

_FOLDER = Path(tempfile.gettempdir(), f"forked-sim-{secrets.token_hex(8)}")
PROXY, _SERVER, _IN_USE = _FOLDER / "kvgate-sim", _FOLDER / "server", _FOLDER / "in-use"
# The modules `signal`, `socket` and `json` would take longer to import than all the rest.
_PROXY_SOURCE = f"""#!{sys.executable}
import _signal, _socket, marshal, os, sys

if not os.path.exists("{_IN_USE}"):
    from loadtests.engine.cli import main
    main()
link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
link.connect("{_SERVER}")
order = marshal.dumps([sys.argv, os.getcwd(), dict(os.environ)])
outputs = b"".join(number.to_bytes(4, sys.byteorder) for number in (1, 2))
link.sendmsg([order], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, outputs)])
pid = int(link.recv(32))
for number in (_signal.SIGINT, _signal.SIGTERM):
    _signal.signal(number, lambda number, _: os.kill(pid, number))
status = int(link.recv(32))
if status < 0:
    if -status != _signal.SIGKILL:
        _signal.signal(-status, _signal.SIG_DFL)
    _signal.raise_signal(-status)
os._exit(status)
"""
_MESSAGE_BYTES = 1 << 17


@contextmanager
def installed():
    """Write the proxy, and run the fork server, for the length of the block."""
    _FOLDER.mkdir()
    PROXY.write_text(_PROXY_SOURCE)
    PROXY.chmod(0o755)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(_SERVER))
        listener.listen()
        plain = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "SSL_CERT_FILE": os.devnull}
        command = [sys.executable, "-P", __file__]
        server = subprocess.Popen(command, stdin=listener, env=plain, cwd="/")
    try:
        yield
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(_FOLDER)


@contextmanager
def forking():
    """Outside this block, the proxy runs the engine in its own process."""
    _IN_USE.symlink_to(_SERVER)
    try:
        yield
    finally:
        _IN_USE.unlink()


def _serve():
    """Fork for each proxy. Only the fork that is to run an engine returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as listener:
        while True:
            with listener.accept()[0] as link:
                if os.fork() == 0:
                    return _become(link)


def _become(link):
    """Fork once more, so that a parent is left to report the exit status and to end the core."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    order, outputs, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, 2)
    if not order:
        os._exit(0)
    # The proxy sends nothing more, so the kernel kills this process group when the proxy dies.
    fcntl.fcntl(link, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(link, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(link, fcntl.F_SETFL, os.O_ASYNC)
    if pid := os.fork():
        try:
            link.send(b"%d" % pid)
            # The engine is not reaped, so the proxy's signals can't reach a new owner of its pid.
            end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            link.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
            link.recv(1)
        finally:
            os.killpg(0, signal.SIGKILL)
    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), *outputs)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv, folder, variables = marshal.loads(order)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)


if __name__ == "__main__":
    die_with_parent()
    with exiting_quickly():
        gc.disable()
        import loadtests.engine.cache_server  # noqa: F401
        from loadtests.engine.cli import main

        gc.freeze()
        gc.enable()
        _serve()
        main()
