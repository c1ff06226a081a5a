"""Finds blocking calls on the event loop by what is called, and so without any clock."""

import asyncio
import functools
import os
import re
import sys
import time
import traceback
from contextlib import contextmanager

import pynvml
import pytest
import uvloop
import yaml

from tests.support.processes import ROOT

_PRODUCT = (str(ROOT / "gateway"), str(ROOT / "engines"))
# Python raises an audit event for each of these.
_AUDITED = {"open", "subprocess.Popen", "socket.getaddrinfo", "tempfile.mkdtemp", "shutil.rmtree"}
_AUDITED |= {"os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename", "os.link"}
_UNAUDITED = [
    (os, "stat"),
    (os, "lstat"),
    (time, "sleep"),
    (yaml.constructor.BaseConstructor, "construct_document"),
    (pynvml, "nvmlInit"),
    (uvloop.Loop, "subprocess_exec"),
]
# Libraries import some modules on first use, and FastAPI reads each handler's source once.
_READS_SOURCE = re.compile(r"importlib\._bootstrap|/(linecache|inspect)\.py$")
_findings = None


def _note(call):
    if _findings is None or asyncio._get_running_loop() is None:
        return
    files = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe())]
    if any(_READS_SOURCE.search(name) for name, _ in files):
        return
    for name, line in files:
        if name.startswith(_PRODUCT):
            _findings.add(f"{call} from {name}:{line}")
            return


def _audit(event, _arguments):
    if event in _AUDITED:
        _note(event)


def _noting(name, function):
    def wrapper(*args, **kwargs):
        _note(name)
        return function(*args, **kwargs)

    return wrapper


@functools.cache
def _install_audit_hook():
    """A hook can't be removed again, so it does nothing outside `blocking_calls`."""
    sys.addaudithook(_audit)


@contextmanager
def blocking_calls():
    """Yield the set of blocking calls that kvgate's code makes on an event loop in the block."""
    global _findings
    _install_audit_hook()
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in _UNAUDITED:
            patch.setattr(owner, name, _noting(name, getattr(owner, name)))
        _findings = found = set()
        try:
            yield found
        finally:
            _findings = None
