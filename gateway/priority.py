"""A request's priority, which orders the queue and decides its share of the gateway's limits."""

from enum import StrEnum
from typing import NamedTuple

# Background work is let in only while less than this share of a limit is in use.
BACKGROUND_SHARE = 1 / 2


class Priority(StrEnum):
    HIGH = "high"
    NORMAL = "normal"
    BACKGROUND = "background"


# A request with a lower level is served first.
LEVELS = {priority: level for level, priority in enumerate(Priority)}


class Sender(NamedTuple):
    """The unit of fair sharing: an API key, whose background work is counted separately."""

    key_name: str
    is_background: bool = False
