"""Finds the engines that somebody else runs, and decides which API key each may be sent."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from engines.vllm.endpoint import Endpoint, SharedKeys
from gateway.config import ModelSettings, Settings
from gateway.config.environment import current_variables
from gateway.config.keys import front_key_of

log = logging.getLogger(__name__)

DNS_INTERVAL_SECONDS = 2
LOOK_UP_SECONDS = 5
MAX_ADDRESSES = 256

# A look-up can't be cancelled. With threads of its own, a hung resolver holds up no other work.
_resolver_threads = ThreadPoolExecutor(2, "dns")


class Backend(NamedTuple):
    endpoint: Endpoint
    entry: ModelSettings
    # The model's name, if the settings give one.
    model: str | None


class Backends:
    """Finds the attached engines, and the API key for each.

    Whoever listens at an engine's address learns the key, so KVGATE_API_KEY is never sent. Another
    kvgate gets a key that is derived from KVGATE_API_KEY. The engines go on expecting the same keys
    after this gateway reloads its settings, so the keys that were set at start-up stay in use.
    """

    def __init__(self, first_settings: Settings) -> None:
        """This reads `.env`, so it blocks."""
        own = first_settings.api_key
        self._shared_keys = SharedKeys(
            for_vllm=current_variables().get("VLLM_API_KEY", "").strip() or None,
            for_gateway=front_key_of(own[0].get_secret_value()) if own else None,
        )
        self._known: dict[str, list[str]] = {}
        self._failing: set[str] = set()

    def endpoint(self, url: str, entry: ModelSettings) -> Endpoint:
        if entry.backend_api_key:
            return Endpoint(url, key=entry.backend_api_key.get_secret_value())
        return Endpoint(url, shared_keys=self._shared_keys)

    async def find(self, settings: Settings) -> dict[str, Backend]:
        """Return the engines by URL and key. If two entries name one engine, the first applies."""
        found: dict[str, Backend] = {}
        for entry in settings.deployments:
            for name, model in entry.backends.items():
                for url in await self.urls_of(name) if entry.service_discovery == "dns" else [name]:
                    endpoint = self.endpoint(url, entry)
                    found.setdefault(repr((url, endpoint.key)), Backend(endpoint, entry, model))
        return found

    async def urls_of(self, url: str) -> list[str]:
        """Return a URL for each address of a host, such as a headless Kubernetes Service.

        If DNS fails, this returns the URLs from the last look-up that worked.
        """
        parts = urlsplit(url)
        try:
            async with asyncio.timeout(LOOK_UP_SECONDS):
                addresses = await look_up(str(parts.hostname))
        except (OSError, UnicodeError) as error:
            if url not in self._failing:
                log.warning("Can't look up %s (%r); keeping its last list", parts.hostname, error)
            self._failing.add(url)
            return self._known.get(url, [])
        self._failing.discard(url)
        port = f":{parts.port}" if parts.port else ""
        hosts = [f"[{address}]" if ":" in address else address for address in addresses]
        self._known[url] = [f"http://{host}{port}{parts.path}" for host in hosts[:MAX_ADDRESSES]]
        return self._known[url]


async def look_up(host: str) -> list[str]:
    resolve = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    found = await asyncio.get_running_loop().run_in_executor(_resolver_threads, resolve)
    addresses = {str(address[0]) for *_, address in found}
    # A dual-stack pod has both an IPv4 and an IPv6 address, and must not count as two engines.
    ipv4_addresses = {address for address in addresses if ":" not in address}
    return sorted(ipv4_addresses or addresses)
