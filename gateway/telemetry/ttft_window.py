"""Gives the median and p95 time to first token over the dashboard's whole window."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

# Each sample keeps this many evenly spaced values, so the cost does not grow with the load.
_VALUES_PER_SAMPLE = 50


class TtftWindow:
    def __init__(self, samples: int) -> None:
        # Each value is a time in seconds, with the number of streams that it stands for.
        self._samples: deque[list[tuple[float, float]]] = deque(maxlen=samples)

    def add_sample(self, ordered_seconds: Sequence[float]) -> None:
        count = min(len(ordered_seconds), _VALUES_PER_SAMPLE)
        weight = len(ordered_seconds) / max(1, count)
        picks = (ordered_seconds[int((index + 0.5) * weight)] for index in range(count))
        self._samples.append([(seconds, weight) for seconds in picks])

    def summary(self) -> dict[str, float] | None:
        values = sorted(value for sample in self._samples for value in sample)
        if not values:
            return None
        ranks = list(accumulate(weight for _, weight in values))

        def quantile(share: float) -> float:
            return values[bisect_right(ranks, share * ranks[-1])][0]

        return {"streams": round(ranks[-1]), "p50": quantile(0.5), "p95": quantile(0.95)}
