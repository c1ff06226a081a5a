"""Refuses settings that are each valid, but with which no workers can be launched together."""

import logging

from engines.cache import configure
from engines.errors import SetupError
from gateway.config import Settings
from gateway.config.lmcache import asks_for_tiers
from gateway.fleet.model_entry import names_of
from gateway.fleet.names import ModelNames

log = logging.getLogger(__name__)


def refuse_conflicts(settings: Settings) -> None:
    _require_one_model_per_name(settings)
    _check_spanning_models(settings)
    _require_private_caches(settings)
    if (settings.s3_url or settings.cache_dir or settings.cache_ram) and not settings.launches_any:
        raise SetupError(
            "KV tiers are set, but no engine is launched to use them.",
            "Attached engines need LMCache in their own settings.",
        )


def _require_one_model_per_name(settings: Settings) -> None:
    meanings: dict[str, str] = {}
    for entry in (each for each in settings.deployments if each.model):
        for name, meaning in names_of(entry).items():
            if meanings.setdefault(name, meaning) != meaning:
                cause = f"The name {name} would stand for both {meanings[name]} and {meaning}."
                raise SetupError(cause, "Give each a name of its own.")


def _check_spanning_models(settings: Settings) -> None:
    for entry in settings.deployments:
        if entry.model and entry.nnodes > 1:
            if settings.no_local_workers:
                raise SetupError(
                    f"{entry.model} spans hosts, and the gateway's own must be the first of them.",
                    "Leave out --no-local-workers, or attach to a gateway on that host.",
                )
            if asks_for_tiers(settings):
                log.warning("%s spans hosts, so it gets no KV tiers", entry.model)


def _require_private_caches(settings: Settings) -> None:
    names = ModelNames.of(settings)
    for entry in settings.launched_here:
        if not configure.may_ignore_salt(entry.engine_args):
            continue
        for key in settings.keys:
            models = {names.target(name).model for name in key.models or entry.names}
            if key.private_cache and not models.isdisjoint(entry.names):
                raise SetupError(
                    f"The key {key.name} has a private cache, but {entry.model} has a KV connector "
                    "that may let other keys hit it.",
                    "Use kvgate's own KV tiers, leave that model out of the key's `models`, or "
                    "let the key share its cache with `cache_group: default`.",
                )
