"""Checks a request's API key. Every route needs an admin's key unless it is listed here."""

from collections.abc import Iterable
from importlib.resources import files

from gateway.config import Settings
from gateway.config.keys import (
    DEFAULT_NAME,
    FrontKey,
    NamedKey,
    RotatedKey,
    fingerprint_of,
    front_key_of,
    inference_key_of,
)
from gateway.config.live import LiveSettings
from gateway.errors import Forbidden, MissingKey, Unauthorized

_UI_NAMES = (file.name for file in (files("gateway") / "ui").iterdir())
UI_FILES = tuple(name for name in _UI_NAMES if name.endswith((".js", ".css")))
UI_PATHS = frozenset({"/", "/ui", "/ui/", "/ui/auth.json", *(f"/ui/{name}" for name in UI_FILES)})
OPEN_PATHS = frozenset({"/health", "/ping", "/ready", "/docs", "/openapi.json"}) | UI_PATHS
# A joined host is sent users' prompts, so joining needs a host key even under `no_auth`.
JOIN_PATH = "/join"


class Authenticator:
    # Local commands call the gateway with this key. It is None under `no_auth`.
    admin_key: str | None
    # This is the generated key, to print at start-up. It is None if the user has set an admin key.
    key_to_announce: str | None
    # Requests that use --api-key, or need no key, are counted under this key.
    default_key: NamedKey

    def __init__(self, settings: LiveSettings, generated_key: str, owner: str) -> None:
        """`generated_key` is the API key that kvgate made up, for use if `api_key` is not set.

        `owner` is the id that owns the files and batches of --api-key, even after a rotation.
        """
        self._generated_key = generated_key
        self.default_key = NamedKey(name=DEFAULT_NAME, hash=owner, role="admin")
        self._for_inference = NamedKey(name=DEFAULT_NAME, hash=owner)
        self._for_front = FrontKey(name=DEFAULT_NAME, hash=fingerprint_of(owner.encode()))
        self._settings = settings
        self._host_secrets: set[str] = set()
        settings.subscribe(self._use_settings)

    def accept_hosts_with(self, secret: str) -> None:
        self._host_secrets.add(secret)
        self._use_settings(self._settings.current)

    def identify(self, path: str, headers: Iterable[tuple[bytes, bytes]]) -> NamedKey:
        """Return the request's key, or raise Unauthorized if the path needs one."""
        if (self._is_off and path != JOIN_PATH) or path in self._open_paths:
            return self.default_key
        key = self._find_key(headers)
        if key.role == "metrics" and path != "/metrics":
            raise Forbidden(f"The key {key.name} is only for /metrics.")
        if key.role == "host" and path != JOIN_PATH:
            raise Forbidden(f"The key {key.name} is only for `kvgate join`.")
        return key

    def by_identity(self, identity: str) -> NamedKey:
        """Return a key as it is now. Raise Unauthorized if it is revoked or has expired."""
        if identity not in self._keys_by_identity:
            raise Unauthorized("The key has been revoked.")
        return _unexpired(self._keys_by_identity[identity])

    def host_key(self, secret_hash: str) -> NamedKey | None:
        """Return a host's key as it is now, or None if that secret could no longer join."""
        key = self._keys.get(secret_hash)
        return key if key and key.role == "host" and not key.has_expired else None

    def knows(self, headers: Iterable[tuple[bytes, bytes]]) -> bool:
        """Return whether the headers hold a valid key, or none is needed."""
        try:
            return self._is_off or bool(self._find_key(headers))
        except Unauthorized:
            return False

    def _use_settings(self, settings: Settings) -> None:
        admin_keys = [key.get_secret_value() for key in settings.api_key] or [self._generated_key]
        given = [settings.join_key.get_secret_value()] if settings.join_key else []
        hashes = (fingerprint_of(secret.encode()) for secret in (*given, *self._host_secrets))
        named = [NamedKey(name="host", hash=each, role="host") for each in hashes] + settings.keys
        self._keys = dict(pair for key in named for pair in key.by_hash().items())
        # A valid secret is remembered, so that it need not be hashed for each request.
        self._seen: dict[bytes, NamedKey] = {}
        for secret in admin_keys:
            self._keys[fingerprint_of(front_key_of(secret).encode())] = self._for_front
            self._keys[fingerprint_of(inference_key_of(secret).encode())] = self._for_inference
            self._keys[fingerprint_of(secret.encode())] = self.default_key
        # The admin's key and the inference key derived from it share an identity. A batch records
        # only the identity, so it runs with the lesser rights of the two.
        owners = (*named, self._for_inference, self._for_front)
        self._keys_by_identity = {key.identity: key for key in owners}
        self._is_off = settings.no_auth
        self._open_paths = OPEN_PATHS | {"/metrics"} if settings.open_metrics else OPEN_PATHS
        self.admin_key = None if settings.no_auth else admin_keys[0]
        has_own_admin = settings.api_key or any(key.role == "admin" for key in settings.keys)
        self.key_to_announce = None if has_own_admin else self.admin_key

    def _find_key(self, headers: Iterable[tuple[bytes, bytes]]) -> NamedKey:
        has_offered_key = False
        for name, value in headers:
            if name == b"authorization" and value[:7].lower() == b"bearer ":
                value = value[7:]
            elif name != b"x-api-key":
                continue
            # Python compares randomised hashes before bytes, so the timing reveals no secret.
            if key := self._seen.get(secret := value.strip()):
                return _unexpired(key)
            if key := self._keys.get(fingerprint_of(secret)):
                self._seen[secret] = key
                return _unexpired(key)
            has_offered_key = True
        if has_offered_key:
            raise Unauthorized(
                "The API key is not this gateway's. Check both the key and the address."
            )
        raise MissingKey(
            "No API key was given. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )


def _unexpired(key: NamedKey) -> NamedKey:
    if key.expires and key.has_expired:
        subject = f"The key {key.name}"
        if isinstance(key, RotatedKey) and key.expires == key.rotation.old_expires:
            subject += " has a new secret. This one"
        raise Unauthorized(f"{subject} expired on {key.expires:%Y-%m-%d at %H:%M %Z}.")
    return key


def check_role(key: NamedKey, path: str) -> None:
    """Raise Forbidden if the key may not use this one of the gateway's own routes."""
    if path == JOIN_PATH and key.role != "host":
        raise Forbidden(f"The key {key.name} is no host's. Set KVGATE_JOIN_KEY on the front too.")
    is_for_every_key = path in ("/version", "/usage", JOIN_PATH) or path.startswith("/v1/")
    reads_metrics = key.role == "metrics" or isinstance(key, FrontKey)
    if not (is_for_every_key or (reads_metrics and path == "/metrics")):
        require_admin(key)


def require_admin(key: NamedKey) -> None:
    if key.role != "admin":
        raise Forbidden(f"The key {key.name} is for inference, and this route needs an admin's.")
