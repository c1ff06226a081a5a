"""The settings that are in force in a running gateway."""

from collections.abc import Callable, Set

from gateway.config.settings import Settings


class LiveSettings:
    """Holds the current settings. Only a reload replaces them, and a revocation removes keys."""

    def __init__(self, settings: Settings) -> None:
        self.current = settings
        self._listeners: list[Callable[[Settings], object]] = []
        self._keys_as_read = settings.keys
        # A reload that read the file before a revocation must not bring the key back.
        self._revoked_hashes: set[str] = set()

    def subscribe(self, listener: Callable[[Settings], object]) -> None:
        """Call `listener` with the settings now, and again whenever they are replaced."""
        self._listeners.append(listener)
        listener(self.current)

    def replace(self, settings: Settings) -> None:
        self._keys_as_read = settings.keys
        keys = [key for key in settings.keys if key.hash not in self._revoked_hashes]
        self.current = settings.model_copy(update={"keys": keys})
        for listener in self._listeners:
            listener(self.current)

    def keep_keys(self, hashes: Set[str]) -> list[str]:
        """Revoke the named keys that have none of these hashes, and return their names."""
        names = [key.name for key in self.current.keys if key.hash not in hashes]
        before = self._revoked_hashes
        self._revoked_hashes = (before | {key.hash for key in self._keys_as_read}) - hashes
        if self._revoked_hashes != before:
            self.replace(self.current.model_copy(update={"keys": self._keys_as_read}))
        return names
