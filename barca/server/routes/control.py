"""The server's own state: its health and its queue."""

import time

from fastapi import APIRouter, Request
from msgspec import to_builtins

from barca import __version__
from barca.commands.reports.wording import Document
from barca.server.queue import Entry
from barca.server.routes.shared import Json, Served
from barca.server.service import Service
from barca.settings.server import API_VERSION
from barca.text.formats import precise

router = APIRouter(tags=["server"])


@router.get("/health", openapi_extra={"security": []})
async def health(service: Served, request: Request) -> Json:
    """Whether the server is up. It needs no token, and says more to whoever sends one."""
    queue = queue_report(service, with_runs=False)
    report: Document = {
        "status": "draining" if queue.pop("draining") else "ok",
        "version": __version__,
        "api_version": API_VERSION,
        "started_at": precise(service.started_at),
        "read_only": service.options.read_only,
        "queue": queue,
        **dict.fromkeys(("scheduler", "scheduler_enabled"), service.scheduler.enabled),
        "load_errors": [
            to_builtins(each) if request.state.admitted else {} for each in service.scheduler.load_errors
        ],
    }
    if request.state.admitted:
        settings = service.settings
        report |= {
            "env": settings.env,
            "store_uri": settings.remote and settings.remote.artifacts,
            "cache": service.cache,
        }
    return Json(report)


@router.get("/queue")
async def queue(service: Served) -> Json:
    """The runs that are going, and those that wait, in order."""
    return Json(queue_report(service))


@router.post("/queue/pause")
async def pause(service: Served) -> Json:
    """Start no more runs. Those that are going finish, and new ones are still accepted."""
    service.check_writable()
    service.queue.pause(True)
    return Json(queue_report(service))


@router.post("/queue/resume")
async def resume(service: Served) -> Json:
    """Start the queued runs again."""
    service.check_writable()
    service.queue.pause(False)
    return Json(queue_report(service))


def queue_report(service: Service, with_runs: bool = True) -> Document:
    """Without the runs, it has their numbers."""
    queue = service.queue
    if service.options.read_only:
        queue.observe()
    report: Document = {
        "paused": queue.paused_at is not None,
        "paused_at": queue.paused_at and precise(queue.paused_at),
        "draining": queue.draining,
        "max_runs": queue.max_runs,
        "running": len(queue.running),
        "queued": len(queue.pending),
        "capacity": queue.capacity and queue.capacity.report(time.monotonic(), with_runs),
    }
    if with_runs:
        report["running"] = [_entry(entry, None) for entry in queue.running.values()]
        report["queued"] = [_entry(entry, place) for place, entry in enumerate(queue.pending.values(), 1)]
    return report


def _entry(entry: Entry, position: int | None) -> Document:
    order = entry.order
    return {
        "run_id": entry.run_id,
        "status": "pending" if position else "running",
        "position": position,
        "command": order.update.request.command,
        "target": ",".join(order.update.request.targets) or order.ticket.schedule_id,
        "triggered_by": order.ticket.triggered_by,
        "schedule_id": order.ticket.schedule_id,
        "queued_at": precise(order.queued_at),
    }
