"""Names the kinds of problem that /status, the metrics and the alerts report."""

from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from typing import NamedTuple

from engines.cache.remote_tier import tier_state_of
from engines.lifecycle.phases import State
from engines.lifecycle.worker import Worker
from gateway.scheduler.router import Router


class Kind(StrEnum):
    """The values are labels of the metric `kvgate_problems`, so users' alert rules rely on them."""

    WORKER_FAILED = auto()
    WORKER_OUTLIER = auto()
    LOAD_BALANCER = auto()
    TIER = auto()
    HOSTS = auto()
    REDIS = auto()
    RELOAD = auto()
    STORAGE = auto()
    MODEL_NAME = auto()
    ADAPTER = auto()
    BATCH = auto()
    CRASH = auto()
    TOOL_PARSER = auto()
    WEBHOOK = auto()


class Problem(NamedTuple):
    kind: Kind
    message: str
    # This names what has the problem, such as a worker. Alerts go by it, since a message may vary.
    subject: str = ""


def of_workers(workers: Iterable[Worker], router: Router) -> Iterator[Problem]:
    for worker in workers:
        name = worker.name
        if worker.is_vacancy:
            continue
        if worker.state is State.FAILED:
            yield Problem(Kind.WORKER_FAILED, f"{name} has failed: {worker.status.detail}", name)
        elif worker.state is State.STARTING and worker.status.is_down:
            yield Problem(Kind.WORKER_FAILED, f"{name} has failed, and is starting again.", name)
        elif worker.is_silent:
            yield Problem(Kind.WORKER_FAILED, f"{name} does not answer, and may be frozen.", name)
        elif cause := router.load_of(worker).outcomes.outlier_cause:
            message = f"{name} is taken out: it fails requests that others serve ({cause})"
            yield Problem(Kind.WORKER_OUTLIER, message, name)
        elif worker.hides_engines:
            message = (
                f"{name} seems to be a load balancer, so its model is routed by least requests. "
                "List its engines as backends, or state their number with --engines."
            )
            yield Problem(Kind.LOAD_BALANCER, message, name)


def of_tiers(workers: Iterable[Worker]) -> Iterator[Problem]:
    for worker in workers:
        if (tier := tier_state_of(worker)) and tier.problem:
            subject = tier.identity.model + (f" on {worker.host}" if worker.host else "")
            message = f"The KV tier of {subject} is degraded: {tier.problem}"
            yield Problem(Kind.TIER, message, subject)
