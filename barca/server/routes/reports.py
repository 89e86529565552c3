"""The commands that only read. Each gives the JSON that it prints in a shell on the server."""

from fastapi import APIRouter, Request
from msgspec import to_builtins

from barca.commands.diff import Diff
from barca.commands.graph import Lineage
from barca.commands.history import LISTED_STEPS, History, RunDetail
from barca.commands.list_nodes import ListGroups, ListNodes
from barca.commands.logs import Logs
from barca.commands.plan import ColdPlan
from barca.commands.report import paginate
from barca.commands.stats import Stats
from barca.commands.status import Status
from barca.errors import UsageError
from barca.server.routes.shared import (
    Everything,
    Json,
    Limit,
    Served,
    command_route,
    parameters_of,
    parse_query,
    report_of,
)

router = APIRouter(tags=["project"])
_MAX_SAMPLE_ROWS = 10_000


@router.get("/assets", openapi_extra=parameters_of(ListNodes))
async def assets(service: Served, request: Request) -> Json:
    """The nodes of `barca list`."""
    return Json((await report_of(service, parse_query(request, ListNodes)))["nodes"])


@command_route(router, ListNodes)
async def list_nodes(service: Served, request: Request, notes: bool = False) -> Json:
    """`barca list`."""
    return Json(await report_of(service, parse_query(request, ListNodes), notes))


@command_route(router, ListGroups)
async def groups(service: Served, request: Request, notes: bool = False) -> Json:
    """`barca list --groups`."""
    return Json(await report_of(service, parse_query(request, ListGroups), notes))


@command_route(router, Lineage)
async def graph(service: Served, request: Request, notes: bool = False) -> Json:
    """`barca graph`."""
    return Json(await report_of(service, parse_query(request, Lineage), notes))


@command_route(router, ColdPlan)
async def plan(service: Served, request: Request, notes: bool = False) -> Json:
    """`barca plan`."""
    return Json(await report_of(service, parse_query(request, ColdPlan), notes))


@command_route(router, Status)
async def nodes(service: Served, request: Request, limit: Limit = None, notes: bool = False) -> Json:
    """`barca status`."""
    status = parse_query(request, Status)
    if status.sample > _MAX_SAMPLE_ROWS:
        raise UsageError(f"a server samples at most {_MAX_SAMPLE_ROWS:,} rows", "Ask for fewer.")
    report = await report_of(service, status, notes)
    return Json(report | to_builtins(paginate(status.parse_report(report), "nodes", limit)))


@command_route(router, History)
async def history(
    service: Served, request: Request, limit: Limit = 100, everything: Everything = False, notes: bool = False
) -> Json:
    """`barca history`."""
    command = parse_query(request, History, limit=None if everything else limit)
    return Json(await report_of(service, command, notes))


@command_route(router, RunDetail)
async def run_detail(
    service: Served,
    request: Request,
    limit: Limit = LISTED_STEPS,
    everything: Everything = False,
    notes: bool = False,
) -> Json:
    """`barca history RUN_ID`."""
    command = parse_query(request, RunDetail, limit=None if everything else limit)
    return Json(await report_of(service, command, notes))


@command_route(router, Logs)
async def logs(service: Served, request: Request, notes: bool = False) -> Json:
    """`barca logs`. With no `run_id`, the logs of the latest run."""
    return Json(await report_of(service, parse_query(request, Logs), notes))


@router.get("/diff", openapi_extra=parameters_of(Diff))
async def diff(service: Served, request: Request, notes: bool = False) -> Json:
    """`barca diff`, within the server's environment."""
    return Json(await report_of(service, parse_query(request, Diff, against=None), notes))


@command_route(router, Stats)
async def stats(service: Served, request: Request, notes: bool = False) -> Json:
    """`barca stats`."""
    return Json(await report_of(service, parse_query(request, Stats), notes))
