"""Makes sure that only one gateway runs a batch. The kernel frees a killed gateway's claims."""

import fcntl
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from gateway.batches.records import Batch

# These limits hold for all the gateways that share a data folder together.
MAX_RUNNING = 8
MAX_RUNNING_PER_KEY = 2
# A batch that only has to be ended sends no request, so it need not wait for the others.
MAX_ENDING = 2


def claim_next(
    jobs_folder: Path, open_batches: Sequence[Batch], wanted: Sequence[Batch]
) -> tuple[Batch, BinaryIO] | None:
    """Claim one of the `wanted` batches, if the limits allow. Closing the file ends the claim.

    The key with the fewest running batches goes first, and then the oldest batch. This blocks.
    """
    jobs_folder.mkdir(exist_ok=True)
    if not (choosing := _try_lock(jobs_folder.with_name("choosing.lock"))):
        return None
    with choosing:
        begun = {folder.name for folder in jobs_folder.iterdir()}
        claimed = {name for name in begun if _is_claimed(jobs_folder / name)}
        running = Counter(b.owner for b in open_batches if b.id in claimed and b.may_send)
        ending = sum(b.id in claimed and not b.may_send for b in open_batches)
        for batch in sorted(wanted, key=lambda batch: running[batch.owner]):
            if batch.may_send:
                fits = running.total() < MAX_RUNNING and running[batch.owner] < MAX_RUNNING_PER_KEY
            else:
                fits = ending < MAX_ENDING
            if fits and batch.id not in claimed:
                (jobs_folder / batch.id).mkdir(exist_ok=True)
                if claim := _try_lock(jobs_folder / batch.id / "claim.lock"):
                    return batch, claim
    return None


def _is_claimed(job_folder: Path) -> bool:
    # The folder is removed when its batch has ended.
    with suppress(FileNotFoundError):
        if not (lock := _try_lock(job_folder / "claim.lock")):
            return True
        lock.close()
    return False


def _try_lock(path: Path) -> BinaryIO | None:
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
