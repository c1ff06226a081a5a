"""Kinds of value, each readable from a flag, a variable and a YAML file alike."""

import json
import re
import shlex
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

T = TypeVar("T")


def _json_or(value: Any, opener: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(opener):
        try:
            return json.loads(value)
        except ValueError:
            raise ValueError(f"starts with {opener} but is not valid JSON") from None
    return value


def _as_list(value: Any) -> Any:
    value = _json_or(value, "[")
    return [value] if isinstance(value, str) else value


def _split_commas(value: Any) -> Any:
    if not isinstance(value := _as_list(value), list):
        return value
    pieces = [item.split(",") if isinstance(item, str) else [item] for item in value]
    stripped = (p.strip() if isinstance(p, str) else p for piece in pieces for p in piece)
    return [piece for piece in stripped if piece != ""]


def _split_words(value: Any) -> Any:
    """Take "--a 1 --b 2", ["--a 1", "--b 2"] and ["--a", "1", "--b", "2"] as the same."""
    value = _json_or(value, "[")
    if isinstance(value, str):
        return shlex.split(value)
    if not isinstance(value, list):
        return value
    words: list[Any] = []
    for item in value:
        if isinstance(item, str) and (spaced := re.fullmatch(r"(-[\w.+-]+)\s+(.+)", item, re.S)):
            flag, rest = spaced.groups()
            words += [flag, rest] if rest.startswith(("{", "[")) else [flag, *shlex.split(rest)]
        else:
            words.append(item)
    return words


def _split_pairs(value: Any) -> Any:
    """In one string, a comma parts them only before a NAME=, since values have commas too."""
    value = _json_or(value, "{")
    if not isinstance(value, str | list):
        return value
    items = re.split(r"\s*,\s*(?=[\w.-]+=)", value.strip(", ")) if isinstance(value, str) else value
    pairs = [str(item).split("=", 1) for item in items]
    if any(len(pair) != 2 or not pair[0] for pair in pairs):
        raise ValueError("write each entry as NAME=VALUE")
    return dict(pairs)


def _split_aliases(value: Any) -> Any:
    """production-stack's router writes ALIAS:MODEL, but a name may hold a colon of its own."""
    if not isinstance(value := _json_or(value, "{"), str | list):
        return value
    items = map(str, _split_commas(value))
    return _split_pairs([item if "=" in item else item.replace(":", "=", 1) for item in items])


def _engine_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in url:
        raise ValueError("keep credentials out of the URL, and set backend_api_key")
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\s?#]", url):
        raise ValueError("write each engine as http://HOST:PORT, with commas between them")
    # 0.0.0.0 is where an engine listens, which is what its log shows, but no address to dial.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname, parts.hostname)
    netloc = (f"[{host}]" if ":" in host else host) + (f":{parts.port}" if parts.port else "")
    return f"{parts.scheme}://{netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _redis_url(secret: SecretStr) -> SecretStr:
    parts = urlsplit(secret.get_secret_value())
    try:
        valid = parts.scheme == "unix" or (parts.scheme in ("redis", "rediss") and parts.port != 0)
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("write it as redis://[:PASSWORD@]HOST:PORT, rediss://... or unix://PATH")
    return secret


def _key(secret: SecretStr) -> SecretStr:
    key = secret.get_secret_value().strip()
    if not re.fullmatch(r"[ -~]+", key):
        raise ValueError("a key travels in a header, so use printable ASCII, and not none of it")
    return SecretStr(key)


Listed = Annotated[list[T], BeforeValidator(_split_commas)]
Words = Annotated[list[str], BeforeValidator(_split_words)]
Pairs = Annotated[dict[str, str], BeforeValidator(_split_pairs)]
Aliases = Annotated[dict[str, str], BeforeValidator(_split_aliases)]
EngineUrl = Annotated[str, AfterValidator(_engine_url)]
RedisUrl = Annotated[SecretStr, AfterValidator(_redis_url)]
Key = Annotated[SecretStr, AfterValidator(_key)]
Keys = Annotated[list[Key], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86400)]
Gibibytes = Annotated[float, Field(gt=0, le=1 << 20)]
Count = Annotated[int, Field(ge=1, le=256)]
