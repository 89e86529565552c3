"""The team's ledger, for the machines that run against it."""

from fastapi import APIRouter, Request, Response
from msgspec import structs

from barca.commands.tags import AddTag, ListTags, RemoveTag
from barca.commands.team import HistoryRows, ListViews, LookUp, PastResult, RecordRun, ViewResult
from barca.server.http_errors import HttpError
from barca.server.routes.shared import Json, Served, body_as, command_route, parse_query, report_of, takes

MAX_BODY_BYTES = 32 << 20
router = APIRouter(tags=["team"])


@router.post("/ledger/lookup", openapi_extra=takes(LookUp))
async def lookup(service: Served, request: Request) -> Response:
    """The candidate records of these nodes that a client has not seen, with their observed dependencies."""
    listing = await service.runners.execute(await body_as(request, LookUp, MAX_BODY_BYTES))
    return Response(listing, media_type=Json.media_type)


@router.post("/ledger/runs", status_code=201, openapi_extra=takes(RecordRun))
async def record(service: Served, request: Request) -> Json:
    """Record a client's run with some or all of its results. If the store lacks one, 409 and none."""
    # Read the body first, or a client that is still sending would not get the error response.
    posted = await body_as(request, RecordRun, MAX_BODY_BYTES)
    service.check_writable()
    if service.queue.draining:
        raise HttpError(503, "the server is stopping", "Send the run again once it is back.")
    return Json(
        await service.runners.execute_json(structs.replace(posted, files=service.served_files([]))), 201
    )


@command_route(router, ListViews)
async def views(service: Served, request: Request, notes: bool = False) -> Json:
    """The views of `barca sql`, and which of them have results. A client runs its queries itself."""
    return Json(await report_of(service, parse_query(request, ListViews), notes))


@command_route(router, ViewResult)
async def view(service: Served, request: Request, notes: bool = False) -> Json:
    """The artifacts that one view reads, for the client to fetch from the store."""
    return Json(await report_of(service, parse_query(request, ViewResult), notes))


@command_route(router, PastResult)
async def past_result(service: Served, request: Request, notes: bool = False) -> Json:
    """The artifacts of a node's latest result, or of that at a run, a time or a tag."""
    return Json(await report_of(service, parse_query(request, PastResult), notes))


@command_route(router, ListTags)
async def tags(service: Served, request: Request, notes: bool = False) -> Json:
    """`barca tag` with no name."""
    return Json(await report_of(service, parse_query(request, ListTags), notes))


@router.post("/tags", status_code=201, openapi_extra=takes(AddTag))
async def add_tag(service: Served, request: Request) -> Json:
    """`barca tag TARGET NAME`."""
    command = await body_as(request, AddTag)
    service.check_writable()
    return Json(await report_of(service, command), 201)


@router.post("/tags/remove", openapi_extra=takes(RemoveTag))
async def remove_tag(service: Served, request: Request) -> Json:
    """`barca tag --delete`."""
    command = await body_as(request, RemoveTag)
    service.check_writable()
    return Json(await report_of(service, command))


@command_route(router, HistoryRows)
async def history_rows(service: Served, request: Request, notes: bool = False) -> Json:
    """The newest rows of one history table of `barca sql`."""
    return Json(await report_of(service, parse_query(request, HistoryRows), notes))
