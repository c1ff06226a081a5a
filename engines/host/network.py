"""Finds this host's addresses and interfaces. These calls block, and send nothing."""

import socket

import psutil


def address_towards(host: str) -> str:
    """Return the local address from which `host` is reached, preferring IPv4. May raise OSError."""
    found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, *_, address = min(found, key=lambda each: each[0] is not socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)


def reserve_port() -> socket.socket:
    """Reserve a free port by binding it. A server that sets SO_REUSEADDR can still listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder
