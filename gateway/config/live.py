"""The settings that are in force in a running gateway."""

from collections.abc import Callable

from gateway.config.settings import Settings


class LiveSettings:
    """Holds the current settings. Only a reload replaces them."""

    def __init__(self, settings: Settings) -> None:
        self.current = settings
        self._listeners: list[Callable[[Settings], None]] = []

    def subscribe(self, listener: Callable[[Settings], None]) -> None:
        """Call `listener` with the settings now, and again whenever they are replaced."""
        self._listeners.append(listener)
        listener(self.current)

    def replace(self, settings: Settings) -> None:
        self.current = settings
        for listener in self._listeners:
            listener(settings)
