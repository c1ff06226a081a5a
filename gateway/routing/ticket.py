"""A request, as the scheduler knows it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engines.workers.worker import Worker
from gateway.routing.fingerprint import Fingerprint

if TYPE_CHECKING:
    from gateway.routing.worker_load import Lease


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


def _nothing(*_: object) -> None:
    pass


@dataclass(eq=False, slots=True)
class Ticket:
    prompt: Fingerprint
    workers: tuple[Worker, ...]
    size: int = 0  # bytes that it keeps in memory while it waits
    shows_first_token: bool = False
    session: str | None = None
    interrupt: Callable[[str], None] = _nothing
    owner: str = ""  # the name of its key
    is_background: bool = False  # it would rather wait for its prefix than have that computed again

    arrived: float = 0.0
    on_settled: Callable[[], None] = _nothing
    lease: "Lease | None" = None
    refusal: str | None = None
    usage: Usage | None = None  # set by whoever reads the reply
