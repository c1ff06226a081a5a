"""The commands with which an operator steers a running gateway and its workers."""

import signal
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import psutil

from engines.errors import SetupError
from engines.process.recent_lines import MAX_LINES
from engines.process.tree import is_alive
from engines.text import printable
from gateway.cli.options import URL, argument, option
from gateway.http.gateway_client import GatewayClient, Refusal
from gateway.tools.find_gateway import find_gateway, require_local_record
from gateway.tools.terminal import remark, say

MAX_WAIT_SECONDS = 3600
POLL_SECONDS = 0.2

_TARGET = argument(None, "An engine id or a model. Default: every worker.")
_WAIT = option(True, "Return only when it is done.")


def sleep(
    target: str | None = _TARGET,
    level: int | None = option(None, "1 keeps the weights in RAM; 2 drops them.", min=1, max=2),
    url: str | None = URL,
) -> None:
    """Let running requests finish, then free the workers' GPU memory."""
    _send(find_gateway(url), "/sleep", target, "asleep", level)


def park(target: str | None = _TARGET, url: str | None = URL) -> None:
    """Let running requests finish, then put the workers to sleep and free all their GPU memory."""
    client = find_gateway(url)
    _send(client, "/park", target, "parked", leave_out=_stopped(client.workers()))


def wake(target: str | None = _TARGET, url: str | None = URL) -> None:
    """Wake or start workers now, without waiting for their next request."""
    client = find_gateway(url)
    workers = client.workers()
    # Stopped models may share GPUs, so starting all of them would make each evict the one before.
    models = {tuple(worker["serving_models"][:1]) for worker in workers}
    stopped = _stopped(workers) if len(models) > 1 and not target else []
    for name in stopped:
        say(f"{name} is stopped; name it to start it.")
    spares = [worker["engine_id"] for worker in workers if worker["spare"]]
    _send(client, "/wake_up", target, "awake", leave_out=stopped + spares)


def drain(target: str | None = _TARGET, wait: bool = _WAIT, url: str | None = URL) -> None:
    """Send workers no new request until `kvgate resume`, and let their running ones finish."""
    client = find_gateway(url)
    names = [worker["engine_id"] for worker in client.workers(target)]
    for name in names:
        client.call("POST", "/drain", id=name)
    for name in names:
        worker = _wait_for(client, name, lambda now: not (wait and now["load"] and now["drained"]))
        say(f"{name} is {worker['label']}.")


def resume(target: str | None = _TARGET, url: str | None = URL) -> None:
    """Put drained workers back in rotation."""
    _send(find_gateway(url), "/resume", target, "back in rotation")


def restart(target: str | None = _TARGET, wait: bool = _WAIT, url: str | None = URL) -> None:
    """Restart workers one after another, each once its running requests have finished."""
    client = find_gateway(url)
    workers = client.workers(target)
    # Only launched workers have a log, and only they can be restarted. If there is none, ask
    # anyway, so that the user sees the gateway's explanation.
    for worker in [worker for worker in workers if worker["log"]] or workers:
        [before] = client.workers(name := worker["engine_id"])
        if before["state"] == "stopped":
            say(f"{name} is stopped, and starts on demand.")
            continue
        if before["spare"] and before["state"] in ("asleep", "parked"):
            say(f"{name} is a spare, and stays {before['state']}.")
            continue
        client.call("POST", "/restart", id=name)
        say(f"{name} is restarting.")
        if wait:
            _wait_for(client, name, partial(_is_back, before))
            say(f"{name} is back.")


def reload(url: str | None = URL) -> None:
    """Make the gateway read its settings again. If they are invalid, it keeps the old ones."""
    client = find_gateway(url, reads_env_file=False)
    has_ended = threading.Event()
    progress = threading.Thread(target=_show_starts, args=(client.url, has_ended), daemon=True)
    progress.start()
    try:
        needs_restart = client.call("POST", "/reload")["needs_restart"]
    finally:
        has_ended.set()
        progress.join(POLL_SECONDS)
    say("Reloaded.")
    if needs_restart:
        say(f"These change only with a restart: {', '.join(needs_restart)}")


def stop(url: str | None = URL) -> None:
    """Let running requests finish, then stop the gateway. A second call ends them at once."""
    with suppress(psutil.NoSuchProcess):
        gateway = psutil.Process(require_local_record(url)["pid"])
        gateway.send_signal(signal.SIGTERM)
        _wait(lambda: not is_alive(gateway), "Draining", "Run this again to end its requests.")
    say("Stopped.")


def logs(
    target: str | None = argument(None, "An engine id, a model, or `gateway`. Default: all."),
    follow: bool = option(False, "Keep printing.", "--follow", "-f"),
    lines: int = option(100, "Begin with so many of each.", "--lines", "-n", min=1, max=MAX_LINES),
    url: str | None = URL,
) -> None:
    """Print the last lines of the gateway's log and of its workers'."""
    client = find_gateway(url)
    # For each log, this is the number of the last line that has been printed.
    cursors: dict[str | None, int] = {}
    with suppress(KeyboardInterrupt):
        while True:
            for name in (names := _log_names(client, target)):
                after, prefix = cursors.get(name), f"{name or 'gateway'} | " * (len(names) > 1)
                try:
                    count = lines if after is None else MAX_LINES
                    found = client.call("GET", "/log", id=name, lines=count, after=after)
                except Refusal as refusal:
                    if refusal.status != HTTPStatus.BAD_REQUEST:
                        raise
                    continue  # A reload has just removed the worker.
                cursors[name] = found["cursor"]
                missed = 0 if after is None else found["cursor"] - after - len(found["lines"])
                if missed > 0:
                    say(f"{prefix}[{missed} lines came too fast to be shown]")
                for line in found["lines"]:
                    say(prefix + line)
            if not follow:
                return
            time.sleep(2 * POLL_SECONDS)


def _stopped(workers: list[dict[str, Any]]) -> list[str]:
    return [worker["engine_id"] for worker in workers if worker["state"] == "stopped"]


def _log_names(client: GatewayClient, target: str | None) -> list[str | None]:
    """Return the ids of the workers whose logs are wanted. None stands for the gateway's log."""
    if target == "gateway":
        return [None]
    launched = [worker["engine_id"] for worker in client.workers(target) if worker["log"]]
    if target and not launched:
        raise SetupError(f"{target} is attached, so kvgate does not have its log.", "")
    return launched if target else [*launched, None]


def _show_starts(url: str, has_ended: threading.Event) -> None:
    """Print a line whenever a worker that is starting gets further."""
    shown: dict[str, str] = {}
    while not has_ended.wait(2 * POLL_SECONDS):
        # The reload may change the admin's key, so read it from the connection file for each poll.
        # A poll fails if the key has changed and the file has not yet, and is simply skipped.
        with suppress(SetupError):
            for worker in find_gateway(url, reads_env_file=False).call("GET", "/engines"):
                name = worker["engine_id"]
                line = f"{name} {worker['state']}: {worker['detail']}".rstrip(": ")
                is_of_interest = worker["state"] == "starting" or name in shown
                if is_of_interest and line != shown.get(name) and not has_ended.is_set():
                    if not shown:
                        remark("Waiting for workers. Changes to keys do not wait for them.")
                    remark(line)
                    shown[name] = line


def _is_back(before: dict[str, Any], now: dict[str, Any]) -> bool:
    # Restarting a hung worker kills it, which is recorded as one failure. That one is expected.
    is_expected = before["label"] == "not answering" and now["restarts"] <= before["restarts"] + 1
    if now["last_failure"] != before["last_failure"] and not is_expected:
        cause = printable(f"{now['engine_id']} has failed: {now['last_failure']['cause']}")
        raise SetupError(cause, "No further worker was restarted.")
    is_new_process = before["state"] == "starting" or now["pid"] != before["pid"]
    return is_new_process and now["state"] in ("ready", "asleep", "parked", "stopped")


def _wait_for(client: GatewayClient, name: str, is_done: Callable[[Any], bool]) -> Any:
    """Poll a worker's entry in /engines until `is_done` accepts it, and return that entry."""
    return _wait(
        lambda: next(filter(is_done, client.workers(name)), None), name, "See `kvgate status`."
    )


def _wait(result: Callable[[], Any], subject: str, hint: str) -> Any:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while not (found := result()):
        if time.monotonic() > deadline:
            raise SetupError(f"{subject} took over {MAX_WAIT_SECONDS} s.", hint)
        time.sleep(POLL_SECONDS)
    return found


def _send(
    client: GatewayClient,
    path: str,
    target: str | None,
    outcome: str,
    level: int | None = None,
    leave_out: Collection[str] = (),
) -> None:
    """POST to `path` for the target, or for every worker. Report any refusals only at the end."""
    ids = [worker["engine_id"] for worker in client.workers()]
    refusals = []
    for name in [target] if target else [name for name in ids if name not in leave_out]:
        try:
            client.call("POST", path, level=level, **{"id" if name in ids else "model": name})
            say(f"{name} is {outcome}.")
        except Refusal as refusal:
            refusals.append(str(refusal))
    if refusals:
        raise SetupError("\n".join(dict.fromkeys(refusals)), "")
