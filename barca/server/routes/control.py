"""The server's own state: its health, its queue and its metrics."""

import asyncio
import time

from fastapi import APIRouter, Request, Response
from msgspec import to_builtins
from prometheus_client import generate_latest

from barca import __version__
from barca.commands.report import Document
from barca.errors import BarcaError, InfraError
from barca.server.metrics import Metrics
from barca.server.queue import QueueEntry
from barca.server.routes.shared import Json, Served
from barca.server.service import Service
from barca.settings.server import API_VERSION
from barca.text.formats import precise

router = APIRouter(tags=["server"])
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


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
            "cache": to_builtins(service.cache_size),
        }
    return Json(report)


@router.get("/queue")
async def queue(service: Served) -> Json:
    """The running runs, and the queued ones in order."""
    return Json(queue_report(service))


@router.post("/queue/pause")
async def pause(service: Served) -> Json:
    """Start no more runs. Running ones finish, and new ones are still accepted."""
    service.check_writable()
    service.queue.pause(True)
    return Json(queue_report(service))


@router.post("/queue/resume")
async def resume(service: Served) -> Json:
    """Start the queued runs again."""
    service.check_writable()
    service.queue.pause(False)
    return Json(queue_report(service))


@router.get("/metrics", openapi_extra={"security": []}, response_class=Response)
async def metrics(request: Request) -> Response:
    """For Prometheus, in its text format. It needs no token."""
    found: Metrics = request.app.state.metrics
    try:
        await found.refresh()
    except BarcaError:  # its text is not for whoever has no token
        raise InfraError("the server cannot read its state", "/queue and /schedule say why.") from None
    return Response(await asyncio.to_thread(generate_latest, found.registry), media_type=_TEXT_FORMAT)


def queue_report(service: Service, with_runs: bool = True) -> Document:
    """Describe the queue. Without `with_runs`, it has the numbers of runs in place of their lists."""
    queue = service.queue
    queue.refresh()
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


def _entry(entry: QueueEntry, position: int | None) -> Document:
    run = entry.run
    return {
        "run_id": entry.run_id,
        "status": "pending" if position else "running",
        "position": position,
        "command": run.command.request.command,
        "target": ",".join(run.command.request.targets) or run.attempt.schedule_id,
        "triggered_by": run.attempt.triggered_by,
        "schedule_id": run.attempt.schedule_id,
        "cut_off": bool(position and run.attempt.number),
        "queued_at": precise(run.queued_at),
    }
