"""The history as a server reports it: the ledger's runs, plus what only the queue knows."""

from typing import Any

from msgspec import to_builtins

from barca.commands.base import Command
from barca.commands.history import History, RunDetail, run_entry
from barca.commands.logs import Logs
from barca.commands.report import Document
from barca.commands.timeline import Timeline, timeline_report
from barca.errors import NotFound
from barca.planner.params import overrides_text
from barca.runtime.run import request_text
from barca.server.queue import QueueEntry
from barca.server.runner_client import OnEvents
from barca.server.service import Service
from barca.store.ledger.runs import Run


def queued_runs(service: Service) -> list[Document]:
    """Return the queue's runs as history entries: the running ones, then the pending ones."""
    queue = service.queue
    queue.refresh()
    entries = (*queue.running.values(), *queue.pending.values())
    return [to_builtins(run_entry(_as_run(service, entry))) | {"queued": True} for entry in entries]


def with_queue_status(run: Document) -> Document:
    """Call a run that waits for another attempt `pending`, for programs that wait for a run to end."""
    return run | {"status": "pending"} if run.get("queued") and run["status"] == "interrupted" else run


async def execute_with_queue(
    service: Service, command: Command[Any], on_events: OnEvents = lambda _: None
) -> Document:
    """Execute a command, and correct what its report says about runs that are in the queue.

    Such a run exists, and is marked as `queued`. One that was cut off stays `interrupted`, as it is in the
    ledger, until its next attempt starts.
    """
    if not isinstance(command, History | Logs | RunDetail | Timeline):
        return await service.runners.execute_json(command, on_events)
    queue = service.queue
    queue.refresh()
    before = queue.running | queue.pending  # one that ends meanwhile may have been read before it did
    try:
        report = await service.runners.execute_json(command, on_events)
    except NotFound:
        run_id = "" if isinstance(command, History) else command.run_id or ""
        if not (entry := before.get(run_id) or queue.find(run_id)):
            raise
        unstarted = _as_run(service, entry)
        run: Document = to_builtins(run_entry(unstarted)) | {"queued": True}
        if isinstance(command, Logs):
            return run | {"dropped": False, "logs": [], "next": 0}
        if isinstance(command, Timeline):
            return dict(to_builtins(timeline_report(unstarted, [], [], None))) | {"run": run}
        return {"run": run, "steps": [], "steps_page": {"total": 0, "truncated": False}}
    for run in report.get("runs", [report.get("run", report)]):
        entry = before.get(run["run_id"]) or queue.find(run["run_id"])
        was_cut_off = run["status"] == "interrupted"
        # History is about the ledger, where a run's end is final unless it is queued again.
        if entry and (was_cut_off or run["status"] == "running" or not isinstance(command, History)):
            status, run["queued"] = _status(service, entry), True
            if isinstance(command, Logs) or not (was_cut_off and status == "pending"):
                run["status"] = status
    return report


def _status(service: Service, entry: QueueEntry) -> str:
    return "pending" if entry.run_id in service.queue.pending else "running"


def _as_run(service: Service, entry: QueueEntry) -> Run:
    queued, request = entry.run, entry.run.command.request
    run = Run(
        run_id=entry.run_id,
        command=request.command,
        target=",".join(request.targets) or queued.attempt.schedule_id,
        job=queued.job,
        files=queued.command.files,
        started=entry.started_at or queued.queued_at,
        status=_status(service, entry),
        params=overrides_text(request.params),
        request=request_text(request, queued.command.files),
    )
    queued.attempt.stamp(run)
    return run
