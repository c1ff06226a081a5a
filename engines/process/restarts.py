"""The loop that starts a worker's or a cache server's process again whenever it has ended."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

from engines.backoff import Backoff
from engines.errors import OutOfResources, StartError

FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 60.0
# The delay goes back to its minimum once a process has served for this long.
STABLE_SECONDS = 60.0
# A process that has served once has working settings. If it later fails to start, the cause could
# be temporary, such as a busy GPU, so it gets more attempts.
ATTEMPTS_AFTER_SERVING = 8


async def keep_restarting(
    run_once: Callable[[], Awaitable[float | None]],
    pause: Callable[[float, StartError | None], Awaitable[None]],
) -> NoReturn:
    """Run a process again and again. Raise the last StartError once too many starts have failed.

    `run_once` returns for how many seconds the process served, or None if its start was called off.
    `pause` is given the seconds to wait before the next start, and the error if the last start
    failed.
    """
    delays = Backoff(FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
    has_served, failed_starts = False, 0
    while True:
        try:
            served_seconds = await run_once()
        except StartError as error:
            # A flood of connections can use up the gateway's file descriptors for any length of
            # time. That is no reason to give up on a process that has served before.
            failed_starts += not (has_served and isinstance(error, OutOfResources))
            if failed_starts >= (ATTEMPTS_AFTER_SERVING if has_served else error.attempts):
                raise
            await pause(delays.next_seconds(), error)
        else:
            if served_seconds is not None:
                has_served, failed_starts = True, 0
                if served_seconds >= STABLE_SECONDS:
                    delays.reset()
            await pause(delays.next_seconds(), None)
