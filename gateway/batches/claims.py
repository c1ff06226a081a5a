"""Makes sure that only one of the gateways that share a data folder runs each batch.

A gateway claims a batch by locking a file, so a killed gateway loses its claims. All calls block.
"""

import fcntl
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from gateway.batches.records import Batch

# These limits count the batches of all the gateways that share the data folder.
MAX_RUNNING = 8
MAX_RUNNING_PER_KEY = 2
# A cancelled or expired batch only has to close its files, so it has slots apart from MAX_RUNNING.
MAX_ENDING = 2


def claim_next(
    jobs_folder: Path, open_batches: Sequence[Batch], wanted: Sequence[Batch]
) -> tuple[Batch, BinaryIO] | None:
    """Claim one of the `wanted` batches, if the limits allow. Closing the file ends the claim.

    The key with the fewest running batches goes first, and then the oldest batch.
    """
    with suppress(BlockingIOError), _lock(jobs_folder.with_name("choosing.lock")):
        jobs_folder.mkdir(0o700, exist_ok=True)
        claimed = claimed_ids(jobs_folder)
        running = Counter(b.owner for b in open_batches if b.id in claimed and b.may_send)
        ending = sum(b.id in claimed and not b.may_send for b in open_batches)
        for batch in sorted(wanted, key=lambda batch: running[batch.owner]):
            has_place = running.total() < MAX_RUNNING and running[batch.owner] < MAX_RUNNING_PER_KEY
            if has_place if batch.may_send else ending < MAX_ENDING:
                with suppress(BlockingIOError):
                    return batch, _lock(jobs_folder / f"{batch.id}.claim")
    return None


def claimed_ids(jobs_folder: Path) -> set[str]:
    """Return the batches that some gateway is running."""
    claimed = set()
    for path in jobs_folder.glob("*.claim"):
        # Another gateway may have deleted the file just now, because its batch has ended.
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                claimed.add(path.stem)
    return claimed


def _lock(path: Path) -> BinaryIO:
    # Nothing is written to the lock file, so that a batch can be claimed even on a full disk.
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file
