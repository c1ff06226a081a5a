"""The key check. Everything needs an admin's key unless it is listed here."""

from collections.abc import Iterable

from gateway.config import Settings
from gateway.config.keys import NamedKey, fingerprint_of
from gateway.errors import Forbidden, Unauthorized

UI_PATHS = frozenset({"/ui", "/ui/", "/ui/app.js", "/ui/style.css"})
OPEN_PATHS = frozenset({"/health", "/ready", "/docs", "/openapi.json"}) | UI_PATHS
OWNER = NamedKey(name="default", hash=fingerprint_of(b""), role="admin")


class Authenticator:
    def __init__(self, settings: Settings, plain_keys: Iterable[str]) -> None:
        self._is_off = settings.no_auth
        self._open = OPEN_PATHS | ({"/metrics"} if settings.open_metrics else set())
        self._keys = {key.hash: key for key in settings.keys}
        self._keys |= {fingerprint_of(key.encode()): OWNER for key in plain_keys}

    def check(
        self, path: str, headers: Iterable[tuple[bytes, bytes]], *, relayed: bool
    ) -> NamedKey:
        if self._is_off or path in self._open:
            return OWNER
        key = self._identify(headers)
        if relayed or key.role == "admin" or path == "/version" or path.startswith("/v1/"):
            return key
        raise Forbidden(f"The key {key.name} is for inference, and this route needs an admin's.")

    def _identify(self, headers: Iterable[tuple[bytes, bytes]]) -> NamedKey:
        offered = False
        for name, value in headers:
            if name == b"authorization" and value[:7].lower() == b"bearer ":
                value = value[7:]
            elif name != b"x-api-key":
                continue
            # Only digests are compared, so the time taken tells nothing of any key.
            if key := self._keys.get(fingerprint_of(value.strip())):
                return key
            offered = True
        raise Unauthorized(
            "The API key is not this gateway's. Check the key, and that the address is your own."
            if offered
            else "No API key was given. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
