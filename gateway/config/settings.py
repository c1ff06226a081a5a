"""Defines every setting once, here or in `model_settings.py`.

A field `some_name` is the flag `--some-name`, the variable `KVGATE_SOME_NAME` and the key
`some_name` in kvgate.yaml. The command line and its help are made from these fields.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, FilePath, model_validator
from pydantic_settings import BaseSettings

from engines.paths import data_home, expand
from engines.versions import Mode
from gateway.config.field_types import (
    Aliases,
    Gibibytes,
    Key,
    Keys,
    Listed,
    Pairs,
    RedisUrl,
    Seconds,
    WebhookUrl,
    setting,
)
from gateway.config.keys import DEFAULT_NAME, MAX_KEYS, NamedKey
from gateway.config.model_settings import ModelSettings
from gateway.config.presets import Preset
from gateway.config.source import LayeredSource
from gateway.routing_logic import RoutingLogic

# These settings have no flag.
FILE_ONLY = {"models", "keys", "presets", "slurm"}

_LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    BeforeValidator(lambda level: str(level).lower()),
]


class Settings(BaseSettings, ModelSettings):
    """All of a gateway's settings.

    Keyword arguments override the KVGATE_ variables, which override the file that `config` names.
    """

    config: Path | None = setting(None, "A YAML file of these settings.")
    models: list[ModelSettings] = setting([], "Several models.", max_length=256)
    aliases: Aliases = setting({}, "Other names for models: ALIAS=MODEL. ALIAS may hold a *.")
    presets: list[Preset] = setting([], "Models with set parameters.", max_length=256)
    install_engine: bool = setting(False, "Install a tested vLLM and LMCache, and use them.")
    no_local_workers: bool = setting(
        False, "Launch nothing here; leave the models to joined hosts."
    )

    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "The port; 0 picks a free one.", ge=0, le=65535)
    api_key: Keys = setting([], "The admin key. Default: VLLM_API_KEY, or a new one.")
    keys: list[NamedKey] = setting([], "Named keys, hashed.", max_length=MAX_KEYS)
    join_key: Key | None = setting(None, "The key with which hosts join this gateway.")
    no_auth: bool = setting(False, "Serve without a key.")
    open_metrics: bool = setting(False, "Serve /metrics without the key.")
    cors_origins: Listed[str] = setting([], "Web origins that may call the API.")
    media_hosts: Listed[str] = setting(["*"], "Hosts for clients' media. * is any public address.")
    connection_file: Path | None = setting(None, "Write the URL and the key to this private file.")
    exit_after_idle: Seconds | None = setting(None, "Exit after this many idle seconds.")
    ssl_certfile: FilePath | None = setting(None, "Serve TLS with this certificate.")
    ssl_keyfile: FilePath | None = setting(None, "The certificate's private key.")

    routing_logic: RoutingLogic = setting(
        RoutingLogic.KVAWARE, "kvaware (or prefixaware), session, roundrobin or leastrequests."
    )
    session_key: str | None = setting(None, "The header or body field that names a session.")
    redis_url: RedisUrl | None = setting(None, "Share state with gateways through this Redis.")

    cache_ram: Gibibytes | None = setting(None, "GiB of RAM for KV cache, for the whole host.")
    cache_dir: Path | None = setting(None, "Keep KV cache in this folder too.")
    cache_dir_size: Gibibytes | None = setting(None, "The cache folder's limit in GiB. [50]")
    s3_url: str | None = setting(
        None,
        "Share KV cache through s3://BUCKET/PREFIX or http(s)://HOST/BUCKET/PREFIX.",
        repr=False,
    )
    s3_size: Gibibytes | None = setting(None, "The limit in GiB of the bucket's chunks. [1024]")
    s3_region: str | None = setting(None, "The bucket's region. Default: AWS's, or us-east-1.")
    s3_disable_tls: bool = setting(False, "Use plain HTTP for S3.")
    s3_threads: int | None = setting(None, "The most connections to S3. [64]", ge=1, le=4096)
    cache_mode: Mode | None = setting(None, "multiprocess or native. Default: what suits vLLM.")
    cache_options: Pairs = setting({}, "Any other LMCache option: NAME=VALUE.")
    cache_force: bool = setting(False, "Accept untested versions, or unproved chunks.")
    no_cache_verify: bool = setting(False, "Skip the first and the hourly checks of the tiers.")

    max_header_size: ByteSize = setting(64 << 10, "The limit on a URL and its headers.", ge=1024)
    header_timeout: Seconds = setting(30, "Seconds that a client has to send a request's headers.")
    max_keyless_connections: int = setting(1024, "The most connections without a valid key.", ge=1)
    max_body_size: ByteSize = setting(64 << 20, "The largest request body, such as 64MiB.", gt=0)
    body_timeout: Seconds = setting(60, "Seconds for which a body may stop arriving.")
    parse_timeout: Seconds = setting(120, "Seconds that parsing one body may take.")
    write_timeout: Seconds = setting(60, "Seconds for which a client may stop reading its reply.")
    max_requests: int = setting(10_000, "The most requests in flight; more get a 503.", ge=1)
    max_queue: int = setting(4096, "Requests that may wait in the gateway.", ge=0)
    max_queue_size: ByteSize = setting(1 << 30, "The memory for all bodies and unread replies.")
    queue_timeout: Seconds = setting(300, "Seconds that a request may wait for a worker.")
    request_timeout: Seconds = setting(3600, "Seconds that a worker has for one reply.")
    heartbeat: Seconds | None = setting(None, "Seconds until a silent stream gets a comment. [15]")
    no_stream_continuation: bool = setting(False, "Do not continue a broken stream elsewhere.")
    drain_timeout: Seconds = setting(30, "Seconds that requests get to finish at shutdown.")

    data_dir: Path | None = setting(None, "For keys, usage and batches. [~/.local/share/kvgate]")
    max_history: int = setting(200_000, "The past requests that are kept.", ge=0, le=10_000_000)
    max_file_size: ByteSize = setting(512 << 20, "The largest upload to /v1/files.", gt=0)
    max_key_files: int = setting(1000, "The most files that one key may keep.", ge=0)
    max_key_storage: ByteSize = setting(10 << 30, "The size of the files that one key may keep.")
    file_days: float = setting(30, "Days until files and ended batches are deleted.", gt=0, le=3650)

    log_dir: Path | None = setting(None, "Where workers' logs go. [~/.local/state/kvgate/logs]")
    log_level: _LogLevel = setting("info", "How much the gateway logs.")
    log_format: Literal["text", "json"] = setting("text", "text, or json for one object per line.")
    alert_webhook: WebhookUrl | None = setting(None, "Post problems to this Slack-style webhook.")

    _keys_are_given: bool = False

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], init_settings: Any, **_others: Any
    ) -> tuple[LayeredSource]:
        return (LayeredSource(settings_cls, init_settings.init_kwargs),)

    @model_validator(mode="wrap")
    @classmethod
    def _note_origin_of_keys(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        are_given = isinstance(values, dict) and values.pop("_keys_are_given", False)
        settings = validate(values)
        settings._keys_are_given |= are_given
        return settings

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for number, entry in enumerate(self.models):
            if not (entry.model or entry.static_backends):
                raise ValueError(f"models[{number}] needs a model to launch, or static_backends")
        if not (entries := self.deployments):
            raise ValueError(
                "Nothing to serve: give a MODEL (first, before any flag), --static-backends or "
                "--config; or set KVGATE_MODEL, KVGATE_STATIC_BACKENDS or KVGATE_CONFIG"
            )
        if (self.on_demand or self.idle_stop) and not self.launches_any:
            raise ValueError("on_demand and idle_stop need a model to launch, not static_backends")
        if any(e.prewarm for e in entries) and not any(e.prewarm and e.on_demand for e in entries):
            raise ValueError("prewarm is for models that start on demand, so it needs on_demand")
        if len({key.name for key in self.keys} - {DEFAULT_NAME}) < len(self.keys):
            raise ValueError("keys: each needs a name of its own, other than default")
        is_local = self.host in ("127.0.0.1", "::1", "localhost")
        if is_local and any(e.model and e.slurm and not e.slurm.join_url for e in entries):
            raise ValueError("Slurm jobs must reach the gateway: set host to 0.0.0.0, or join_url")
        if self.join_key in self.api_key:
            raise ValueError("join_key is the admin's key too; give hosts a key of their own")
        self._check_presets()
        if self.routing_logic is RoutingLogic.SESSION and not self.session_key:
            raise ValueError("routing_logic is session, but session_key is not set; name a header")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile is set without ssl_certfile; give both")
        return self

    def _check_presets(self) -> None:
        names = [preset.name for preset in self.presets]
        # A preset can't point at another preset. The exception is a preset that has the same name
        # as its model, since that name also means the model.
        only_presets = {preset.name for preset in self.presets if preset.name != preset.model}
        for preset in self.presets:
            if names.count(preset.name) > 1 or preset.name in self.aliases:
                raise ValueError(f"presets: another preset or an alias is named {preset.name} too")
            if self.aliases.get(preset.model, preset.model) in only_presets:
                raise ValueError(f"presets: {preset.name} must name a model, and not a preset")

    @property
    def keys_file(self) -> Path | None:
        """Return the config file to watch for revoked keys, or None if a program passed `keys`."""
        return expand(self.config) if self.config and not self._keys_are_given else None

    @property
    def data_folder(self) -> Path:
        return expand(self.data_dir).absolute() if self.data_dir else data_home()

    @property
    def deployments(self) -> list[ModelSettings]:
        """Return every model's settings, beginning with a model that is named at the top level."""
        own = {name: getattr(self, name) for name in ModelSettings.model_fields}
        first = [ModelSettings.model_construct(**own)] if self.model or self.static_backends else []
        return [entry.with_data_parallelism() for entry in (*first, *self.models)]

    @property
    def launches_any(self) -> bool:
        """Return whether kvgate runs any of the engines, here or on other hosts."""
        return any(entry.model for entry in self.deployments)

    @property
    def launched_here(self) -> list[ModelSettings]:
        return list(filter(self.launches_here, self.deployments))

    def launches_here(self, entry: ModelSettings) -> bool:
        return bool(entry.model) and not (self.no_local_workers or entry.slurm)
