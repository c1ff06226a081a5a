"""The route through which `kvgate join` offers a host."""

from fastapi import APIRouter, Request

from gateway.access.auth import JOIN_PATH
from gateway.api.dependencies import KeyDep, ServiceDep, read_body
from gateway.hosts.protocol import MAX_HELLO_BYTES, Hello, Welcome

routes = APIRouter()


@routes.post(JOIN_PATH)
async def join(request: Request, service: ServiceDep, key: KeyDep) -> Welcome:
    """Give a joining host its settings, and connect to it. The key must have the role `host`."""
    hello = await read_body(Hello, request, MAX_HELLO_BYTES)
    return service.capacity.welcome(hello, key)
