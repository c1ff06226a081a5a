"""Finds engines by the addresses of a DNS name, such as a headless Kubernetes Service."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 2
LOOK_UP_SECONDS = 5
MAX_ADDRESSES = 256

# A look-up can't be cancelled. With threads of its own, a hung resolver holds up no other work.
_resolver_threads = ThreadPoolExecutor(2, "dns")


class DnsDiscovery:
    def __init__(self) -> None:
        self._known: dict[str, list[str]] = {}
        self._failing: set[str] = set()

    async def engines(self, url: str) -> list[str]:
        """Return a URL for each address of the URL's host, or the last list if DNS fails."""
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
