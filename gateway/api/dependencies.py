"""How a route reaches the running gateway."""

from typing import Annotated

from fastapi import Depends, Request

from gateway.runtime.service import Service


async def _service(request: Request) -> Service:
    service: Service = request.app.service
    return service


RunningService = Annotated[Service, Depends(_service)]
