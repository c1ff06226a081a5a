"""Finds out on which routes an engine would ignore a request's `cache_salt`.

vLLM gained the field route by route, and ignores a field that it does not know.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engines.vllm.client import BAD_JSON, EngineClient, EngineFault


@dataclass(frozen=True)
class SaltSupport:
    # The routes whose requests have no `cache_salt` field, according to the engine's /openapi.json.
    unsalted_routes: frozenset[str] = frozenset()
    # Whether the engine is another kvgate, which makes this check of its engines itself.
    is_gateway: bool = False

    @classmethod
    async def of(cls, client: EngineClient) -> "SaltSupport":
        """Read the engine's /openapi.json, if it has one. Raise EngineFault if the engine fails."""
        # vLLM builds this page when it is first asked, which takes seconds on a busy host.
        status, body = await client.call("GET", "/openapi.json", seconds=60)
        if status >= 500:
            raise EngineFault(f"its /openapi.json answers {status}")
        with suppress(*BAD_JSON, AttributeError):
            return cls.from_openapi(json.loads(body))
        return cls()

    @classmethod
    def from_openapi(cls, document: dict[str, Any]) -> "SaltSupport":
        if document["info"]["title"] == "kvgate":
            return cls(is_gateway=True)
        named = document["components"]["schemas"]
        unsalted = set()
        for path, operations in document["paths"].items():
            bodies = operations.get("post", {}).get("requestBody", {}).get("content", {})
            shapes = (shape for body in bodies.values() for shape in _shapes(body["schema"], named))
            if any("cache_salt" not in shape.get("properties", ()) for shape in shapes):
                unsalted.add(path)
        return cls(frozenset(unsalted))


def _shapes(schema: dict[str, Any], named: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each kind of object that a schema allows."""
    if "$ref" in schema:
        yield from _shapes(named[schema["$ref"].rpartition("/")[2]], named)
    elif alternatives := schema.get("anyOf") or schema.get("oneOf"):
        for alternative in alternatives:
            yield from _shapes(alternative, named)
    else:
        yield schema
