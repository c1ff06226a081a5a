"""What the controller must know of other gateways in front of the same engines."""

from collections.abc import Callable, Iterable, Set

from engines.lifecycle.rights import WakeClaim
from engines.lifecycle.traffic import Need
from engines.lifecycle.worker import Worker


class Peers:
    """Tells the controller what the other gateways are doing.

    This base class is for a gateway that is alone. `SleepSync` is for gateways that share a Redis,
    and `Fronts` is for a joined host, which takes its requests from front gateways.
    """

    def __init__(self) -> None:
        # The controller puts a function here, to be called when the other gateways have news.
        self.on_news: Callable[[], None] = lambda: None

    def needs(self) -> Iterable[Need]:
        """List the requests that wait in other gateways for this one's workers."""
        return ()

    def claims(self) -> Iterable[WakeClaim]:
        """List the workers that other gateways have chosen to start or wake."""
        return ()

    def announce_sleeps(self, workers: Set[Worker]) -> None:
        """Tell the other gateways which workers this one is about to put to sleep or restart."""

    def may_idle(self, worker: Worker) -> bool:
        """Return whether this gateway is the one that puts the worker to sleep when it is idle."""
        return True

    def are_moving(self, worker: Worker) -> bool:
        """Return whether another gateway is putting the worker to sleep, or is waking it."""
        return False

    def are_waking(self, worker: Worker) -> bool:
        return False

    def have_drained(self, worker: Worker) -> bool:
        """Return whether other gateways know that the worker will sleep, and have drained it."""
        return True
