"""Starting, following and cancelling runs."""

import asyncio
from collections.abc import AsyncIterator
from hashlib import sha256
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from msgspec import Struct, json, structs

from barca.commands.history import LISTED_STEPS, History, RunDetail
from barca.commands.logs import Logs
from barca.commands.maintenance import CheckRun, Fetch
from barca.commands.report import Document
from barca.commands.rerun import Rerun
from barca.commands.results import ResultsOfRun
from barca.commands.run import RunRequest
from barca.errors import BarcaError, Conflict, NotFound
from barca.server.event_stream import framed, run_finished
from barca.server.queued_history import execute_with_queue, queued_runs, with_queue_status
from barca.server.routes.shared import Everything, Json, Limit, Served, body_as, listed, report_of, takes
from barca.server.service import Service

router = APIRouter(tags=["runs"])
_POLL_SECONDS = 0.25
_MEDIA_TYPES = {"json": "application/json", "parquet": "application/vnd.apache.parquet", "csv": "text/csv"}


@router.post("/runs", status_code=202, openapi_extra=takes(RunRequest))
async def start(
    service: Served, request: Request, idempotency_key: Annotated[str, Header()] = "", notes: bool = False
) -> Json:
    """Queue a run, which is on disk before this answers. A dry run is answered at once, with 200.

    The same request with the same `Idempotency-Key` is answered with the same run.
    """
    body = await body_as(request, RunRequest)
    command = structs.replace(body, files=service.served_files(body.files)).to_command()
    if body.dry_run:
        return Json(await report_of(service, command, notes))
    service.check_writable()
    key = idempotency_key and sha256(json.encode((idempotency_key, body))).hexdigest()
    if not (run_id := service.queue_store.run_with_key(key)):
        nodes = await service.runners.execute(CheckRun(files=command.files, request=command.request))
        run_id = service.queue_store.run_with_key(key)  # a repeat of the request may have queued it meanwhile
    if not run_id:
        timeout = service.options.run_timeout
        run_id = service.queue.submit(command, nodes, agent=body.agent, timeout=timeout, key=key).run_id
    return Json(_queue_status(service, run_id), 202)


class RerunRequest(Struct, forbid_unknown_fields=True):
    only_failed: bool = False
    dry_run: bool = False
    prune: bool = False
    take_over: bool = False


@router.post("/runs/{run_id}/rerun", status_code=202, openapi_extra=takes(RerunRequest))
async def rerun(service: Served, request: Request, run_id: str) -> Json:
    """Queue a new run with this one's request. A dry run is answered at once, with 200.

    With `only_failed`, a task or a refresh that has finished is not repeated unless it is stale.
    `prune` and `take_over` can destroy data, so they are not repeated unless they are given again.
    """
    body = await body_as(request, RerunRequest)
    service.check_writable()
    if service.queue.find(run_id):
        raise Conflict(f"run {run_id} is still in the queue", "Wait for it to end, or cancel it.")
    found = await service.runners.execute(Rerun(run_id=run_id, only_failed=body.only_failed))
    again = structs.replace(found.request, dry_run=body.dry_run, prune=body.prune, take_over=body.take_over)
    command = structs.replace(found, files=service.served_files(found.files), request=again)
    if body.dry_run:
        return Json(await report_of(service, command))
    nodes = await service.runners.execute(CheckRun(files=command.files, request=again))
    entry = service.queue.submit(command, nodes, timeout=service.options.run_timeout)
    return Json(_queue_status(service, entry.run_id), 202)


@router.get("/runs")
async def runs(service: Served, status: str = "", limit: Limit = 100, everything: Everything = False) -> Json:
    """Queued, current and past runs, newest first. `status` is a list with commas."""
    wanted, most = listed(status), None if everything else limit
    recorded = [each for each in wanted if each != "pending"]
    live = {run["run_id"]: run for run in queued_runs(service) if not wanted or run["status"] in wanted}
    past: Document = {"runs": [], "total": 0}
    if recorded or not wanted:
        past = await execute_with_queue(service, History(status=recorded, limit=most))
    known = {run["run_id"] for run in past["runs"]}
    new = [run for run_id, run in reversed(live.items()) if run_id not in known]
    shown, total = [*new, *past["runs"]][:most], past["total"] + len(new)
    return Json(
        {
            "runs": [with_queue_status(run) | {"id": run["run_id"]} for run in shown],
            "total": total,
            "truncated": len(shown) < total,
        }
    )


@router.get("/runs/{run_id}")
async def run(
    service: Served, run_id: str, limit: Limit = LISTED_STEPS, everything: Everything = False
) -> Json:
    """A run, its recorded steps, and its `outcome`: what `--json` printed, with the error's `envelope`."""
    detail = await execute_with_queue(service, RunDetail(run_id=run_id, limit=None if everything else limit))
    found = with_queue_status(detail.pop("run"))
    return Json(found | detail | {"outcome": service.queue_store.outcome(found["run_id"])})


@router.delete("/runs/{run_id}")
async def cancel(service: Served, run_id: str) -> Json:
    """Stop a run, or take it off the queue. Its finished steps stay cached."""
    service.check_writable()
    if not (entry := service.queue.find(run_id)):
        status = (await service.runners.execute(RunDetail(run_id=run_id, limit=0))).run.status
        if status == "running":
            raise Conflict(
                f"the server did not start run {run_id}",
                "Give its whole id, or stop it where it was started.",
            )
        raise Conflict(f"run {run_id} has already ended: {status}", "There is nothing to cancel.")
    if not entry.run.cancelled:
        service.queue.cancel(entry)
    return Json({"run_id": run_id, "status": "cancelling"})


@router.get("/runs/{run_id}/logs")
async def logs(
    service: Served, run_id: str, step: str | None = None, stream: str | None = None, after: Limit = None
) -> Json:
    """What its steps have printed. For only the new lines, pass the last response's `next` as `after`."""
    return Json(await execute_with_queue(service, Logs(run_id=run_id, step=step, stream=stream, after=after)))


@router.get("/runs/{run_id}/events", response_class=StreamingResponse)
async def events(
    service: Served, run_id: str, after: str = "", last_event_id: Annotated[str, Header()] = ""
) -> StreamingResponse:
    """Server-sent events, from the first or from `after` an id, up to `run_finished`."""
    after = after or last_event_id
    if not service.options.read_only and (live := service.queue.events_of(run_id)):
        stream = live.read(after)
    else:
        first = await execute_with_queue(service, Logs(run_id=run_id))
        stream = _from_history(service, first | {"logs": []} if after else first)
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


@router.get("/runs/{run_id}/output", response_class=Response)
async def output(service: Served, run_id: str) -> Response:
    """The result of a successful run with one target: its artifact's bytes, or else JSON."""
    outcome = service.queue_store.outcome(run_id) or {}
    if outcome.get("status") != "success" or "final_output" not in outcome:
        raise NotFound(
            f"run {run_id} has no output here",
            "Only this server's recent runs have one, if they had one target and succeeded.",
        )
    value = outcome["final_output"]
    if not (isinstance(value, dict) and isinstance(pointer := value.get("_barca_artifact"), dict)):
        return Json(value)
    nodes = [step["id"] for step in outcome["steps"]]
    await service.runners.execute(Fetch(nodes=nodes, path=str(pointer.get("path"))))
    media_type = _MEDIA_TYPES.get(pointer["format"], "application/octet-stream")
    return FileResponse(f"{service.settings.root}/{pointer['path']}", media_type=media_type)


@router.post("/results", openapi_extra=takes(ResultsOfRun))
async def results(service: Served, request: Request) -> Json:
    """The results of a successful run, by target and key: small values, and the artifacts of the others."""
    return Json(await report_of(service, await body_as(request, ResultsOfRun)))


@router.get("/artifact", response_class=Response)
async def artifact(service: Served, node: str, path: str, key: str = "") -> Response:
    """An artifact's bytes. It must be a file that the ledger has for this node and key."""
    await service.runners.execute(Fetch(nodes=[node], key=key, path=path))
    return FileResponse(f"{service.settings.root}/{path}", media_type="application/octet-stream")


def _queue_status(service: Service, run_id: str) -> Document:
    if run_id in (pending := service.queue.pending):
        return {"run_id": run_id, "status": "pending", "position": list(pending).index(run_id) + 1}
    outcome = service.queue_store.outcome(run_id)
    return {"run_id": run_id, "status": outcome["status"] if outcome else "running", "position": None}


async def _from_history(service: Service, report: Document) -> AsyncIterator[bytes]:
    """Yield the events of a run that this server did not follow: the lines in the ledger, and the outcome."""
    run_id = report["run_id"]
    while True:
        yield b"".join(framed({"type": "log"} | line) for line in report["logs"]) or b": alive\n\n"
        if report["status"] not in ("pending", "running"):
            break
        await asyncio.sleep(_POLL_SECONDS)
        if service.queue.draining:
            return
        try:
            report = await execute_with_queue(service, Logs(run_id=run_id, after=report["next"]))
        except BarcaError:
            return
    outcome = service.queue_store.outcome(run_id) or {"run_id": run_id, "status": report["status"]}
    yield framed(run_finished(run_id, outcome))
