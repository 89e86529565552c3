"""The history as a server tells it: the ledger's, with what only the queue knows laid over it."""

from typing import Any

from msgspec import to_builtins

from barca.commands.base import Command
from barca.commands.history import History, RunDetail, run_entry
from barca.commands.logs import Logs
from barca.commands.reports.wording import Document
from barca.commands.web_ui import Timeline
from barca.errors import NotFound
from barca.server.queue import Entry
from barca.server.runner_client import OnEvents
from barca.server.service import Service
from barca.store.ledger.runs import Run


def queued_runs(service: Service) -> list[Document]:
    """Those that are going, then those that wait."""
    queue = service.queue
    if service.options.read_only:
        queue.observe()
    return [_as_run(service, entry) for entry in (*queue.running.values(), *queue.pending.values())]


async def execute_with_queue(
    service: Service, question: Command[Any], hear: OnEvents = lambda _: None
) -> Document:
    """A run in the queue exists, and has not ended, whatever the ledger says of an earlier attempt."""
    if not isinstance(question, History | Logs | RunDetail | Timeline):
        return await service.execute(question, hear)
    queue = service.queue
    if service.options.read_only:
        queue.observe()
    before = queue.running | queue.pending  # one that ends meanwhile may have been read before it did
    try:
        report = await service.execute(question, hear)
    except NotFound:
        run_id = "" if isinstance(question, History) else question.run_id or ""
        if not (entry := before.get(run_id) or queue.find(run_id)):
            raise
        run = _as_run(service, entry)
        if isinstance(question, Logs):
            return run | {"dropped": False, "logs": [], "next": 0}
        return {"run": run, "steps": [], "steps_page": {"total": 0, "truncated": False}}
    for run in report.get("runs", [report.get("run", report)]):
        entry = before.get(run["run_id"]) or queue.find(run["run_id"])
        # History is about the ledger, where a run's end is final unless it is queued again.
        if entry and (not isinstance(question, History) or run["status"] == "interrupted"):
            run["status"] = _status(service, entry)
    return report


def _status(service: Service, entry: Entry) -> str:
    return "pending" if entry.run_id in service.queue.pending else "running"


def _as_run(service: Service, entry: Entry) -> Document:
    order, request = entry.order, entry.order.update.request
    run = Run(
        run_id=entry.run_id,
        command=request.command,
        target=",".join(request.targets) or order.ticket.schedule_id,
        job=",".join(sorted(order.nodes)) or "all",
        files=order.update.files,
        started=entry.started_at or order.queued_at,
        status=_status(service, entry),
    )
    order.ticket.stamp(run)
    document: Document = to_builtins(run_entry(run))
    return document
