"""Makes the workers that the settings ask for."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engines.lifecycle.launched import LaunchedWorker, WorkerHook
from engines.lifecycle.worker import SleepPolicy, Timeouts, Worker
from engines.vllm import flags, lora
from engines.vllm.command import Launch
from engines.vllm.endpoint import Endpoint
from gateway.config import ModelSettings

# A worker's signature is a string made of all the settings that can't change while it runs. A
# reload keeps each worker whose signature is still wanted, and replaces the others.
Signature = str


@dataclass(frozen=True)
class LaunchedSpec:
    """Describes an engine that this gateway launches."""

    entry: ModelSettings
    launch: Launch
    can_sleep: bool
    hooks: Sequence[WorkerHook]
    has_kv_connector: bool
    why_not_park: str | None
    spares: Sequence["LaunchedSpec"] = ()

    def build(self) -> Worker:
        launch, entry = self.launch, self.entry
        # Two gateways on one host may name their workers alike, so the socket's folder is added.
        identity = f"{socket.gethostname()}/{launch.socket.parent.name}/{launch.name}"
        policy = _sleep_policy(entry, allowed=self.can_sleep)
        policy = replace(policy, on_demand=policy.on_demand or launch.is_spare)
        worker = LaunchedWorker(launch, identity, timeouts_of(entry), policy, self.hooks)
        worker.has_kv_connector = self.has_kv_connector
        worker.sleeper.why_not_park = self.why_not_park
        worker.spares = [spare.build for spare in self.spares]
        adapters = lora.adapters_in(flags.group(launch.command))
        worker.expect_models(
            [{"id": name, "root": entry.model, "parent": None} for name in entry.names]
            + [adapter.card(entry.names[0]) for adapter in adapters]
        )
        # `runtime_lora` sets this variable of vLLM's, and a user may have set it directly.
        allowed = launch.environment.get(lora.ALLOW_VARIABLE, "").strip().lower()
        worker.adapters.is_allowed = allowed in ("1", "true")
        return worker


def attached_worker(endpoint: Endpoint, entry: ModelSettings, model: str | None) -> Worker:
    name, models = safe_name(endpoint.url.partition("://")[2]), [model] if model else []
    return Worker(name, endpoint.url, endpoint, timeouts_of(entry), expected_models=models)


def reconfigure(worker: Worker, entry: ModelSettings) -> None:
    """Apply the settings that a reload can change while the worker keeps running."""
    worker.timeouts = timeouts_of(entry)
    worker.engines = entry.engines
    worker.sleep_policy = _sleep_policy(entry, allowed=worker.sleep_policy.allowed)


def safe_name(text: str) -> str:
    """Turn a model's name or a URL into a name that is safe in a header, a query and a path."""
    return re.sub(r"[^A-Za-z0-9.:_]+", "-", text).strip("-.")[:100] or "worker"


def timeouts_of(entry: ModelSettings) -> Timeouts:
    return Timeouts(start_seconds=entry.start_timeout, stall_seconds=entry.stall_timeout)


def _sleep_policy(entry: ModelSettings, *, allowed: bool) -> SleepPolicy:
    return SleepPolicy(
        allowed=allowed,
        level=entry.sleep_level,
        idle_seconds=entry.idle_sleep,
        min_awake=entry.min_awake,
        min_sleep_seconds=entry.min_sleep,
        on_demand=entry.on_demand and entry.may_stop,
        idle_park_seconds=entry.idle_park,
        prewarm=entry.prewarm and entry.on_demand,
        idle_stop_seconds=entry.idle_stop if entry.may_stop else None,
    )
