"""Runs the `kvgate` command in a fork of a process that has already imported it.

Importing takes a second of CPU, which is most of what a test of a command costs. A fork has its
own pid, session, folder and environment. But `ps` shows the fork server's command line, and
variables such as PYTHONPATH have no effect. A test of those, or one that needs pipes, runs the real
program.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from tempfile import TemporaryFile

_MESSAGE_BYTES = 1 << 17
# None of these may read the environment as it is imported, as huggingface_hub does.
_PRELOADED = (
    *("gateway.cli.serve", "gateway.cli.status", "gateway.cli.batch", "gateway.cli.join"),
    *("gateway.cli.operate", "gateway.cli.key", "gateway.cli.usage", "gateway.cli.run"),
    # httpx2 imports these at its first call.
    *("httpcore2", "anyio._backends._asyncio", "encodings.idna"),
)


class Forked:
    """A running `kvgate` command, with the methods of `subprocess.Popen` that tests use.

    `constants` maps names such as "engines.cache.tier.WATCH_SECONDS" to other values.
    """

    def __init__(self, words, *, stdout, stderr, cwd=None, env=None, constants=None):
        self.args, self.returncode = ["kvgate", *map(str, words)], None
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        variables = {name: str(value) for name, value in (env or os.environ).items()}
        folder = os.path.realpath(cwd or ".")
        order = json.dumps([self.args, folder, variables, constants or {}]).encode()
        with theirs:
            socket.send_fds(server(), [order], [each.fileno() for each in (theirs, stdout, stderr)])
        self.pid = int(self._link.recv(32))

    def poll(self):
        with suppress(BlockingIOError):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            self._link.settimeout(timeout)
            self.returncode = int(self._link.recv(32))
            self._link.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_kvgate(*words, env=None, constants=None, seconds=600):
    """Run a command to its end, like `subprocess.run` with `capture_output` and `text`."""
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        process = Forked(words, stdout=stdout, stderr=stderr, env=env, constants=constants)
        try:
            status = process.wait(seconds)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, status, stdout.read(), stderr.read())


@cache
def server():
    """Start the fork server, which exits when this process does. Return the socket to it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # A test's own variables must not reach the server, which outlives the test.
    plain = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with theirs:
        command = [sys.executable, "-P", __file__]
        process = subprocess.Popen(command, stdin=theirs, env=plain, cwd="/")
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _serve():
    """Fork for each order. Only the fork that is to run a command returns."""
    orders = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        order, descriptors, _, _ = socket.recv_fds(orders, _MESSAGE_BYTES, 3)
        if not order:
            os._exit(0)
        if os.fork() == 0:
            orders.close()
            return _become(*json.loads(order), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _become(arguments, folder, variables, constants, link, stdout, stderr):
    """Fork once more, so that a parent is left to report the command's exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        with suppress(OSError):
            os.write(link, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = arguments
    os.write(link, b"%d" % os.getpid())
    os.close(link)
    for name, value in constants.items():
        pkgutil.resolve_name(name)  # A name that no longer exists must fail the test.
        owner, _, attribute = name.rpartition(".")
        setattr(pkgutil.resolve_name(owner), attribute, value)


@contextmanager
def exiting_quickly():
    """After `sys.exit` in this block, join threads and run exit handlers, but free no modules.

    To free them, a fork would copy nearly every page that it shares with the server, which takes
    longer than most commands. The imports belong in the block, so that their handlers run first.
    """

    def leave():
        if ending:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ending.code if isinstance(ending.code, int) else int(bool(ending.code)))

    ending = None
    atexit.register(leave)
    try:
        yield
    except SystemExit as error:
        ending = error
        raise


if __name__ == "__main__":
    with exiting_quickly():
        gc.disable()
        for module in _PRELOADED:
            importlib.import_module(module)
        from gateway.cli import main

        gc.freeze()
        gc.enable()
        _serve()
        main()
