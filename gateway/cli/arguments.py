"""Splits a command line into the command's options, kvgate's settings and vLLM's flags.

Typer parses each command's own options, but it can't parse the rest of a `vllm serve` line: it
has no options with a varying number of values (`--api-key a b`), and it would find its `-o` among
the letters of `-cc.cudagraph_mode=NONE`. So `engines.vllm.flags.group` cuts the line into flags by
vLLM's rules, and this module only decides who gets each flag.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_origin

from typer.core import TyperCommand, TyperOption

from engines.errors import SetupError
from engines.vllm import flags as vllm_flags
from engines.vllm.flags import Flag
from gateway.config import Settings, load_env_file, load_settings
from gateway.config.config_file import nearest
from gateway.config.settings import FILE_ONLY
from gateway.config.source import flag_name
from gateway.tools.terminal import show, table

log = logging.getLogger(__name__)

# This maps each of kvgate's flags to its field in Settings.
FIELDS = {flag_name(field): field for field in Settings.model_fields if field not in FILE_ONLY}
# production-stack's router has flags with these prefixes, and kvgate does not support them.
_ROUTER_ONLY_PREFIXES = (
    *("--k8s-", "--static-", "--lmcache-", "--sentry-", "--otel-", "--semantic-cache-"),
    *("--dynamic-config-", "--file-storage-", "--log-stats", "--engine-stats-", "--request-stats-"),
    *("--callbacks", "--request-rewriter", "--enable-batch-api", "--batch-processor"),
    *("--feature-gates", "--kv-aware-", "--prefill-model-", "--decode-model-", "--max-instance-"),
    "--backend-health-check-",
)
# An unknown flag that is this similar to one of kvgate's, from 0 to 1, is reported as a typo.
_TYPO_SIMILARITY = 0.83


class OpenEnded(TyperCommand):
    """A command that gives Typer its own options, and leaves the other words in `context.args`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        names = {name for option in options for name in option.opts}
        with_value = {name for option in options if not option.is_flag for name in option.opts}
        own: list[str] = []
        others: list[str] = []
        for flag in _group(args, with_value):
            first, *rest = flag.words
            # A short option's value may be attached to it, as in -oout.csv.
            if "--" not in others and (flag.name in names or first[:2] in with_value):
                own += [flag.name, *first.split("=", 1)[1:]] if flag.name in names else [first]
                others += rest
            else:
                others += flag.words
        super().parse_args(ctx, own)
        ctx.args = others
        return others

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Print the help. For a command such as `serve`, list kvgate's settings as its flags."""
        if self.params:
            super().format_help(ctx, formatter)
            return
        print(f"Usage: {ctx.command_path} [MODEL] [FLAGS]\n\n{self.help}\n")
        show(table(("", ""), ((flag, _meaning(field)) for flag, field in FIELDS.items())))
        print("\nAny other flag goes to vLLM. Each of the above is also a variable, such as")
        print("KVGATE_REDIS_URL, and a key in the --config file, such as redis_url.")


def read_settings(
    words: Sequence[str], of_front: Mapping[str, Any] | None = None, fixed: Mapping[str, Any] = {}
) -> Settings:
    """Return the settings for a `serve` command line, merged with the variables and the file.

    Only `kvgate join` passes the other two. `of_front` holds the settings that the front gateway
    sent, which replace the config file. `fixed` holds values that the user can't override.
    """
    load_env_file()
    own, for_vllm = split(words)
    if for_vllm:
        own.setdefault("engine_args", []).extend(tuple(flag.words) for flag in for_vllm)
    settings = load_settings(own | dict(fixed), of_front)
    for flag in for_vllm:
        typed = flag.words[0].partition("=")[0]
        meant = _similar_flag(typed.replace("_", "-"))
        if not any(entry.model for entry in settings.deployments):
            hint = f"Did you mean {meant}?" if meant else "Give it to the engines themselves."
            raise SetupError(
                f"{typed} is not a kvgate flag, and no vLLM is launched to take it.", hint
            )
        if meant:
            log.warning("%s is passed on to vLLM. Did you mean kvgate's %s?", typed, meant)
    return settings


def split(words: Sequence[str]) -> tuple[dict[str, Any], list[Flag]]:
    """Return kvgate's own values by field name, and the flags that go to vLLM."""
    own: dict[str, Any] = {}
    for_vllm: list[Flag] = []
    models: list[str] = []
    for flag in _group(words, {"--engine-arg"}):
        # Words without a flag are the model's name. Of the flags of production-stack's router, the
        # health checks and model types are ignored, and --static-aliases means --aliases.
        if flag.name in ("", "--static-backend-health-checks"):
            models += flag.values
        elif flag.name == "--static-model-types":
            continue
        elif field := FIELDS.get("--aliases" if flag.name == "--static-aliases" else flag.name):
            models += _store(own, field, flag)
        elif flag.name.startswith(_ROUTER_ONLY_PREFIXES) and not _similar_flag(flag.name, 0.9):
            cause = f"{flag.name} is unsupported: it is a flag of production-stack's router."
            raise SetupError(cause, "Leave it out; docs/production-stack.md says what replaces it.")
        else:
            vllm_flags.refuse_collision(flag)
            for_vllm.append(flag)
    if len(models) + ("model" in own) > 1:
        cause = "More than one MODEL is given, or a flag has too many values."
        raise SetupError(cause, "Name one model, before the flags; for several, use --config.")
    return (own | {"model": models[0]} if models else own), for_vllm


def _group(words: Sequence[str], with_value: Collection[str]) -> list[Flag]:
    """Cut words into flags. A flag in `with_value` takes the next word even if it starts with -."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].replace("_", "-") in with_value:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return vllm_flags.group(joined)


def _store(own: dict[str, Any], field: str, flag: Flag) -> list[str]:
    """Store a flag's value in `own`, and return any words after it, which may name the model."""
    annotation = Settings.model_fields[field].annotation
    if annotation is bool and "=" not in flag.words[0]:
        own[field] = True
        return flag.values
    if not any(flag.values):
        raise SetupError(f"{flag.name} has no value.", "Give it one, or leave it out.")
    if get_origin(annotation) in (list, dict):
        own.setdefault(field, []).extend(flag.values)
        return []
    own[field] = flag.values[0]
    return flag.values[1:]


def _similar_flag(name: str, similarity: float = _TYPO_SIMILARITY) -> str | None:
    """Return the kvgate flag of which `name` is probably a misspelling, or None."""
    meant = nearest(name.lstrip("-"), (flag.lstrip("-") for flag in FIELDS), similarity)
    # vLLM's --load-format resembles kvgate's --log-format, but is no typo.
    return f"--{meant}" if meant and name != "--load-format" else None


def _meaning(field: str) -> str:
    info = Settings.model_fields[field]
    return f"{info.description} [{info.default}]" if info.default else str(info.description)
