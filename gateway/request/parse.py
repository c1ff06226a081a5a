"""Parses a request once, into all that the gateway needs to know of it.

The time that this takes depends on the number of values in the body more than on its size. A parser
raises TooManyValues, before most of its work, if there are more than `max_values`.
"""

import codecs
import gc
import hashlib
import re
import sys
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct
from pydantic_core import SchemaValidator, core_schema, from_json

from gateway.errors import BadRequest, TooManyValues
from gateway.http.sse import Dialect
from gateway.request import form, late_system, media, presets
from gateway.request.demand import TokenDemand, demand_of
from gateway.request.fingerprint import Fingerprint, fingerprint, weigh_pairs
from gateway.request.prompt import BYTES_PER_TOKEN, MEDIA_TOKENS, Part, outline
from gateway.request.relayed_routes import Route
from gateway.request.rewrite import Replacement, as_members, replace_values
from gateway.request.tier_use import TierUse, tier_use_of

if TYPE_CHECKING:
    from gateway.config.presets import Preset

Json = dict[str, Any]

MAX_DEPTH = 128
# A model's name, a response id or a session's name is cut off at this length.
MAX_NAME_LENGTH = 1000

_GROUP_MARK = "kvgate-group-"
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_HALF_OF_A_PAIR = re.compile(
    rb"(?i)\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])|\\ud[c-f][0-9a-f]{2}(?<!\\ud[89ab].{8})"
)
_BOOLEANS = """
    stream include_usage continuous_usage_stats store background echo use_beam_search
    add_special_tokens add_generation_prompt continue_final_message include_reasoning
    return_token_ids enable_response_messages
"""
_INTEGERS = """
    max_tokens max_completion_tokens max_output_tokens min_tokens budget_tokens n best_of priority
    truncate_prompt_tokens
"""
_COERCIONS = {
    name: SchemaValidator(
        core_schema.union_schema([schema, core_schema.any_schema()], mode="left_to_right")
    ).validate_python
    for names, schema in (
        (_BOOLEANS, core_schema.bool_schema()),
        (_INTEGERS, core_schema.int_schema()),
    )
    for name in names.split()
}


class HiddenCounts(Enum):
    """Says which of a stream's token counts only the gateway has asked for."""

    NONE = auto()
    # The client asked for the final `usage` chunk, but not for the running counts in every chunk.
    RUNNING = auto()
    ALL = auto()


class Aliases(Protocol):
    def target_of_request(self, asked: str | None, sole_model: str) -> tuple[str, "Preset | None"]:
        """Return the model that a name stands for, and the preset if the name is one."""


class ParseRules(Struct, frozen=True):
    """What parsing needs besides the body. It can be sent to a helper process."""

    route: Route
    aliases: Aliases
    sole_model: str = ""
    # Under the `session` policy, a header gives the session, or else the body's field of this name.
    session_header: str | None = None
    session_field: str | None = None
    # A multipart form's boundary is in its Content-Type.
    content_type: bytes = b""
    may_use_tiers: bool = False
    cache_group: str | None = None
    key_identity: str = ""
    fetches_media: bool = False
    may_raise_priority: bool = False
    has_budget: bool = True


class ParsedRequest(Struct, frozen=True):
    # This is the name that the client gave, which may be an alias or a preset.
    model: str | None
    prompt: Fingerprint
    # `demand` is None for a request that does not run the model, such as /tokenize.
    demand: TokenDemand | None = None
    streamed: bool = False
    hidden_counts: HiddenCounts = HiddenCounts.NONE
    session: str | None = None
    # The request has a `cache_salt` that keeps its KV from API keys outside its cache group.
    is_private: bool = False
    tier_use: TierUse | None = None
    # These are the edits for the engine's copy of the body: replaced values, and appended fields.
    replacements: tuple[Replacement, ...] = ()
    members: bytes = b""
    # The gateway must fetch each of these URLs, and put the content in its place.
    remote_media: tuple[tuple[str, Replacement], ...] = ()
    # Only /v1/responses stores its replies, under ids that a client can choose.
    previous_response_id: str | None = None
    may_be_stored: bool = False
    request_id: str | None = None


def parse_json_request(
    raw: bytes, rules: ParseRules, max_values: int = sys.maxsize
) -> ParsedRequest:
    route, fields = rules.route, parse(raw, max_values)
    if type(asked := fields.get("model")) is not str and asked is not None:
        raise BadRequest("`model` must be a string.", "model")
    asked = _name(asked)
    model, preset = rules.aliases.target_of_request(asked, rules.sole_model)
    replaced, urls = media.ids_and_urls(fields, rules.key_identity, route.url_lists)
    urls = urls if rules.fetches_media else {}
    if asked and asked != model:
        replaced[("model",)] = model
    edits = late_system.edits_for(fields, route.conversation) if route.conversation else {}
    edits |= replaced | urls
    places = replace_values(raw, edits, max_values) if edits else {}
    remote_media = tuple((url, places.pop(path)) for path, url in urls.items()) if urls else ()

    # The fields that kvgate adds are set before hashing, so that routing sees the engine's prompt.
    added = _coerce(presets.changes_by(preset, fields, route)) if preset else {}
    fields |= added
    if salt := route.computes and salt_for(rules.cache_group, fields.get("cache_salt")):
        added["cache_salt"] = fields["cache_salt"] = salt
    # A negative priority would put the request ahead of others inside the engine.
    priority = 0 if rules.may_raise_priority else fields.get("priority")
    if priority and isinstance(priority, int | float) and priority < 0:
        added["priority"] = 0
    streamed, hidden_counts = fields.get("stream") is True, HiddenCounts.NONE
    if streamed and route.has_optional_usage:
        hidden_counts = _ask_for_counts(fields.get("stream_options"), added)

    prompt = fingerprint(model, fields) if route.caches else weigh_pairs(fields)
    if route.computes and not prompt.tokens:
        # A request with no prompt to match is routed by load, with tokens estimated from its size.
        prompt = Fingerprint(tokens=len(raw) // BYTES_PER_TOKEN)
    is_response = route.dialect is Dialect.RESPONSES and bool(fields)
    session = _name(fields.get(rules.session_field)) if rules.session_field else None
    return ParsedRequest(
        asked,
        prompt,
        demand_of(route, fields, prompt, len(raw), rules.has_budget) if route.computes else None,
        streamed,
        hidden_counts,
        session=rules.session_header or session,
        is_private=bool(salt),
        tier_use=tier_use_of(fields) if rules.may_use_tiers and fields else None,
        replacements=tuple(places.values()),
        members=as_members(added),
        remote_media=remote_media,
        previous_response_id=_name(fields.get("previous_response_id")) if is_response else None,
        may_be_stored=is_response and fields.get("store") is not False,
        request_id=_name(fields.get("request_id")) if is_response else None,
    )


def parse_form_request(
    raw: bytes, rules: ParseRules, max_values: int = sys.maxsize
) -> ParsedRequest:
    span = form.find_field(raw, rules.content_type, "model", max_values) or slice(0, 0)
    asked = raw[span][:MAX_NAME_LENGTH].decode(errors="replace")
    model, _ = rules.aliases.target_of_request(asked, rules.sole_model)
    renaming = Replacement(span.start, span.stop, model.encode())
    prompt = Fingerprint(tokens=MEDIA_TOKENS, media=1)
    return ParsedRequest(
        asked,
        prompt,
        demand_of(rules.route, {}, prompt, len(raw), rules.has_budget),
        session=rules.session_header,
        is_private=rules.cache_group is not None,
        replacements=(renaming,) if asked and model != asked else (),
    )


def outline_json(raw: bytes, max_values: int = sys.maxsize) -> list[Part]:
    """List the parts of the body's prompt with their sizes, for /explain."""
    fields = parse(raw, max_values)
    if not any(fields.get(name) for name in ("messages", "prompt", "input")):
        raise BadRequest("The body has no prompt: no `messages`, `prompt` or `input`.")
    return outline(fields)


def salt_for(group: str | None, own_salt: object) -> str | None:
    """Return a `cache_salt` that only this cache group can send, or None if the client's may stay.

    A client's salt that looks like a group's is hashed again. So knowing a group's salt gives no
    access to its KV, and salts that a gateway in front has set still stay distinct.
    """
    if not (group or (isinstance(own_salt, str) and own_salt.startswith(_GROUP_MARK))):
        return None
    return _GROUP_MARK + hashlib.sha256(ascii((group, own_salt or None)).encode()).hexdigest()[:32]


def parse(raw: bytes, max_values: int = sys.maxsize) -> Json:
    """Return a body's fields as vLLM reads them, or raise BadRequest."""
    try:
        fields = _decode(raw.removeprefix(codecs.BOM_UTF8))
    except UnicodeDecodeError:
        raise BadRequest("The body is not UTF-8 text.") from None
    except ValueError as error:
        # The parser has a limit on depth too, and reports it with the same type of error.
        may_be_deep = raw.count(b"[") + raw.count(b"{") > MAX_DEPTH
        other_cause = f", or is {_TOO_DEEP}" if may_be_deep else ""
        raise BadRequest(f"The body is not valid JSON{other_cause}: {error}.") from None
    if not isinstance(fields, dict):
        raise BadRequest("The body must be a JSON object.")
    # `get_referents` lists the members of all these dicts and lists, ten times faster than a loop.
    level: list[object] = [fields]
    for _ in range(MAX_DEPTH):
        if not (level := gc.get_referents(*level)):
            break
        if (max_values := max_values - len(level)) < 0:
            raise TooManyValues
    if level and any(isinstance(member, dict | list) for member in level):
        raise BadRequest(f"The body is {_TOO_DEEP}.")
    return _coerce(fields)


def _decode(raw: bytes) -> object:
    try:
        return from_json(raw)
    except ValueError:
        # A JavaScript client that shortens a text can cut an emoji's two escapes apart. That is for
        # the engine to judge, so the gateway reads a lone half as a replacement character.
        # Escaped backslashes are respelt first, so that each backslash begins an escape.
        escapes = raw.replace(rb"\\", rb"\u005c")
        return from_json(_HALF_OF_A_PAIR.sub(rb"\\ufffd", escapes).decode())


def _coerce(fields: Json) -> Json:
    """Convert booleans and integers in place, as vLLM's pydantic models do.

    vLLM reads the string "false" as false and "64" as a number. A gateway that read them otherwise
    would await a stream that never comes, or miss a limit. A value that vLLM refuses is kept.
    """
    for name in _COERCIONS.keys() & fields.keys():
        fields[name] = _COERCIONS[name](fields[name])
    for name in ("stream_options", "thinking"):
        if type(fields.get(name)) is dict:
            _coerce(fields[name])
    return fields


def _ask_for_counts(options: object, added: Json) -> HiddenCounts:
    """Have every chunk carry the token counts, so that they are known if the client leaves."""
    if not isinstance(options, dict | None):
        return HiddenCounts.NONE
    options = options or {}
    asked = [options.get("include_usage"), options.get("continuous_usage_stats")]
    # Options that are not booleans are left alone, so that the engine reports the mistake.
    if all(asked) or not all(isinstance(value, bool | None) for value in asked):
        return HiddenCounts.NONE
    added["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": True}
    return HiddenCounts.RUNNING if options.get("include_usage") else HiddenCounts.ALL


def _name(value: object) -> str | None:
    return str(value)[:MAX_NAME_LENGTH] if type(value) in (str, int) else None
