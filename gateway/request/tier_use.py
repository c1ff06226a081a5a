"""Works out from a request's body how it may use a KV tier without harm."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from engines.cache import request_params
from engines.cache.request_params import Params

_FIELD = "kv_transfer_params"
_MEDIA_WORDS = ("image", "audio", "video")
_MEDIA_OR_EMBEDS = re.compile("image|audio|video|embeds")
_MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "tool_call_id"})
# `lmcache server` raises an error inside the engine for a salt that can't be part of a file name.
_FORBIDDEN_IN_SALT = frozenset("@/\\\0")
MAX_SALT_LENGTH = 128


@dataclass(slots=True)
class TierUse:
    # If the model has a KV connector, the request is refused with this message and field name.
    fault: tuple[str, str] | None = None
    must_bypass: bool = False
    # These are the client's own `kv_transfer_params`, to which kvgate adds `tags`. LMCache makes
    # tags a part of each chunk's key.
    own_params: Params = field(default_factory=dict)
    tags: Params = field(default_factory=dict)
    # This is sent in place of a `cache_salt` that the engine could not use.
    new_salt: str | None = None
    # vLLM passes no `kv_transfer_params` on from a beam search.
    takes_tags: bool = True


def tier_use_of(fields: Mapping[str, Any]) -> TierUse:
    if fault := _fault(fields):
        return TierUse(fault=fault)
    own_params = fields.get(_FIELD) or {}
    digests = {name: _digest(own_params[name]) for name in request_params.unsafe_tags(own_params)}
    use = TierUse(own_params=own_params | digests, tags=digests)
    use.takes_tags = not fields.get("use_beam_search")
    parts = list(_media_parts([fields.get("messages"), fields.get("input")]))
    # Prompt logprobs need the logits of every token, which a KV tier does not hold. LMCache 0.5.2
    # loads the cached KV anyway, which kills the worker.
    is_scoring = fields.get("prompt_logprobs") is not None or bool(fields.get("echo"))
    # LMCache finds cached KV by token ids, which a prompt given as embeddings does not have.
    has_embeds = bool(fields.get("prompt_embeds")) or any("embeds" in p["type"] for p in parts)
    use.must_bypass = is_scoring or has_embeds
    # In-process LMCache keeps only 16 bits of an image's hash, and ignores `cache_salt`. So both go
    # into tags, or a request could be given another's KV.
    if media := [part for part in parts if any(word in part["type"] for word in _MEDIA_WORDS)]:
        use.tags |= request_params.tag("kvgate-media", _digest(media))
    if salt := fields.get("cache_salt"):
        if isinstance(salt, str) and not _is_safe_salt(salt):
            salt = use.new_salt = _digest(salt)
        use.tags[request_params.SALT_TAG] = _digest(salt)
    return use


def _fault(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    params = fields.get(_FIELD)
    if params is not None and (fault := request_params.fault_in(params)):
        return fault, _FIELD
    if params and fields.get("use_beam_search") and request_params.for_every_connector(params):
        return f"vLLM ignores `{_FIELD}` in a beam search, so it can't skip the KV tiers.", _FIELD
    extra_arguments = fields.get("vllm_xargs")
    if isinstance(extra_arguments, dict) and _FIELD in extra_arguments:
        return f"Give `{_FIELD}` as a field of the request, not in `vllm_xargs`.", "vllm_xargs"
    return None


def _is_safe_salt(salt: str) -> bool:
    return len(salt) <= MAX_SALT_LENGTH and _FORBIDDEN_IN_SALT.isdisjoint(salt)


def _media_parts(members: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield each medium or embedding in a conversation with its `type`, in tool results too."""
    for member in members:
        if type(member) is dict:
            if type(kind := member.get("type")) is not str:
                # vLLM also takes a part without a `type`, such as {"image_url": ...}.
                is_plain = member.keys() <= _MESSAGE_FIELDS
                kind = "" if is_plain else " ".join(n for n in member if member[n] is not None)
            if kind and _MEDIA_OR_EMBEDS.search(kind):
                yield {**member, "type": kind}
            for name in ("content", "output"):
                if type(member.get(name)) in (list, dict):
                    yield from _media_parts([member[name]])
        # A list of token ids holds no parts, and can be long.
        elif type(member) is list and member and not isinstance(member[0], int):
            yield from _media_parts(member)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
