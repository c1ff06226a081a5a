"""Splits a `vllm serve` command line into kvgate's settings and the engine's arguments."""

import logging
from collections.abc import Sequence
from typing import Any, get_origin

from rich.console import Console
from rich.table import Table
from rich.text import Text

from engines.errors import SetupError
from engines.vllm import flags as vllm_flags
from gateway.config import Settings, load_env_file, load_settings
from gateway.config.layers import flag_name
from gateway.config.loading import nearest
from gateway.config.settings import FILE_ONLY

log = logging.getLogger(__name__)

FIELDS = {flag_name(field): field for field in Settings.model_fields if field not in FILE_ONLY}
_SYNONYMS = {"--data-parallel-size": "workers", "--static-aliases": "aliases"}
# The flags of production-stack's router that kvgate does not have, by how they begin.
_ROUTER_ONLY = (
    *("--k8s-", "--static-", "--lmcache-", "--sentry-", "--otel-", "--semantic-cache-"),
    *("--dynamic-config-", "--file-storage-", "--log-stats", "--engine-stats-", "--request-stats-"),
    *("--callbacks", "--request-rewriter", "--enable-batch-api", "--batch-processor"),
    *("--feature-gates", "--kv-aware-", "--prefill-model-", "--decode-model-", "--max-instance-"),
    "--backend-health-check-",
)
_NEAR_MISS = 0.83
# Flags of vLLM's that resemble one of kvgate's. `make test-real` tries all that it has.
_LOOKALIKES = {"--load-format"}
_FORCE = flag_name("engine_args")


def read_settings(words: Sequence[str]) -> Settings:
    load_env_file()
    own, passed = split(words)
    settings = load_settings(own)
    launches = any(entry.model for entry in settings.deployments)
    for flag in passed:
        typed = flag.words[0].partition("=")[0]
        meant = _near_miss(typed.replace("_", "-"))
        if not launches:
            raise SetupError(
                f"{typed} is not a flag of kvgate's, and no vLLM is launched to take it.",
                f"Did you mean {meant}?" if meant else "Give it to the engines themselves.",
            )
        if meant:
            log.warning("%s is passed on to vLLM. Did you mean kvgate's %s?", typed, meant)
    engine_args = [word for flag in passed for word in flag.words]
    return settings.with_engine_args(engine_args)


def _near_miss(name: str, cutoff: float = _NEAR_MISS) -> str | None:
    if name in _LOOKALIKES:
        return None
    meant = nearest(name.lstrip("-"), (flag.lstrip("-") for flag in FIELDS), cutoff)
    return meant and f"--{meant}"


def split(words: Sequence[str]) -> tuple[dict[str, Any], list[vllm_flags.Flag]]:
    """kvgate's own values by field, and the flags that are vLLM's."""
    own: dict[str, Any] = {}
    passed: list[vllm_flags.Flag] = []
    loose: list[str] = []
    for flag in vllm_flags.group(_glue_forced(words)):
        if not flag.name or flag.name == "--static-backend-health-checks":
            loose += flag.values
        elif flag.name == "--static-model-types":  # which that router needs for its health checks
            continue
        elif field := FIELDS.get(flag.name) or _SYNONYMS.get(flag.name):
            loose += _take(own, field, flag)
        elif flag.name.startswith(_ROUTER_ONLY) and not _near_miss(flag.name, cutoff=0.9):
            raise SetupError(
                f"{flag.name} is unsupported: it is a flag of production-stack's router.",
                "Leave it out; docs/production-stack.md says what takes its place.",
            )
        else:
            vllm_flags.refuse_collision(flag)
            passed.append(flag)
    if len(loose) + ("model" in own) > 1:
        raise SetupError(
            "More than one MODEL is given, or a flag has a value too many.",
            "Name one model, first; for several, use --config.",
        )
    return own | ({"model": loose[0]} if loose else {}), passed


def _glue_forced(words: Sequence[str]) -> list[str]:
    """The value of --engine-arg usually looks like a flag itself."""
    remaining = iter(words)
    return [f"{word}={next(remaining, '')}" if word == _FORCE else word for word in remaining]


def _take(own: dict[str, Any], field: str, flag: vllm_flags.Flag) -> list[str]:
    """Store the flag's value, and return the words after it that it does not take."""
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


def print_help(usage: str, about: str) -> None:
    table = Table(box=None, show_header=False, padding=(0, 1))
    table.add_column(style="bold", no_wrap=True)
    for flag, field in FIELDS.items():
        info = Settings.model_fields[field]
        has_default = info.annotation is not bool and info.default
        table.add_row(
            flag, Text(f"{info.description}{f' [{info.default}]' if has_default else ''}")
        )
    console = Console(highlight=False)
    console.print(Text(f"Usage: {usage}\n\n{about}\n"))
    console.print(table)
    console.print(
        "\nAny other flag goes to vLLM. Each of the above is also a variable, such as "
        "KVGATE_REDIS_URL, and a key in the --config file, such as redis_url."
    )
