"""The commands `kvgate kv capture` and `kvgate kv show`."""

import importlib.util
from itertools import count, islice
from pathlib import Path
from typing import Any

import msgspec
import typer
import uvloop

from engines.errors import SetupError
from gateway.batches import input_file
from gateway.batches.input_line import Defaults
from gateway.cli import arguments
from gateway.cli.options import argument, option
from gateway.config.files import read_text, require_writable
from gateway.fleet.engine_choice import install_engine
from gateway.tools.terminal import say, show, table

kv = typer.Typer(no_args_is_help=True, help="Capture and inspect a prompt's K and V tensors.")

MAX_PROMPTS = 10_000
MAX_MESSAGES_BYTES = 64 << 20


@kv.command(cls=arguments.OpenEnded)
def capture(
    context: typer.Context,
    output: Path = option(..., "The file. Several go to NAME-1, NAME-2, ...", "--output", "-o"),
    prompt: list[str] = option([], "Raw text, with no chat template. May be repeated."),
    messages: str | None = option(None, "Chat messages: a JSON list, or a file of one."),
    prompts: Path | None = option(None, "A file of prompts, as for `batch`.", "--prompts", "-i"),
) -> None:
    """Launch MODEL and save each prompt's K and V. Give MODEL first, then any `serve` flags."""
    _require_extra()
    from gateway.kv import Capture
    from gateway.kv.runner import capture_each

    wanted: list[Any] = [*prompt, _read_messages(messages)] if messages else list(prompt)
    wanted += _read_prompts(prompts) if prompts else []
    if not (wanted and all(wanted)):
        hint = "Give --prompt, --messages or --prompts."
        raise SetupError("There is no prompt, or an empty one.", hint)
    require_writable(output)
    numbered = (output.with_stem(f"{output.stem}-{number}") for number in count(1))

    def save(captured: Capture) -> None:
        captured.save(path := next(numbered) if len(wanted) > 1 or prompts else output)
        say(f"{path}: {len(captured.keys)} layers of {list(captured.keys[0].shape)}")

    uvloop.run(capture_each(install_engine(arguments.read_settings(context.args)), wanted, save))


@kv.command("show")
def show_capture(
    file: Path = argument(..., "A file from `kvgate kv capture`."),
    picture: Path | None = option(None, "The plot. Default: FILE as .png.", "--output", "-o"),
) -> None:
    """Print a capture's shapes and norms, and draw the norms by layer and token."""
    _require_extra()
    from gateway.kv import load
    from gateway.kv.plot import draw, norms

    captured = load(file)
    keys, values = norms(captured.keys), norms(captured.values)
    show(table(("", ""), [*sorted(captured.metadata.items()), ("tokens", len(captured.token_ids))]))
    rows = (
        (n, list(layer.shape), *(f"{x:.2f}" for x in (k.mean(), k.max(), v.mean(), v.max())))
        for n, (layer, k, v) in enumerate(zip(captured.keys, keys, values, strict=True))
    )
    show(table(("layer", "shape", "mean |K|", "max |K|", "mean |V|", "max |V|"), rows))
    draw(keys, values, picture := picture or file.with_suffix(".png"))
    say(f"Drew {picture}")


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("numpy", "safetensors", "matplotlib"))):
        raise SetupError("`kvgate kv` needs more packages.", 'Install kvgate as ".[kv]".')


def _read_messages(given: str) -> list[Any]:
    """Return the chat messages in `given`, which is either JSON or the path of a JSON file."""
    if not given.lstrip().startswith(("[", "{")):
        given = read_text(Path(given), MAX_MESSAGES_BYTES)
    try:
        value = msgspec.json.decode(given)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"--messages is not JSON: {error}.", "Fix its syntax.") from None
    turns = value.get("messages") if isinstance(value, dict) else value
    if isinstance(turns, list) and all(isinstance(one, dict) and "role" in one for one in turns):
        return turns
    hint = 'Write [{"role": ..., "content": ...}].'
    raise SetupError("--messages is not a list of messages.", hint)


def _read_prompts(path: Path) -> list[Any]:
    entries = list(islice(input_file.read(path), MAX_PROMPTS + 1))
    if len(entries) > MAX_PROMPTS:
        raise SetupError(f"{path} has over {MAX_PROMPTS} prompts.", "Split it.")
    prompts = []
    for entry in entries:
        body = entry.body_to_send(Defaults())
        is_raw_text = entry.prompt and not entry.system
        prompt = entry.prompt if is_raw_text else body.get("messages") or body.get("prompt")
        if not prompt:
            raise SetupError(f"{path}, line {entry.line}: it has no prompt.", "Fix or remove it.")
        prompts.append(prompt)
    return prompts
