"""The `kvgate stop` command."""

import signal
import time
from contextlib import suppress

import psutil

from engines.errors import SetupError
from engines.process.tree import is_alive
from gateway.cli.common_options import UrlOption
from gateway.tools.client import local_record

MAX_WAIT_SECONDS = 3600


def stop(url: UrlOption = None) -> None:
    """Let running requests finish, then stop the gateway. A second call ends them at once."""
    if not (record := local_record(url)):
        cause = f"You run no gateway at {url} on this machine."
        raise SetupError(cause, "Run this on its host, as the user who started it.")
    with suppress(psutil.NoSuchProcess):
        gateway = psutil.Process(record["pid"])
        gateway.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while is_alive(gateway):
            if time.monotonic() > deadline:
                cause = f"The gateway is still draining after {MAX_WAIT_SECONDS} s."
                raise SetupError(cause, "Run this again to end its requests.")
            time.sleep(0.05)
    print("Stopped.")
