"""The settings that are in force in a running gateway."""

from collections.abc import Callable, Mapping, Set

from gateway.config.key_entries import KeyEntry, keys_in_force
from gateway.config.settings import Settings


class LiveSettings:
    """Holds the current settings. API keys can change at any time, the rest only on a reload."""

    def __init__(self, settings: Settings) -> None:
        self.current = self._source_of_keys = settings
        self._listeners: list[Callable[[Settings], object]] = []
        self._reload_listeners: list[Callable[[], object]] = []
        # These keys stay revoked, even if a reload that read the file earlier still lists them.
        self._revoked_hashes: set[str] = set()
        self._entries: Mapping[str, KeyEntry] = {}

    def subscribe(self, listener: Callable[[Settings], object]) -> None:
        """Call `listener` with the settings now, and again whenever they or the keys change."""
        self._listeners.append(listener)
        listener(self.current)

    def subscribe_to_reloads(self, listener: Callable[[], object]) -> None:
        self._reload_listeners.append(listener)

    def replace(self, settings: Settings) -> None:
        """Apply reloaded settings, except for their API keys, which `use_keys_of` applies."""
        self._publish(settings)
        for listener in self._reload_listeners:
            listener()

    def use_keys_of(self, settings: Settings) -> None:
        self._source_of_keys = settings
        self._publish(self.current)

    def use_key_entries(self, entries: Mapping[str, KeyEntry]) -> None:
        self._entries = entries
        self._publish(self.current)

    def keep_keys(self, hashes: Set[str]) -> list[str]:
        """Revoke each config key whose hash is not in `hashes`. Return the newly revoked names."""
        before, listed = self._revoked_hashes, self._source_of_keys.keys
        self._revoked_hashes = revoked = (before | {key.hash for key in listed}) - hashes
        if revoked != before:
            self._publish(self.current)
        return [key.name for key in listed if key.hash in revoked and key.hash not in before]

    def _publish(self, settings: Settings) -> None:
        source = self._source_of_keys
        listed = (key for key in source.keys if key.hash not in self._revoked_hashes)
        keys = keys_in_force(listed, self._entries)
        update = {"api_key": source.api_key, "join_key": source.join_key, "keys": keys}
        self.current = settings.model_copy(update=update)
        for listener in self._listeners:
            listener(self.current)
