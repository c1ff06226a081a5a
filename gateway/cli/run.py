"""The command `kvgate run`, which serves for as long as another program runs."""

import asyncio
import os
import re
import shutil
import signal
from contextlib import suppress
from functools import partial

import psutil
import typer

from engines.errors import SetupError
from engines.process import reaper
from engines.process.tree import is_alive
from gateway.api.client_settings import ModelAccess, claude_code_model_variables
from gateway.cli.serve import with_gateway
from gateway.config.keys import fingerprint_of, inference_key_of
from gateway.http.server import Listener
from gateway.runtime.service import Service

# These variables hold the gateway's own secrets, so the user's command does not inherit them.
_WITHHELD_VARIABLES = [
    f"KVGATE_{name}" for name in ("BACKEND_API_KEY", "JOIN_KEY", "REDIS_URL", "ALERT_WEBHOOK")
]


def run(context: typer.Context) -> None:
    """Serve while the command after `--` runs, with OpenAI's and Anthropic's variables set."""
    words = context.args
    split = words.index("--") if "--" in words else len(words)
    if not (command := words[split + 1 :]):
        hint = "Write: kvgate run MODEL [FLAGS] -- COMMAND [ARGUMENTS]"
        raise SetupError("There is no command to run.", hint)
    if not shutil.which(command[0]):
        raise SetupError(f"{command[0]} is not a program that can be run.", "Check its path.")
    status = with_gateway(words[:split], partial(_run, command), port=0)
    raise typer.Exit(128 + signal.SIGTERM if status is None else status)


async def _run(command: list[str], service: Service, listener: Listener, _file: object) -> int:
    try:
        # The command is to get SIGTERM if kvgate dies. The kernel sends that signal when the thread
        # that forked the command ends, so the fork must happen on the main thread.
        child = await asyncio.create_subprocess_exec(
            *command, env=_environment(service, listener), preexec_fn=reaper.die_with_parent
        )
    except OSError as error:
        raise SetupError(f"Can't run {command[0]}: {error.strerror}.", "Check it.") from None
    try:
        return reaper.shell_exit_status(await child.wait())
    finally:
        if child.returncode is None:
            await _end(child.pid, service.settings.drain_timeout)


def _environment(service: Service, listener: Listener) -> dict[str, str]:
    """Return the command's variables, which have an inference key in place of any admin's key."""
    settings, url, cards = service.settings, listener.local_url, service.fleet.cards()
    key = inference_key_of(service.key) if service.key else "none"
    # Claude Code's variables describe one model: the one in ANTHROPIC_MODEL, or else the first.
    card = cards.get(os.environ.get("ANTHROPIC_MODEL", "")) or next(iter(cards.values()), {})
    variables = {}
    if card.get("max_model_len"):
        variables = claude_code_model_variables(ModelAccess.to(url, key, card))
    admins = {fingerprint_of(each.get_secret_value().encode()) for each in settings.api_key}
    admins |= {each.hash for each in settings.keys if each.role == "admin"}
    for name, value in os.environ.items():
        if name.upper() not in _WITHHELD_VARIABLES:
            is_admins = fingerprint_of(os.fsencode(value.strip())) in admins
            variables[name] = key if is_admins and re.search("(?i)KEY|TOKEN", name) else value
    # A cluster's HTTP proxy can't reach this node's loopback address.
    for name in ("no_proxy", "NO_PROXY"):
        known = os.environ.get(name) or os.environ.get(name.swapcase())
        variables[name] = f"{known},{listener.local_host}" if known else listener.local_host
    # Overwrite every spelling, since a leftover value could send a key to the wrong server.
    # LangChain reads OPENAI_API_BASE, and Anthropic's SDK sends both of its key variables.
    variables |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1")
    variables |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), key)
    return variables | {"ANTHROPIC_BASE_URL": url}


async def _end(pid: int, seconds: float) -> None:
    """End the command and its children while the gateway still serves, so that they can finish."""
    tree: list[psutil.Process] = []
    with suppress(psutil.Error):
        command = psutil.Process(pid)
        tree = [command, *await asyncio.to_thread(command.children, recursive=True)]
    _signal(tree, signal.SIGTERM)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while await asyncio.to_thread(any, map(is_alive, tree)):
                    await asyncio.sleep(0.05)
    finally:
        _signal(tree, signal.SIGKILL)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
