"""Decides which HTTP headers are passed on between a client and a worker."""

from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length x-request-id".split()
)
# A front adds this header to a request for a joined host's worker. It holds the request's priority.
LEASE = b"x-kvgate-lease"
# A joined host replies with this header if its engine did not serve the request. The value is the
# cause, or REQUEUED if the front should simply route the request again.
UNSERVED = b"x-kvgate-unserved"
REQUEUED = b"requeued"
# If vLLM were sent an Origin header, it would answer with CORS headers that allow every origin.
NOT_TO_WORKER = _HOP_BY_HOP | frozenset(
    [
        *b"host authorization x-api-key cookie origin accept-encoding expect".split(),
        LEASE,
        b"http2-settings",
    ]
)
NOT_TO_CLIENT = _HOP_BY_HOP | frozenset(
    b"date server x-accel-buffering x-kvgate-worker x-kvgate-route x-kvgate-weights".split()
)
# A request that has one of these headers has come through a proxy.
FORWARDING = b"forwarded via x-forwarded-for x-forwarded-host x-forwarded-proto x-real-ip".split()


def without(names: frozenset[bytes], headers: Headers, connection: bytes | None) -> Headers:
    """Leave out the headers with these names, and those that the Connection header lists."""
    if connection and connection != b"keep-alive":
        names = names.union(map(bytes.strip, connection.lower().split(b",")))
    return [header for header in headers if header[0] not in names]


def value(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    """Return the first value of the header with this lower-case name, or b"" if there is none."""
    return next((text for key, text in headers if key == name), b"")
