"""`/metrics`."""

import asyncio

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest

from barca.errors import BarcaError, InfraError
from barca.server.metrics import Metrics

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
router = APIRouter(tags=["server"])


@router.get("/metrics", openapi_extra={"security": []}, response_class=Response)
async def metrics(request: Request) -> Response:
    """For Prometheus, in its text format. It needs no token."""
    found: Metrics = request.app.state.metrics
    try:
        await found.refresh()
    except BarcaError:  # its text is not for whoever has no token
        raise InfraError("the server cannot read its state", "/queue and /schedule say why.") from None
    return Response(await asyncio.to_thread(generate_latest, found.registry), media_type=_TEXT_FORMAT)
