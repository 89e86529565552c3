"""The schedules: their state, and pausing one."""

import time
from datetime import datetime

from fastapi import APIRouter

from barca.errors import UsageError
from barca.server.routes.shared import Json, Served

router = APIRouter(tags=["schedules"])


@router.get("/schedule")
async def schedule(service: Served) -> Json:
    """Each scheduled node. Times are seconds since the epoch."""
    service.scheduler.wake_if_outdated()
    return Json(service.scheduler.entries())


@router.post("/schedule/{node:path}/pause")
async def pause_schedule(service: Served, node: str, until: str | None = None) -> Json:
    """Skip the node's ticks until it is resumed, or until an RFC 3339 time. `node` is an id or a name."""
    service.check_writable()
    job = service.scheduler.find(node)
    service.scheduler.pause(job, None if until is None else _future_time(until))
    return Json(service.scheduler.entry(job))


@router.post("/schedule/{node:path}/resume")
async def resume_schedule(service: Served, node: str) -> Json:
    """Fire the node's ticks again. Those that it skipped are not caught up."""
    service.check_writable()
    job = service.scheduler.find(node)
    service.scheduler.resume(job)
    return Json(service.scheduler.entry(job))


def _future_time(text: str) -> float:
    fix = "Give a time to come, with its offset: 2030-10-21T06:00:00Z. In a URL, + is written %2B."
    try:
        until = datetime.fromisoformat(text.upper())
    except ValueError:
        raise UsageError(f"until={text[:100]!r} is not a time", fix) from None
    if until.tzinfo is None or until.timestamp() <= time.time():
        raise UsageError(f"until={text!r} {'has passed' if until.tzinfo else 'has no offset'}", fix)
    return until.timestamp()
