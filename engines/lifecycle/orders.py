"""Changes a worker's `Desired`. Only the controller and its parts may call these functions."""

from dataclasses import replace
from typing import Any

from engines.lifecycle.phases import Goal
from engines.lifecycle.worker import Worker


def order(worker: Worker, goal: Goal, reason: str = "") -> None:
    if (worker.desired.goal, worker.desired.reason) != (goal, reason):
        amend(worker, goal=goal, reason=reason)


def amend(worker: Worker, **changes: Any) -> None:
    worker.set_desired(replace(worker.desired, **changes))
