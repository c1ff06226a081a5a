"""Says how deeply a worker can rest: whether it may park, give up its weights, or be stopped."""

from engines.lifecycle.phases import SLEEPING, Phase
from engines.lifecycle.worker import Worker


def can_park(worker: Worker) -> bool:
    return worker.can_sleep and not worker.sleeper.why_not_park


def is_ready_to_park(worker: Worker) -> bool:
    return worker.phase is Phase.ASLEEP and can_park(worker)


def has_adapters(worker: Worker) -> bool:
    return any(card.get("parent") for card in worker.models.values())


def can_do_without_weights(worker: Worker) -> bool:
    """Return whether the worker may sleep at level 2, which discards LoRA adapters for good."""
    may_reload = worker.sleeper.can_reload or worker.sleep_policy.level == 2
    return may_reload and not has_adapters(worker)


def is_pinning(worker: Worker) -> bool:
    """Return whether the worker is still allocating the pinned RAM for its sleep at level 1."""
    sleeper = worker.sleeper
    return worker.desired.pins_weights and sleeper.can_pin and not sleeper.is_fully_pinned


def can_drop_weights(worker: Worker) -> bool:
    """Return whether the worker is asleep, and holds RAM for its weights that it could free."""
    sleeper = worker.sleeper
    is_held = worker.phase is Phase.ASLEEP and sleeper.has_pinned_weights
    is_needed = sleeper.level != 2 and not can_do_without_weights(worker)
    return is_held and sleeper.can_pin and not is_needed


def is_stoppable_sleeper(worker: Worker) -> bool:
    """Return whether the worker is asleep and may be stopped, or is being stopped already."""
    if worker.phase in SLEEPING:
        return worker.may_stop and worker.is_resting
    return worker.phase is Phase.STOPPING


def beats_a_stop(worker: Worker) -> bool:
    """Return whether waking from level 2 or from parking is quicker than a new start."""
    sleeper = worker.sleeper
    wake_seconds = sleeper.seconds_by_level.get(2, 0) + (sleeper.restore_seconds or 0)
    return not worker.may_stop or wake_seconds < worker.start_seconds
