"""Remembers why hosts were dropped, to show in /status and to tell a host that calls again."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from engines.tasks import now
from engines.text import printable
from gateway.hosts.protocol import MAX_HOSTS, Address, Hello

log = logging.getLogger(__name__)

# The status shows a lost host for this long, unless it comes back.
SHOWN_SECONDS = 600


@dataclass
class Loss:
    """Why the front has dropped one `kvgate join` process."""

    name: str
    job: str | None
    cause: str
    since: float
    # /status omits a host that stopped on request, or whose name has since joined again.
    is_shown: bool


class Losses:
    def __init__(self) -> None:
        # The key is the process's address, or the host's name if it failed before it listened.
        self._by_run: dict[Address | str | None, Loss] = {}

    def __iter__(self) -> Iterator[Loss]:
        """Yield the losses that /status shows, the latest last."""
        cutoff = now() - SHOWN_SECONDS
        return (loss for loss in self._by_run.values() if loss.is_shown and loss.since > cutoff)

    def of(self, hello: Hello) -> Loss | None:
        return self._by_run.get(hello.address)

    def note(self, name: str, hello: Hello, cause: str | None, *, is_shown: bool) -> Loss:
        """Log and remember that a host has gone. `cause` is None if it stopped on request."""
        if cause:
            log.warning("The host %s is out of use: %s", name, cause := printable(cause))
        else:
            log.info("The host %s has left", name)
        self._by_run.pop(run := hello.address or name, None)
        self._by_run[run] = loss = Loss(name, hello.job, cause or "it has left.", now(), is_shown)
        if len(self._by_run) > MAX_HOSTS:
            del self._by_run[next(iter(self._by_run))]
        return loss

    def note_return(self, name: str, hello: Hello) -> None:
        self._by_run.pop(hello.address, None)
        for loss in self._by_run.values():
            loss.is_shown &= loss.name != name
