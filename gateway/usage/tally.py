"""The unit in which usage is counted, stored and shared.

Only one process ever adds to a tally, and it always passes on the whole sum. So saving or sharing a
tally twice does no harm, and of two copies the one with more requests is the newer.
"""

import time

import msgspec

DAY_SECONDS = 86400


def today() -> int:
    """Return the number of days since 1970, in UTC."""
    return int(time.time() // DAY_SECONDS)


class Tally(msgspec.Struct, array_like=True):
    """What one gateway process has counted for one key and model on one day."""

    day: int
    origin: str
    key: str
    model: str
    requests: int = 0
    input_tokens: int = 0
    # These are the input tokens that came from a cache.
    cached_tokens: int = 0
    output_tokens: int = 0
    last_used: float = 0.0

    @property
    def identity(self) -> tuple[int, str, str, str]:
        return self.day, self.origin, self.key, self.model

    @property
    def counts(self) -> tuple[int, int, int, int]:
        return self.requests, self.input_tokens, self.cached_tokens, self.output_tokens
