"""Builds the KV tiers' options from kvgate's settings and an existing LMCache config file."""

import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from engines.cache.aws_profile import AwsProfile
from engines.cache.options import CacheOptions, S3Options
from engines.cache.s3_address import s3_address
from engines.errors import SetupError
from engines.host.resources import GIB
from gateway.config.field_types import problem_of
from gateway.config.settings import Settings
from gateway.config.yaml_file import read_yaml

log = logging.getLogger(__name__)

DEFAULT_FOLDER_GIB = 50
_EXTRA_PREFIX = "extra_config."


class _ExtraConfig(BaseModel, coerce_numbers_to_str=True):
    """The options under LMCache's `extra_config` that kvgate must understand."""

    s3_region: str | None = None
    s3_num_io_threads: int = Field(S3Options.connections, ge=1)
    s3_prefer_http2: bool = False
    s3_enable_s3express: bool = False
    save_chunk_meta: bool = False
    disable_tls: bool = False
    aws_access_key_id: str | None = None
    aws_secret_access_key: str | None = None


class _Managed(BaseModel):
    """The LMCache options that kvgate must understand. All others go to LMCache unchanged."""

    chunk_size: int = Field(CacheOptions.chunk_tokens, ge=1)
    max_local_cpu_size: float | None = Field(None, gt=0, allow_inf_nan=False)
    local_disk: str | None = None
    max_local_disk_size: float | None = Field(None, ge=0, allow_inf_nan=False)
    remote_url: str | None = None
    extra_config: _ExtraConfig = _ExtraConfig()


# kvgate reads these LMCACHE_ variables itself. Workers must not inherit them while tiers are on,
# because LMCache lets a variable override the config file that kvgate has checked and written.
MANAGED_VARIABLES = frozenset(f"LMCACHE_{name.upper()}" for name in _Managed.model_fields)


def asks_for_tiers(settings: Settings) -> bool:
    has_file = bool(os.environ.get("LMCACHE_CONFIG_FILE"))
    return has_file or bool(settings.s3_url or settings.cache_dir or settings.cache_ram)


def cache_options(settings: Settings) -> CacheOptions | None:
    """Return the KV tiers' options, or None if no tier is configured.

    kvgate's settings override LMCACHE_ variables, which override LMCACHE_CONFIG_FILE.
    """
    path = os.environ.get("LMCACHE_CONFIG_FILE")
    if not asks_for_tiers(settings):
        given = (name for name, value in settings if value and name.startswith(("cache_", "s3_")))
        if unused := ", ".join(given):
            log.warning("%s has no effect without cache_ram, cache_dir or s3_url", unused)
        return None
    from_file = _flatten(read_yaml(Path(path))) if path else {}
    overrides = _flatten(_read_variables()) | _flatten(settings.cache_options)
    managed, other = _separate(from_file | overrides, path or "cache_options")
    # Older LMCache files name the disk tier in `local_device`, which may also be "cpu" or "cuda".
    device = str(other.pop("local_device", ""))
    disk = managed.local_disk or (device not in ("cpu", "cuda") and device)
    folder = settings.cache_dir or (Path(disk.removeprefix("file://")) if disk else None)
    folder_gib = settings.cache_dir_size or managed.max_local_disk_size or DEFAULT_FOLDER_GIB
    return CacheOptions(
        ram_bytes=_bytes(settings.cache_ram),
        ram_bytes_per_gpu=_bytes(managed.max_local_cpu_size),
        folder=folder,
        folder_bytes=int(folder_gib * GIB),
        s3=_s3(settings, managed),
        mode=settings.cache_mode,
        chunk_tokens=managed.chunk_size,
        other=other,
        from_file=frozenset(from_file.keys() - overrides.keys()),
        force=settings.cache_force,
        verify=not settings.no_cache_verify,
    )


def _flatten(options: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the options in one flat mapping, with names such as `extra_config.s3_region`.

    A file copied from a web page has often lost the indentation under `extra_config`, so that
    section's keys are also accepted at the top level.
    """
    flat: dict[str, Any] = {}
    for key, value in options.items():
        if key == "extra_config" and isinstance(value, dict):
            flat |= {f"{_EXTRA_PREFIX}{name}": member for name, member in value.items()}
        elif key in _ExtraConfig.model_fields:
            flat[f"{_EXTRA_PREFIX}{key}"] = value
        else:
            flat[str(key)] = value
    return {name: value for name, value in flat.items() if value is not None}


def _read_variables() -> dict[str, Any]:
    """Return the LMCache options that kvgate interprets, as set by LMCACHE_ variables."""
    options: dict[str, Any] = {
        variable.removeprefix("LMCACHE_").lower(): os.environ[variable]
        for variable in sorted(MANAGED_VARIABLES & os.environ.keys())
    }
    with suppress(KeyError, ValueError):
        options["extra_config"] = json.loads(options["extra_config"])
    return options


def _separate(options: dict[str, Any], source: str) -> tuple[_Managed, dict[str, Any]]:
    """Return the validated options that kvgate manages, and the rest for LMCache."""
    managed: dict[str, Any] = {}
    extra: dict[str, Any] = {}
    other: dict[str, Any] = {}
    for name, value in options.items():
        key = name.removeprefix(_EXTRA_PREFIX)
        if isinstance(value, str) and re.search(r"<[\w/ ]+>", value):
            raise SetupError(f"{source}: {key} still holds a <placeholder>.", "Fill it in.")
        if name.startswith(_EXTRA_PREFIX) and key in _ExtraConfig.model_fields:
            extra[key] = value
        elif name in _Managed.model_fields:
            managed[name] = value
        else:
            other[name] = _typed(value)
    try:
        return _Managed.model_validate({"extra_config": extra, **managed}), other
    except ValidationError as error:
        wrong, problem = error.errors()[0]["loc"][-1], problem_of(error.errors()[0])
        raise SetupError(f"{source}: {wrong} is not valid.", problem) from None


def _typed(value: Any) -> Any:
    """Convert text to the number or boolean that it spells, because LMCache needs typed values."""
    if isinstance(value, list):
        return [_typed(member) for member in value]
    if isinstance(value, dict):
        return {key: _typed(member) for key, member in value.items()}
    text = str(value)
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    with suppress(ValueError):
        return json.loads(text)
    return words.get(text.lower(), value)


def _s3(settings: Settings, managed: _Managed) -> S3Options | None:
    extra = managed.extra_config
    if not (url := settings.s3_url or managed.remote_url):
        return None
    if not settings.s3_url and not url.startswith("s3://"):
        raise SetupError(
            f"LMCache's remote_url is {url.partition(':')[0]}://..., and kvgate can check only S3.",
            "Use s3:// or --cache-dir; or set no_cache, and pass --kv-transfer-config yourself.",
        )
    if bool(extra.aws_access_key_id) != bool(extra.aws_secret_access_key):
        raise SetupError(
            "LMCache's options hold only one of aws_access_key_id and aws_secret_access_key.",
            "Give both, or remove both and set the AWS_* variables.",
        )
    credentials = {
        "AWS_ACCESS_KEY_ID": extra.aws_access_key_id,
        "AWS_SECRET_ACCESS_KEY": extra.aws_secret_access_key,
    }
    if extra.s3_enable_s3express:
        raise SetupError("kvgate can't sign in to S3 Express.", "Use a general purpose bucket.")
    profile = AwsProfile.read()
    address = s3_address(url, settings.s3_region or extra.s3_region, profile)
    return S3Options(
        address.endpoint,
        region=address.region,
        tls=address.tls and not (settings.s3_disable_tls or extra.disable_tls),
        connections=settings.s3_threads or extra.s3_num_io_threads,
        path=address.path,
        max_bytes=_bytes(settings.s3_size) or S3Options.max_bytes,
        ca_file=profile.ca_file,
        uses_sign_on=profile.uses_sign_on,
        credentials={name: value for name, value in credentials.items() if value},
    )


def _bytes(gibibytes: float | None) -> int | None:
    return int(gibibytes * GIB) if gibibytes else None
