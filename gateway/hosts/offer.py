"""Chooses the models and settings that a front gives a host."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from engines.lifecycle.launched import hook_of
from engines.lifecycle.worker import Worker
from engines.vllm.install import default_root
from gateway.config import ModelSettings, Settings
from gateway.config.keys import NamedKey
from gateway.config.source import SHARED_WITH_HOSTS
from gateway.errors import BadRequest, UnknownModel
from gateway.fleet.leader import Leader
from gateway.hosts.protocol import Hello

# No host is sent these settings. data_parallel_size is already part of `workers` or `engine_args`.
_NOT_FOR_HOSTS = {"slurm", "data_parallel_size", "backend_api_key"}
# A host in a Slurm job is not sent these either, since the front starts and stops the whole job.
_NOT_FOR_JOBS = {"on_demand", "idle_stop", "prewarm"}


def entries_for(settings: Settings, key: NamedKey, asked: Collection[str]) -> list[ModelSettings]:
    """List the models that a host may serve. It gets a Slurm model only if it asks for it."""
    allowed = [
        entry
        for entry in settings.deployments
        if entry.model and entry.nnodes == 1 and (not key.models or _has_name(entry, key.models))
    ]
    return [entry for entry in allowed if (_has_name(entry, asked) if asked else not entry.slurm)]


def leader_for(
    hello: Hello, key: NamedKey, settings: Settings, workers: Iterable[Worker]
) -> Leader | None:
    """Return rank 0 of the multi-node engine that the host is to be part of, if there is one."""
    if hello.address or (not hello.models and entries_for(settings, key, ())):
        return None
    leaders = [
        leader
        for leader in filter(None, (hook_of(worker, Leader) for worker in workers))
        if all(_has_name(leader.entry, names) for names in (key.models, hello.models) if names)
    ]
    if not leaders:
        return None
    # During a reload there is an old and a new engine. A host stays in the one whose rank it runs.
    seated = (each for each in leaders if hello.follower and each.has_seated(hello.follower.id))
    leader = next(seated, leaders[-1])
    if not {*hello.models, *(each.entry.names[0] for each in leaders)} <= {*leader.entry.names}:
        cause = f"{leader.entry.names[0]} spans hosts, so a host that runs it can run no other."
        raise BadRequest(f"{cause} Choose one model with --model.", "models")
    return leader


def offer_for(settings: Settings, key: NamedKey, hello: Hello) -> dict[str, Any]:
    """Return the settings that a host uses in place of a config file, or raise UnknownModel."""
    entries = entries_for(settings, key, hello.models)
    unknown = [name for name in hello.models if not any(name in each.names for each in entries)]
    # An unknown model is refused when a host first joins, since it is a typo. If a reload removes
    # one later, the host goes on with its other models.
    if unknown and not (hello.offer_digest and entries):
        raise UnknownModel(f"The front launches no model {unknown[0][:200]!a} for this key.")
    if not entries:
        raise UnknownModel("The front has no model for hosts to launch. Name one in its config.")
    return offer_of(settings, entries)


def offer_of(settings: Settings, entries: list[ModelSettings]) -> dict[str, Any]:
    shared = settings.model_dump(mode="json", include=set(SHARED_WITH_HOSTS), exclude_defaults=True)
    return shared | {"models": [_for_a_host(entry, settings) for entry in entries]}


def _has_name(entry: ModelSettings, names: Collection[str]) -> bool:
    return any(name in names for name in entry.names)


def _for_a_host(entry: ModelSettings, settings: Settings) -> dict[str, Any]:
    left_out = _NOT_FOR_HOSTS | _NOT_FOR_JOBS if entry.slurm else set(_NOT_FOR_HOSTS)
    # The vLLM that the front installed for itself is no use to a host, which installs its own.
    if settings.install_engine and Path(entry.engine_command or "").is_relative_to(default_root()):
        left_out.add("engine_command")
    return entry.model_dump(mode="json", exclude=left_out, exclude_defaults=True)
