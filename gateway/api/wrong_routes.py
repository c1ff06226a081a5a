"""Says what is wrong with a request that no route takes."""

import re
from collections.abc import Callable

from starlette.types import Scope

from gateway.errors import UnknownRoute, UpgradeRequired
from gateway.http import headers

_SHOWN_PATH_LENGTH = 200

# kvgate does not offer these routes of vLLM. They are grouped by the reason that the 404 gives.
_REFUSED = {
    "it changes or inspects one engine, which kvgate supervises": """
        /abort_requests /collective_rpc /fault_tolerance/apply /fault_tolerance/status
        /finish_weight_update /get_world_size /init_weight_transfer_engine /is_paused
        /is_scaling_elastic_ep /kv_event_sources /load /pause /release_kv_cache_memory
        /reset_encoder_cache /reset_mm_cache /reset_prefix_cache /scale_elastic_ep /server_info
        /shutdown_weight_transfer_engine /start_draft_weight_update /start_profile
        /start_weight_update /stop_profile /update_weight_version /update_weights /weight_checker
        /weight_info /inference/v1/abort_requests
    """,
    "it keeps sessions, and stands for other routes. Call the task's own route": "/invocations",
    "adapters are loaded through /v1/load_lora_adapter": "/adapters /adapters/{adapter_name}",
    "its caller chooses the cache keys of media, and could so change other keys' answers. "
    "/v1/completions takes token ids too": "/inference/v1/generate",
    "it needs a WebSocket": "/v1/realtime",
}
REFUSED_ROUTES = {path: reason for reason, paths in _REFUSED.items() for path in paths.split()}


def refuse_websocket(scope: Scope) -> None:
    """Answer a WebSocket upgrade with 426, which makes clients such as Codex fall back to HTTP."""
    if headers.value(scope["headers"], b"upgrade").lower() == b"websocket":
        raise UpgradeRequired


def unknown_route(method: str, path: str, exists: Callable[[str], bool]) -> UnknownRoute:
    """Make a 404 that names the path, and the usual mistake in a base URL if that is the cause."""
    cause = f"kvgate has no route {method} {path[:_SHOWN_PATH_LENGTH]!a}."
    if reason := REFUSED_ROUTES.get(path):
        return UnknownRoute(f"{cause} vLLM's is not relayed, because {reason}.")
    if "//" in path and exists(re.sub("/+", "/", path)):
        return UnknownRoute(f"{cause} Take the slash off the end of the client's base URL.")
    if exists("/v1" + path):
        return UnknownRoute(f"{cause} It lacks /v1: end the client's base URL with /v1.")
    if path.startswith("/v1/") and exists(path.removeprefix("/v1")):
        return UnknownRoute(f"{cause} It has a /v1 too many: take that off the client's base URL.")
    if path.endswith("/") and exists(path.rstrip("/")):
        return UnknownRoute(f"{cause} Take the slash off its end.")
    return UnknownRoute(f"{cause} /docs lists its routes.")
