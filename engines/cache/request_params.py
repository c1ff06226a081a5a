"""The `kv_transfer_params` of a request: those that clients may send, and those that kvgate adds.

An engine hands them to its KV connector unchecked, and one that is malformed kills the worker.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

Params = dict[str, Any]

# The gateway sends the cost of recomputing the prompt under PRICE_PARAM, and marks the requests
# that test a tier with CHECK_PARAM. The engine reads both in plugin/kvgate_lmcache/lookup.py.
PRICE_PARAM = "lmcache.kvgate.price"
CHECK_PARAM = "lmcache.kvgate.check"

MAX_TAGS = 8
_TAG_PREFIX = "lmcache.tag."
# LMCache adds each tag to a chunk's name. kvgate derives this tag from `cache_salt`, so a client
# that could set it could load other clients' chunks.
SALT_TAG = f"{_TAG_PREFIX}kvgate-salt"
# A tag's name and value become part of a file's or an object's name.
_TAG_TEXT = re.compile(r"[\w.-]{1,32}", re.ASCII)


def _is_switch(value: object) -> bool:
    return isinstance(value, bool)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_tag(value: object) -> bool:
    return type(value) in (str, int)


_Rule = tuple[Callable[[object], bool], str]
_SWITCH: _Rule = _is_switch, "true or false"
_COUNT: _Rule = _is_count, "a number of tokens"
_TAG: _Rule = _is_tag, "a string or an integer"
_ALLOWED = {
    "lmcache.skip_load": _SWITCH,
    "lmcache.skip_save": _SWITCH,
    "lmcache.max_offload_tokens": _COUNT,
    "cached_token_stats": _SWITCH,
    # vLLM's own offload reads `max_load_tokens` and `max_offload_tokens`.
    "max_load_tokens": _COUNT,
    "max_offload_tokens": _COUNT,
}
_STORE_LIMITS = ("lmcache.max_offload_tokens", "max_offload_tokens")


def fault_in(params: object) -> str | None:
    """Return what is wrong with a client's `kv_transfer_params`, or None if they are safe."""
    if not isinstance(params, dict):
        return "`kv_transfer_params` must be an object."
    if sum(name.startswith(_TAG_PREFIX) for name in params) > MAX_TAGS:
        return f"`kv_transfer_params` has more than {MAX_TAGS} tags."
    for name, value in params.items():
        if name == SALT_TAG:
            return f"Only kvgate sets {name}. Give a `cache_salt` instead."
        if name.startswith(_TAG_PREFIX) and _TAG_TEXT.fullmatch(name.removeprefix(_TAG_PREFIX)):
            is_valid, expected = _TAG
        elif name in _ALLOWED:
            is_valid, expected = _ALLOWED[name]
        else:
            known = ", ".join([*_ALLOWED, f"{_TAG_PREFIX}NAME"])
            return f"`kv_transfer_params` has the unknown entry {name[:100]!a}. Known are {known}."
        if not is_valid(value):
            return f"In `kv_transfer_params`, {name} must be {expected}."
    return None


def for_every_connector(params: Params) -> Params:
    """Repeat a client's limits on loading and storing in both LMCache's and vLLM's spelling.

    The client can't know which of the two connectors kvgate has chosen.
    """
    limits = [params[name] for name in _STORE_LIMITS if name in params]
    if params.get("lmcache.skip_save"):
        limits = [0]
    added: Params = dict.fromkeys(_STORE_LIMITS, min(limits)) if limits else {}
    if params.get("lmcache.skip_load") or params.get("max_load_tokens") == 0:
        added |= {"lmcache.skip_load": True, "max_load_tokens": 0}
    return added


def unsafe_tags(params: Params) -> list[str]:
    """Return the names of the tags whose values can't be part of a chunk's name."""
    tags = (name for name in params if name.startswith(_TAG_PREFIX))
    return [name for name in tags if not _TAG_TEXT.fullmatch(str(params[name]))]


def tag(name: str, value: str) -> Params:
    """Return a tag, which in-process LMCache adds to the names of the request's chunks."""
    return {f"{_TAG_PREFIX}{name}": value}


def bypass() -> Params:
    """Make a request neither load nor store. Each connector ignores the entries of the others."""
    return {
        # In-process LMCache can't be told not to load. A random tag changes the names of the
        # request's chunks, so the lookup misses.
        **tag("kvgate-bypass", secrets.token_hex(8)),
        "lmcache.skip_save": True,
        "lmcache.skip_load": True,
        "lmcache.max_offload_tokens": 0,
        "max_load_tokens": 0,
        "max_offload_tokens": 0,
    }
