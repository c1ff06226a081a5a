"""The `kvgate reload` command."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console

from engines.errors import SetupError
from gateway.cli.common_options import UrlOption
from gateway.tools.client import GatewayClient
from gateway.tools.terminal import text

_POLL_SECONDS = 0.5


def reload(url: UrlOption = None) -> None:
    """Make the gateway read its settings again. If they are invalid, it keeps the old ones."""
    client = GatewayClient.find(url, reads_env_file=False)
    with _showing_progress(client):
        result = client.call("POST", "/reload")
    print("Reloaded.")
    if result["needs_restart"]:
        print(f"These change only with a restart: {', '.join(result['needs_restart'])}")


@contextmanager
def _showing_progress(client: GatewayClient) -> Iterator[None]:
    """Print a line whenever a worker that is starting gets further, until the block ends."""
    console = Console(stderr=True, soft_wrap=True)
    has_ended = threading.Event()
    shown: dict[str, str] = {}

    def show_changes() -> None:
        # The reload may have changed the admin's key, so the key is looked up each time.
        engines = GatewayClient.find(client.url, reads_env_file=False).call("GET", "/engines")
        for engine in engines:
            name = engine["engine_id"]
            line = f"{name} {engine['state']}: {engine['detail']}".rstrip(": ")
            is_of_interest = engine["state"] == "starting" or name in shown
            if is_of_interest and line != shown.get(name) and not has_ended.is_set():
                if not shown:
                    console.print("Waiting for workers. Changes to keys do not wait for them.")
                console.print(text(line))
                shown[name] = line

    def keep_showing() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            # A poll is refused if it comes between a change of key and the new connection file.
            with suppress(SetupError):
                show_changes()

    thread = threading.Thread(target=keep_showing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join(_POLL_SECONDS)
