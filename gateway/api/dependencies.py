"""What FastAPI hands to a handler: the running gateway, the client's key, and the body."""

from typing import Annotated, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError

from gateway.config.keys import NamedKey
from gateway.errors import BadRequest
from gateway.runtime.service import Service

Shape = TypeVar("Shape", bound=BaseModel)


# These dependencies are async only because FastAPI would run a plain function in a thread.
async def _service(request: Request) -> object:
    return request.app.service


async def _key(request: Request) -> object:
    return request["key"]


ServiceDep = Annotated[Service, Depends(_service)]
KeyDep = Annotated[NamedKey, Depends(_key)]


async def read_body(
    shape: type[Shape], request: Request, max_bytes: int, *, if_empty: bytes = b""
) -> Shape:
    """Raise BadRequest, naming the first wrong field, if the body does not have this shape."""
    client = request["downstream"]
    with client.new_claim() as claim:
        body = await client.read_body(claim, max_bytes)
    try:
        return shape.model_validate_json(body or if_empty)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else None
        raise BadRequest(f"{name or 'The body'}: {first['msg']}.", name) from None
