"""Describes the running gateway and its workers, for /status and /engines."""

import time
from collections import Counter
from dataclasses import asdict
from statistics import fmean
from typing import Any

import msgspec

from engines.cache.remote_tier import TierState, tier_state_of
from engines.lifecycle.phases import State
from engines.lifecycle.remote import RemoteWorker
from engines.lifecycle.worker import Worker
from engines.versions import Mode
from gateway import __version__
from gateway.runtime.service import Service
from gateway.telemetry.tier_report import tier_reports


def describe_gateway(service: Service) -> dict[str, Any]:
    observer, router = service.observer, service.router
    observer.flush()
    tokens: Counter[str] = Counter()
    for sample in observer.history:
        tokens.update(sample.tokens)
    priorities = {
        priority: {
            "queued": len(waiting),
            "longest_wait_seconds": waiting[0] if waiting else None,
            "mean_wait_seconds": fmean(waited) if (waited := observer.waits[priority]) else None,
        }
        for priority, waiting in router.waits_by_priority().items()
    }
    return {
        "version": __version__,
        "time": time.time(),
        "requests": service.admission.in_flight,
        "queued": router.queued_requests,
        "priorities": priorities,
        "problems": [problem.message for problem in service.problems()],
        "workers": [describe_worker(service, worker) for worker in service.workers],
        "hosts": service.capacity.members.describe(),
        "jobs": service.capacity.slurm.describe(),
        "tokens": dict(tokens),
        "ttft": observer.ttft,
        "tiers": tier_reports(router.scheduler.loads.values()),
        "history": msgspec.to_builtins(list(observer.history)),
        "recent": msgspec.to_builtins(list(reversed(observer.recent))),
    }


def describe_worker(service: Service, worker: Worker) -> dict[str, Any]:
    stats, sleeper = worker.stats, worker.sleeper
    launch = worker.report if isinstance(worker, RemoteWorker) else worker.launch
    load, tier = service.router.load_of(worker), tier_state_of(worker)
    is_shutting_down = service.admission.is_draining and worker.state is State.READY
    state = State.DRAINING if is_shutting_down else worker.state
    outlier_cause, failure = load.outcomes.outlier_cause, worker.status.last_failure
    outlier_note = "taken out for failing requests" if outlier_cause else ""
    sleep = {
        "level": sleeper.level or worker.sleep_policy.level,
        "wakes": sleeper.wakes,
        "wake_seconds": sleeper.wake_seconds if sleeper.wakes else None,
    }
    return {
        "engine_id": worker.name,
        "serving_models": list(worker.models),
        "created": worker.created,
        "engine_version": worker.client.engine_version,
        "state": state,
        "label": _label(service, worker, state),
        "detail": worker.status.detail or outlier_note,
        "last_failure": failure and {"time": failure.unix_time, "cause": failure.cause},
        "action": service.actions.describe(worker),
        "outlier": outlier_cause,
        "drained": worker.desired.drained_by_operator,
        "load": worker.activity.in_flight,
        "engine_load": {name: getattr(stats, name) for name in ("running", "waiting", "kv_usage")},
        "cache": _describe_tier(tier) if tier else None,
        "prefill_tokens_per_second": load.speed.tokens_per_second,
        "cached_tokens": asdict(load.estimates.accuracy),
        "generation": worker.generation,
        "restarts": worker.restarts,
        "sleep": sleep if worker.can_sleep else None,
        "parking": {"possible": not sleeper.why_not_park, "obstacle": sleeper.why_not_park},
        "spare": worker.is_spare,
        "host": worker.host,
        "url": worker.endpoint.url if worker.is_attached else None,
        "gpus": launch.gpus if launch else None,
        "pid": worker.pid,
        "log": launch.log if launch else None,
    }


def _label(service: Service, worker: Worker, state: State) -> str:
    """Return the state to show to people, such as "going to sleep", which is finer than `state`."""
    is_drained = worker.desired.drained_by_operator
    if worker.is_silent:
        return "not answering"
    is_going_to_sleep = isinstance(worker, RemoteWorker) and worker.report.is_going_to_sleep
    if is_going_to_sleep or service.controller.is_putting_to_sleep(worker):
        return "going to sleep"
    if is_drained and state in (State.READY, State.DRAINING):
        return "draining" if worker.activity.in_flight else "drained"
    return f"{state}, drained" if is_drained else state


def _describe_tier(tier: TierState) -> dict[str, Any]:
    mode = tier.identity.mode
    return {
        "mode": mode,
        "reason": tier.config.reason,
        "tiers": tier.names,
        "state": "degraded" if tier.problem else "ok",
        "detail": tier.problem or "",
        "bypassed": tier.is_bypassed,
        "lmcache_version": None if mode is Mode.NATIVE else tier.identity.versions.lmcache,
        "price": asdict(tier.prices),
    }
