"""The commands that only read, answered as they are in a shell on the server."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from msgspec import structs, to_builtins

from barca.commands.base import Command, ProjectCommand
from barca.commands.graph import Lineage
from barca.commands.history import History, RunDetail
from barca.commands.list_nodes import ListGroups, ListNodes
from barca.commands.logs import Logs
from barca.commands.plan import ColdPlan
from barca.commands.report import paginate
from barca.commands.reports.wording import Document
from barca.commands.results import ResultsOfRun
from barca.commands.run import RunCommand
from barca.commands.stats import Stats
from barca.commands.status import Status
from barca.commands.team import HistoryRows, ResultOf, Viewable
from barca.errors import NotFound, UsageError, join_truncated
from barca.server.queued_history import ask_with_queue
from barca.server.routes.shared import Everything, Json, Limit, Served, body_as, listed

router = APIRouter(tags=["project"])
ASKABLE: dict[str, type[Command[Any]]] = {
    each.__name__: each
    for each in (
        *(ListNodes, ListGroups, Lineage, ColdPlan, Status, History, RunDetail, Logs, Stats, RunCommand),
        *(Viewable, ResultOf, HistoryRows, ResultsOfRun),
    )
}


@router.get("/assets")
async def assets(service: Served, files: str = "") -> Json:
    """The nodes of `barca list`."""
    return Json((await service.ask(ListNodes(files=service.deployed(listed(files)))))["nodes"])


@router.get("/groups")
async def groups(service: Served, files: str = "") -> Json:
    """`barca list --groups`."""
    return Json(await service.ask(ListGroups(files=service.deployed(listed(files)))))


@router.get("/plan")
async def plan(service: Served, files: str = "") -> Json:
    """`barca plan`."""
    return Json(await service.ask(ColdPlan(files=service.deployed(listed(files)))))


@router.get("/nodes")
async def nodes(
    service: Served,
    targets: str = "",
    files: str = "",
    sample: Annotated[int, Query(ge=0, le=10_000)] = 0,
    state: str = "",
    problems: bool = False,
    limit: Limit = None,
) -> Json:
    """`barca status`."""
    question = Status(
        files=service.deployed(listed(files)),
        targets=listed(targets),
        sample=sample,
        state=listed(state),
        problems=problems,
    )
    return Json(to_builtins(paginate(question.parse_report(await service.ask(question)), "nodes", limit)))


@router.get("/history")
async def history(
    service: Served,
    status: str = "",
    target: str | None = None,
    triggered_by: str = "",
    since: str | None = None,
    limit: Limit = 100,
    everything: Everything = False,
) -> Json:
    """`barca history`."""
    question = History(
        status=listed(status),
        target=target,
        triggered_by=listed(triggered_by),
        since=since,
        limit=None if everything else limit,
    )
    return Json(await ask_with_queue(service, question))


@router.get("/stats/{name:path}")
async def stats(service: Served, name: str, files: str = "") -> Json:
    """`barca stats`."""
    return Json(await service.ask(Stats(target=name, files=service.deployed(listed(files)))))


@router.post("/questions/{name}", include_in_schema=False)
async def question(service: Served, name: str, request: Request) -> Json:
    """How `barca` itself asks, so that it can print the notes as well as the report."""
    if name not in ASKABLE:
        raise NotFound(
            f"this server answers {join_truncated(list(ASKABLE))}, and not {name}",
            "Use one version of Barca on both sides.",
        )
    asked = await body_as(request, ASKABLE[name])
    if isinstance(asked, RunCommand) and (asked.attempt or asked.output.links or not asked.request.dry_run):
        raise UsageError("only a dry run can be asked as a question", "Start a run with POST /runs.")
    if isinstance(asked, ProjectCommand):
        asked = structs.replace(asked, files=service.deployed(asked.files))
    events: list[Document] = []
    report = await ask_with_queue(service, asked, events.extend)
    return Json({"report": report, "events": events})
