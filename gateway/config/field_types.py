"""Defines the types of settings. Each accepts text from a flag or a variable, or a YAML value."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, urlsplit

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_core import ErrorDetails

from engines.errors import SetupError

T = TypeVar("T")

_QUERY = r"(\?(\w+=[^&#]*(&|$))*)?"
_REDIS_ADDRESS = rf"([\w.-]+|\[[\w:.%]+\]|(?!:\d*[/?].*@))(:[1-9]\d{{0,4}})?(/\d*)?{_QUERY}"
_REDIS_SOCKET = rf"[\w.]*/[^?#]+{_QUERY}"


def setting(default: Any, meaning: str, **limits: Any) -> Any:
    """Define a setting, whose `meaning` is its text in `--help`."""
    return Field(default, description=meaning, **limits)


def key_of(error: ErrorDetails) -> str:
    """Return the place of a wrong value in a file, as in `models[0].workers`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    return "".join(parts).removeprefix(".")


def problem_of(error: ErrorDetails) -> str:
    """Say what is wrong, without the value, which may be a secret in the wrong place."""
    return f"{error['msg'].removeprefix('Value error, ').rstrip('.')}."


@contextmanager
def explained(prefix: str = "", hint: str = "") -> Iterator[None]:
    """Turn a ValidationError into a SetupError that reads "PREFIX FIELD is not valid"."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{prefix}{key_of(first) or 'it'} is not valid. {problem_of(first)}"
        raise SetupError(cause, hint) from None


def _parse_if_json(value: Any, opener: str) -> Any:
    """Parse text that starts with `opener` as JSON, and return any other value unchanged."""
    if not (isinstance(value, str) and value.lstrip().startswith(opener)):
        return value
    try:
        return msgspec.json.decode(value)
    except (ValueError, RecursionError):
        raise ValueError(f"starts with {opener} but is not valid JSON") from None


def _wrap_text(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _split_commas(value: Any) -> Any:
    """Read "a,b", ["a,b"] and ["a", "b"] as the same list."""
    if not isinstance(value := _wrap_text(_parse_if_json(value, "[")), list):
        return value
    pieces = (
        map(str.strip, item.split(",")) if isinstance(item, str) else [item] for item in value
    )
    return [piece for each in pieces for piece in each if piece != ""]


def _split_words(value: Any) -> Any:
    """Read "--a 1 --b 2", ["--a 1", "--b 2"] and ["--a", "1", "--b", "2"] as the same list.

    A tuple holds words that are split already, so they stay exactly as they are.
    """
    if isinstance(value := _parse_if_json(value, "["), str):
        return shlex.split(value)
    if not isinstance(value, list):
        return value
    words: list[Any] = []
    for item in value:
        if isinstance(item, str) and (match := re.fullmatch(r"(?s)(-[\w.+-]+)\s+(.+)", item)):
            flag, rest = match.groups()
            # A JSON value stays one word.
            item = (flag, rest) if rest.startswith(("{", "[")) else (flag, *shlex.split(rest))
        words += item if isinstance(item, tuple) else [item]
    return words


def _split_pairs(value: Any) -> Any:
    """Read NAME=VALUE pairs. Values may hold commas, so only a comma before NAME= starts a pair."""
    if isinstance(value := _parse_if_json(value, "{"), str):
        value = re.split(r"\s*,\s*(?=[\w.-]+=)", value.strip(", "))
    if not isinstance(value, list):
        return value
    pairs = [str(item).split("=", 1) for item in value]
    if any(len(pair) != 2 or not pair[0] for pair in pairs):
        raise ValueError("write each entry as NAME=VALUE")
    return dict(pairs)


def _split_aliases(value: Any) -> Any:
    """Read ALIAS=MODEL, or production-stack's ALIAS:MODEL if the entry has no "="."""
    if not isinstance(value := _parse_if_json(value, "{"), str | list):
        return value
    items = map(str, _split_commas(value))
    return _split_pairs([item if "=" in item else item.replace(":", "=", 1) for item in items])


def _engine_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in url:
        raise ValueError("keep credentials out of the URL, and set backend_api_key")
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\s?#]", url):
        raise ValueError("write each engine as http://HOST:PORT, with commas between them")
    # Users copy 0.0.0.0 from vLLM's log, but a client can't connect to that address.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname, parts.hostname)
    netloc = f"[{host}]" if ":" in host else host
    if parts.port:
        netloc += f":{parts.port}"
    return f"{parts.scheme}://{netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _redis_url(secret: SecretStr) -> SecretStr:
    """Validate a Redis URL, and percent-encode its password, which may hold a raw /, +, @ or #."""
    scheme, _, rest = secret.get_secret_value().strip().partition("://")
    scheme = scheme.lower()
    address = _REDIS_ADDRESS if scheme != "unix" else _REDIS_SOCKET
    # An @ may also be in `?password=...`, so the pattern first tries to match without credentials.
    match = re.fullmatch(f"(?:(?P<credentials>.*)@)??(?P<address>{address})", rest)
    if scheme not in ("redis", "rediss", "unix") or not match:
        raise ValueError(
            "write it as redis://[[USER]:PASSWORD@]HOST:PORT[/DB], rediss://... or unix://PATH, "
            "and percent-encode the values after a question mark"
        )
    credentials = f"{quote(match['credentials'], safe=':%')}@" if match["credentials"] else ""
    # Encode plus signs, which a URL parser would read as spaces in `?password=...`.
    return SecretStr(f"{scheme}://{credentials}{match['address'].replace('+', '%2B')}")


def _webhook_url(secret: SecretStr) -> SecretStr:
    if not re.fullmatch(r"https?://[^\s/?#]+\S*", secret.get_secret_value()):
        raise ValueError("write it as https://HOST/PATH")
    return secret


def _key(secret: SecretStr) -> SecretStr:
    key = secret.get_secret_value().strip()
    if not re.fullmatch(r"[ -~]+", key):
        raise ValueError("a key is sent in a header, so it must be printable ASCII and not empty")
    return SecretStr(key)


Listed = Annotated[list[T], BeforeValidator(_split_commas)]
Words = Annotated[list[str], BeforeValidator(_split_words)]
Pairs = Annotated[dict[str, str], BeforeValidator(_split_pairs)]
Aliases = Annotated[dict[str, str], BeforeValidator(_split_aliases)]
EngineUrl = Annotated[str, AfterValidator(_engine_url)]
RedisUrl = Annotated[SecretStr, AfterValidator(_redis_url)]
WebhookUrl = Annotated[SecretStr, AfterValidator(_webhook_url)]
Key = Annotated[SecretStr, AfterValidator(_key)]
Keys = Annotated[list[Key], BeforeValidator(_wrap_text)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86400)]
Gibibytes = Annotated[float, Field(gt=0, le=1 << 20)]
Count = Annotated[int, Field(ge=1, le=256)]
