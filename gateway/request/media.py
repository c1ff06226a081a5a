"""Finds the ids and the URLs of the images, recordings and videos in a request."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from gateway.request.rewrite import Path

# vLLM looks for these fields in a part whatever its `type`, so the type is not read here.
_URL_FIELDS = ("image_url", "audio_url", "video_url", "file_url", "source")
_MEDIA_FIELDS = frozenset({"uuid", *_URL_FIELDS})
# These URLs need no network. vLLM itself confines `file:` to --allowed-local-media-path.
_LOCAL_SCHEMES = ("data:", "file:")
_CONTAINERS = (list, dict)

_Parts = list[tuple[Path, dict[str, Any]]]


def ids_and_urls(
    fields: Mapping[str, Any], owner: str, url_lists: tuple[str, ...]
) -> tuple[dict[Path, str], dict[Path, str]]:
    """Return a new id for each `uuid`, and the URLs that an engine would fetch.

    vLLM keys its media caches by `uuid` alone, ignoring `cache_salt`, so one API key could get
    another's image by guessing its id. The new id is therefore a hash that includes `owner`.
    `url_lists` names the route's fields that are lists of URLs.
    """
    parts: _Parts = []
    for name, value in fields.items():
        if type(value) in _CONTAINERS and name.isascii():
            _collect(parts, value, (name,), is_part=False)
    if not (parts or url_lists):
        return {}, {}
    ids = {
        (*path, "uuid"): hashlib.sha256(ascii((owner, part["uuid"])).encode()).hexdigest()[:32]
        for path, part in parts
        if part.get("uuid") is not None
    }
    found = [each for path, part in parts for each in _urls_in(part, path)]
    for name in url_lists:
        if type(urls := fields.get(name)) is list:
            found += (((name, index), url) for index, url in enumerate(urls))
    return ids, {path: url for path, url in found if _is_remote(url)}


def _collect(parts: _Parts, value: Any, path: Path, is_part: bool) -> None:
    """Find the parts that may be media. In every API, parts lie under `content` or `output`."""
    if type(value) is dict:
        if is_part and not _MEDIA_FIELDS.isdisjoint(value):
            parts.append((path, value))
        for name in ("content", "output"):
            if type(value.get(name)) in _CONTAINERS:
                _collect(parts, value[name], (*path, name), True)
    # A list of token ids holds no parts, and can be long.
    elif type(value) is list and (is_part or (value and type(value[0]) is not int)):
        for index, member in enumerate(value):
            is_text = type(member) is dict and type(member.get("content")) is str
            if is_part or not is_text or "output" in member:
                _collect(parts, member, (*path, index), is_part)


def _urls_in(part: dict[str, Any], path: Path) -> Iterator[tuple[Path, Any]]:
    for name in _URL_FIELDS:
        if type(value := part.get(name)) is dict:
            yield (*path, name, "url"), value.get("url")
        elif name != "source":
            yield (*path, name), value


def _is_remote(url: object) -> bool:
    return type(url) is str and bool(url) and not url[:5].lower().startswith(_LOCAL_SCHEMES)
