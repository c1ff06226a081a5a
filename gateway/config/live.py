"""The settings that are in force in a running gateway."""

from collections.abc import Callable, Mapping, Set

from gateway.config.key_entries import KeyEntry, keys_in_force
from gateway.config.settings import Settings


class LiveSettings:
    """Holds the current settings. Only a reload replaces them, though keys change by themselves."""

    def __init__(self, settings: Settings) -> None:
        self.current = self._as_read = settings
        self._listeners: list[Callable[[Settings], object]] = []
        self._reload_listeners: list[Callable[[], object]] = []
        # A reload that read the file before a revocation must not bring the key back.
        self._revoked_hashes: set[str] = set()
        self._entries: Mapping[str, KeyEntry] = {}

    def subscribe(self, listener: Callable[[Settings], object]) -> None:
        """Call `listener` with the settings now, and again whenever they change."""
        self._listeners.append(listener)
        listener(self.current)

    def subscribe_to_reloads(self, listener: Callable[[], object]) -> None:
        self._reload_listeners.append(listener)

    def replace(self, settings: Settings) -> None:
        self._as_read = settings
        self._publish()
        for listener in self._reload_listeners:
            listener()

    def use_key_entries(self, entries: Mapping[str, KeyEntry]) -> None:
        self._entries = entries
        self._publish()

    def keep_keys(self, hashes: Set[str]) -> list[str]:
        """Revoke the config's keys that have none of these hashes, and return their names."""
        before, listed = self._revoked_hashes, {key.hash: key.name for key in self._as_read.keys}
        self._revoked_hashes = (before | listed.keys()) - hashes
        if self._revoked_hashes != before:
            self._publish()
        return sorted(listed[each] for each in self._revoked_hashes - before)

    def _publish(self) -> None:
        keys = [key for key in self._as_read.keys if key.hash not in self._revoked_hashes]
        self.current = self._as_read.model_copy(update={"keys": keys_in_force(keys, self._entries)})
        for listener in self._listeners:
            listener(self.current)
