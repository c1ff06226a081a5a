"""`kvgate kv capture` and `kvgate kv show`."""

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
from gateway.fleet.builder import install_engine
from gateway.tools.batch import input_file
from gateway.tools.terminal import table, text

if TYPE_CHECKING:
    from gateway.kv import Capture

commands = typer.Typer(no_args_is_help=True, help="A prompt's K and V tensors.")

MAX_PROMPTS = 10_000


@commands.command(cls=arguments.OpenEnded)
def capture(
    context: typer.Context,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="For several prompts: NAME-1.safetensors, ...")
    ],
    prompt: Annotated[list[str] | None, typer.Option(help="Text as it stands. Repeat it.")] = None,
    messages: Annotated[
        str | None, typer.Option(help="Chat messages: a JSON list, or a file of one.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option("--prompts", "-i", help="A file of prompts, as for `batch`.")
    ] = None,
) -> None:
    """Take K and V from a worker of MODEL, which comes first. Other flags are those of `serve`."""
    _require_extra()
    from gateway.kv.runner import take

    wanted: list[Any] = [*(prompt or []), *([_read_messages(messages)] if messages else [])]
    wanted += _read_prompts(prompts) if prompts else []
    if not (wanted and all(wanted)):
        raise SetupError(
            "There is no prompt, or an empty one.", "Give --prompt, --messages or --prompts."
        )
    require_writable(output)
    several = len(wanted) > 1 or prompts
    paths = iter(
        [output.with_stem(f"{output.stem}-{n + 1}") for n in range(len(wanted))]
        if several
        else [output]
    )

    def keep(taken: "Capture") -> None:
        taken.save(path := next(paths))
        print(f"{path}: {len(taken.keys)} layers of {list(taken.keys[0].shape)}", flush=True)

    uvloop.run(take(install_engine(arguments.read_settings(context.args)), wanted, keep))


@commands.command()
def show(
    file: Path,
    picture: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: FILE with .png for its suffix.")
    ] = None,
) -> None:
    """Print a capture's shapes and norms, and draw the norms by layer and token."""
    _require_extra()
    from gateway.kv import load
    from gateway.kv.plot import draw, norms

    taken, console = load(file), Console()
    keys, values = norms(taken.keys), norms(taken.values)
    console.print(
        table(("", ""), [*sorted(taken.metadata.items()), ("tokens", len(taken.token_ids))])
    )
    rows = (
        (n, list(layer.shape), *(f"{x:.2f}" for x in (k.mean(), k.max(), v.mean(), v.max())))
        for n, (layer, k, v) in enumerate(zip(taken.keys, keys, values, strict=True))
    )
    console.print(table(("layer", "shape", "mean |K|", "max |K|", "mean |V|", "max |V|"), rows))
    draw(keys, values, picture := picture or file.with_suffix(".png"))
    console.print(text(f"Drew {picture}"))


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("numpy", "safetensors", "matplotlib"))):
        raise SetupError(
            "`kvgate kv` needs more packages.", 'Install kvgate with its extra: ".[kv]".'
        )


def _read_messages(given: str) -> list[Any]:
    try:
        value = json.loads(
            given if given.lstrip().startswith(("[", "{")) else read_text(Path(given), 64 << 20)
        )
    except (ValueError, RecursionError) as error:
        raise SetupError(f"--messages is not JSON: {error}.", "Mend it.") from None
    messages = value.get("messages") if isinstance(value, dict) else value
    if not (
        isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages)
    ):
        raise SetupError(
            "--messages is no list of messages.", 'Write [{"role": ..., "content": ...}].'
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
            raise SetupError(f"{path}, line {entry.line}: it has no prompt.", "Mend or remove it.")
        prompts.append(prompt)
    return prompts
