"""Tells a client how ready a model is, and how long a request would wait for one of its workers."""

from collections.abc import Sequence

from engines.lifecycle.phases import RUNNING, Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker

# A model's start is assumed to take this long, until one has been timed on this host.
GUESSED_START_SECONDS = 90.0


def readiness(replicas: Sequence[Worker], pool: WorkerPool) -> dict[str, object]:
    """Describe the replica that would serve soonest. The wait is None if none is expected to."""

    def wait_seconds(worker: Worker) -> float:
        if worker.accepts_requests:
            return 0
        # Nothing else starts or wakes on a GPU until an engine that is starting there is done.
        starts = (w for w in pool if w.phase is Phase.STARTING and w is not worker)
        in_the_way = [w for w in starts if set(w.gpus) & set(worker.gpus)]
        may_move = worker.phase is Phase.DORMANT and worker.launch and worker.launch.choices
        return sum(map(_seconds_until_ready, [worker] if may_move else [worker, *in_the_way]))

    expected = [worker for worker in replicas if worker.may_queue_for]
    soonest = min(expected or replicas, key=wait_seconds)
    seconds = round(wait_seconds(soonest), 1) if expected else None
    # If the engine is another kvgate, its own entry in /v1/models already has these fields.
    if soonest.client.is_gateway and soonest.accepts_requests:
        return {}
    return {"state": soonest.state, "expected_wait_seconds": seconds}


def _seconds_until_ready(worker: Worker) -> float:
    start_seconds = worker.start_seconds or GUESSED_START_SECONDS
    seconds = worker.sleeper.wake_seconds if worker.phase in RUNNING else start_seconds
    if worker.phase in (Phase.STARTING, Phase.WAKING):
        # A start that takes longer than expected must not show a wait of zero.
        return max(seconds - worker.seconds_in_phase, seconds / 10)
    return seconds
