"""The team's ledger, for the machines that run against it."""

from fastapi import APIRouter, Request, Response
from msgspec import structs

from barca.commands.team import LookUp, RecordRun
from barca.server.refusals import Refusal
from barca.server.routes.shared import Json, Served, body_as, takes

MAX_BODY_BYTES = 32 << 20
router = APIRouter(tags=["team"], prefix="/ledger")


@router.post("/lookup", openapi_extra=takes(LookUp))
async def lookup(service: Served, request: Request) -> Response:
    """The candidate records of these nodes that a client has not seen, with their evidence."""
    answer = await service.ask(await body_as(request, LookUp, MAX_BODY_BYTES))
    return Response(answer["json"], media_type=Json.media_type)


@router.post("/runs", status_code=201, openapi_extra=takes(RecordRun))
async def record(service: Served, request: Request) -> Json:
    """Record a client's run with some or all of its results. If the store lacks one, 409 and none."""
    # First, or a client that is still sending would not hear a refusal.
    posted = await body_as(request, RecordRun, MAX_BODY_BYTES)
    service.check_writable()
    if service.queue.draining:
        raise Refusal(503, "the server is stopping", "Send the run again once it is back.")
    return Json(await service.ask(structs.replace(posted, files=service.deployed([]))), 201)
