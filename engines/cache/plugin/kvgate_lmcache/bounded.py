"""A set that cannot grow without limit."""

from collections import OrderedDict
from collections.abc import Hashable

# This many keys take about 60 MB, and stand for about 25 million tokens in 256-token chunks.
MAX_KEYS = 100_000


class RecentKeys:
    """An ordered set that forgets its oldest keys beyond MAX_KEYS."""

    def __init__(self) -> None:
        self._keys: OrderedDict[Hashable, None] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._keys

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: Hashable) -> None:
        self._keys[key] = None
        self._keys.move_to_end(key)
        if len(self._keys) > MAX_KEYS:
            self.pop_oldest()

    def discard(self, key: Hashable) -> None:
        self._keys.pop(key, None)

    def pop_oldest(self) -> Hashable:
        return self._keys.popitem(last=False)[0]
