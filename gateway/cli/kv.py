"""The `kvgate kv capture` and `kvgate kv show` commands."""

import importlib.util
import json
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import uvloop
from rich.console import Console

from engines.errors import SetupError
from gateway.cli import arguments
from gateway.config.files import read_text, require_writable
from gateway.fleet.engine_choice import install_engine
from gateway.tools.batch import input_file
from gateway.tools.terminal import table, text

if TYPE_CHECKING:
    from gateway.kv import Capture

commands = typer.Typer(no_args_is_help=True, help="Capture and inspect a prompt's K and V tensors.")

MAX_PROMPTS = 10_000
MAX_MESSAGES_BYTES = 64 << 20


@commands.command(cls=arguments.OpenEnded)
def capture(
    context: typer.Context,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="The file to write. Several prompts go to NAME-1, NAME-2, ..."
        ),
    ],
    prompt: Annotated[
        list[str] | None, typer.Option(help="Raw text, with no chat template. May be repeated.")
    ] = None,
    messages: Annotated[
        str | None, typer.Option(help="Chat messages: a JSON list, or a file of one.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option("--prompts", "-i", help="A file of prompts, as for `batch`.")
    ] = None,
) -> None:
    """Launch MODEL and save each prompt's K and V. Give MODEL first, then any `serve` flags."""
    _require_extra()
    from gateway.kv.runner import capture_each

    wanted: list[Any] = list(prompt or [])
    if messages:
        wanted.append(_read_messages(messages))
    if prompts:
        wanted += _read_prompts(prompts)
    if not (wanted and all(wanted)):
        raise SetupError(
            "There is no prompt, or an empty one.", "Give --prompt, --messages or --prompts."
        )
    require_writable(output)
    if len(wanted) > 1 or prompts:
        paths = iter([output.with_stem(f"{output.stem}-{n + 1}") for n in range(len(wanted))])
    else:
        paths = iter([output])

    def save(captured: "Capture") -> None:
        path = next(paths)
        captured.save(path)
        print(f"{path}: {len(captured.keys)} layers of {list(captured.keys[0].shape)}", flush=True)

    settings = install_engine(arguments.read_settings(context.args))
    uvloop.run(capture_each(settings, wanted, save))


@commands.command()
def show(
    file: Annotated[Path, typer.Argument(help="A file from `kvgate kv capture`.")],
    picture: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The plot to write. Default: FILE with the suffix .png."
        ),
    ] = None,
) -> None:
    """Print a capture's shapes and norms, and draw the norms by layer and token."""
    _require_extra()
    from gateway.kv import load
    from gateway.kv.plot import draw, norms

    captured = load(file)
    console = Console()
    keys, values = norms(captured.keys), norms(captured.values)
    console.print(
        table(("", ""), [*sorted(captured.metadata.items()), ("tokens", len(captured.token_ids))])
    )
    rows = (
        (n, list(layer.shape), *(f"{x:.2f}" for x in (k.mean(), k.max(), v.mean(), v.max())))
        for n, (layer, k, v) in enumerate(zip(captured.keys, keys, values, strict=True))
    )
    console.print(table(("layer", "shape", "mean |K|", "max |K|", "mean |V|", "max |V|"), rows))
    picture = picture or file.with_suffix(".png")
    draw(keys, values, picture)
    console.print(text(f"Drew {picture}"))


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("numpy", "safetensors", "matplotlib"))):
        raise SetupError(
            "`kvgate kv` needs more packages.", 'Install kvgate with its extra: ".[kv]".'
        )


def _read_messages(given: str) -> list[Any]:
    """Return the chat messages in `given`, which is either JSON or the path of a JSON file."""
    if not given.lstrip().startswith(("[", "{")):
        given = read_text(Path(given), MAX_MESSAGES_BYTES)
    try:
        value = json.loads(given)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"--messages is not JSON: {error}.", "Fix its syntax.") from None
    messages = value.get("messages") if isinstance(value, dict) else value
    if not (
        isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages)
    ):
        raise SetupError(
            "--messages is not a list of messages.", 'Write [{"role": ..., "content": ...}].'
        )
    return messages


def _read_prompts(path: Path) -> list[Any]:
    entries = list(islice(input_file.read(path), MAX_PROMPTS + 1))
    if len(entries) > MAX_PROMPTS:
        raise SetupError(f"{path} has over {MAX_PROMPTS} prompts.", "Split it.")
    prompts = []
    for entry in entries:
        prompt = entry.prompt or entry.body.get("messages") or entry.body.get("prompt")
        if entry.system:
            turns = (
                [{"role": "user", "content": prompt}] if entry.prompt else entry.body["messages"]
            )
            prompt = [{"role": "system", "content": entry.system}, *turns]
        if not prompt:
            raise SetupError(f"{path}, line {entry.line}: it has no prompt.", "Fix or remove it.")
        prompts.append(prompt)
    return prompts
