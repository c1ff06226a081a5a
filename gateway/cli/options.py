"""What several commands' options have in common."""

from itertools import islice
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

UrlOption = Annotated[
    str | None, typer.Option(help="The gateway. Default: the one that you run on this machine.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class OpenEnded(TyperCommand):
    """Leaves every word that is not its own in `context.args`, as typed, for `serve` and vLLM.

    Typer's own way would find its `-o` among the letters of `-cc.cudagraph_mode=NONE`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for each in self.get_params(ctx) if isinstance(each, TyperOption))
        takes_value = {name: not option.is_flag for option in options for name in option.opts}
        own: list[str] = []
        others: list[str] = []
        for word in (words := iter(args)):
            name, equals, value = word.partition("=")
            if takes_value.get(word[:2]) and name != word[:2]:  # as in -oout.csv
                own.append(word)
            elif (name := name.replace("_", "-")) not in takes_value:
                others.append(word)
            elif equals:
                own += [name, value]
            else:
                own += [name, *islice(words, takes_value[name])]
        super().parse_args(ctx, own)
        ctx.args = others
        return others
