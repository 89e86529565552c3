"""Executing a command on a `barca serve`, through the routes of its HTTP API."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, cast
from urllib.parse import quote, urlencode

from msgspec import ValidationError, structs, to_builtins

from barca.client.http import Server
from barca.client.runs import RunFollower
from barca.commands.base import Command, ProjectCommand, Report
from barca.commands.events import EventEmitter
from barca.commands.graph import Lineage
from barca.commands.history import History, RunDetail
from barca.commands.list_nodes import ListGroups, ListNodes
from barca.commands.logs import Logs
from barca.commands.plan import ColdPlan
from barca.commands.report import Document
from barca.commands.results import ResultsOfRun
from barca.commands.run import RunCommand
from barca.commands.stats import Stats
from barca.commands.status import Status, StatusEntry, StatusReport
from barca.commands.tags import AddTag, ListTags, RemoveTag
from barca.commands.team import HistoryRows, ListViews, PastResult, ViewResult
from barca.errors import InfraError, NotFound, UsageError
from barca.runtime.project import open_ledger
from barca.settings.config import Settings
from barca.store.ledger.history import find_run
from barca.store.ledger.ledger import Ledger
from barca.store.team import outbox

ROUTES: dict[type[Command[Any]], str] = {
    ListNodes: "/list",
    ListGroups: "/groups",
    Lineage: "/graph",
    ColdPlan: "/plan",
    Status: "/nodes",
    History: "/history",
    RunDetail: "/history/{run_id}",
    Logs: "/logs",
    Stats: "/stats/{target}",
    ListViews: "/ledger/views",
    ViewResult: "/ledger/view",
    PastResult: "/ledger/result",
    ListTags: "/tags",
    HistoryRows: "/ledger/history",
}
"""The GET route of each command that only reads. The command's fields are the route's parameters."""
POST_ROUTES: dict[type[Command[Any]], str] = {AddTag: "/tags", RemoveTag: "/tags/remove"}
"""The route of each command that changes the ledger and runs no step. The command is the request's body."""
_UNSENT = "not in ledger: computed on this machine, and sent by the next `get` or `run`"


def execute_on_server(
    settings: Settings,
    command: Command[Report],
    events: EventEmitter,
    explicit: bool,
    idempotency_key: str = "",
    is_retry: bool = False,
) -> Report:
    """Execute the command on the server, and return its report.

    `explicit` says that the user gave `--server`. If the server is only configured, `status` also shows
    what this machine holds. See `RunFollower` for the last two arguments.
    """
    server = Server(settings)
    server.announce(events.note)
    if isinstance(command, ProjectCommand):
        command = structs.replace(command, files=relative_to_root(settings, command.files))
    if isinstance(command, RunCommand):
        if command.output.links:
            raise UsageError("-o url cannot go with --server", "Leave one of them out.")
        request = command.to_request(events.agent)
        if request.dry_run:
            document = server.report("POST", "/runs?notes=true", request, events.note)
        else:
            document = RunFollower(server, events.emit, events.flush).run(request, idempotency_key, is_retry)
        return cast(Report, _parse(server, command, document))
    if path := POST_ROUTES.get(type(command)):
        return _parse(server, command, server.request("POST", path, command))
    if isinstance(command, Status) and not explicit:
        return cast(Report, _team_status(settings, server, command, events.note))
    try:
        return fetch_report(server, command, events.note)
    except NotFound as error:
        raise _with_local_hint(settings, command, error) from None


def fetch_report(server: Server, command: Command[Report], note: Callable[[str], None]) -> Report:
    """Request the report of one of the commands in `ROUTES`, and pass its notes to `note`."""
    path, arguments = ROUTES[type(command)], to_builtins(command)
    if "limit" in arguments and arguments["limit"] is None:
        arguments["all"] = True
    query = {"notes": "true"}
    for name, value in arguments.items():
        if f"{{{name}}}" in path:
            path = path.format_map({name: quote(value, safe="", errors="surrogateescape")})
        elif value not in (None, [], {}):
            query[name] = value if isinstance(value, str) else json.dumps(value)
    path += "?" + urlencode(query, errors="surrogateescape")
    return _parse(server, command, server.report("GET", path, None, note))


def download_results(settings: Settings, command: RunCommand, run_id: str, folder: str) -> Document:
    """Return the results of a server's run, with their files saved in `folder`. The caller verifies them."""
    server, request = Server(settings), command.request
    wanted = ResultsOfRun(
        files=relative_to_root(settings, command.files),
        run_id=run_id,
        command=request.command,
        targets=request.targets,
        selection=request.selection,
        keys=request.keys,
        params=request.params,
    )
    results: Document = server.request("POST", "/results", wanted)
    for number, result in enumerate(results.values()):
        for position, (key, (fields, _)) in enumerate(result["files"].items()):
            query = urlencode({"node": result["node"], "key": key, "path": fields[0]})
            fields[0] = f"{number}-{position}"
            with (
                open(os.path.join(folder, fields[0]), "wb") as file,
                server.open("GET", f"/artifact?{query}") as response,
            ):
                shutil.copyfileobj(response, file)
    return results


def relative_to_root(settings: Settings, files: Iterable[str]) -> list[str]:
    """Return the paths as the server knows them."""
    return [os.path.relpath(os.path.join(settings.cwd, file), settings.root) for file in files]


def add_local_results(ledger: Ledger, nodes: list[StatusEntry]) -> None:
    """Mark, in a server's `status`, the results that are on this machine and those that are not yet sent.

    A result that was made here with other code than the server's leaves the server's state as it is.
    """
    unsent = outbox.unsent_by_node(ledger)
    for node in nodes:
        cache, mine = node.cache, unsent.get(node.id, [])
        node.local = bool(cache.artifact) and os.path.isfile(f"{ledger.root}/{cache.artifact}")
        if node.partitioned:
            missing = set(node.partitions.missing_keys if node.partitions else ())
            is_unsent = any(record.key in missing for record in mine)
        else:
            is_unsent = any(
                record.run_hash == cache.run_hash and record.artifact.path != cache.artifact
                for record in mine
            )
        if is_unsent:
            node.mark_unsynced("not_in_ledger", _UNSENT)
            node.local = not node.partitioned


def _parse(server: Server, command: Command[Report], document: Document) -> Report:
    try:
        return command.parse_report(document)
    except ValidationError as error:
        raise InfraError(
            f"cannot read the answer of {server.url}: {error}", "Use one version of Barca on both sides."
        ) from None


def _team_status(
    settings: Settings, server: Server, status: Status, note: Callable[[str], None]
) -> StatusReport:
    """Combine the server's status with this machine's. That changes states, so the filters apply here."""
    status.wanted_states()
    report = fetch_report(server, structs.replace(status, state=[], problems=False), note)
    with open_ledger(settings) as ledger:
        add_local_results(ledger, report.nodes)
    return status.summarise(report)


def _with_local_hint(settings: Settings, command: Command[Any], error: NotFound) -> NotFound:
    """Point to `--local` for a run of this machine. The server knows it by another id, without its logs."""
    if isinstance(command, Logs | RunDetail) and command.run_id:
        with open_ledger(settings) as ledger, suppress(UsageError):
            run_id = find_run(ledger, command.run_id).run_id
            name = "logs" if isinstance(command, Logs) else "history"
            return NotFound(error.message, f"This run is on this machine: `barca {name} {run_id} --local`.")
    return error
