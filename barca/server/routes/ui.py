"""The web UI: its files, which need no token, and the routes that only it needs."""

from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from barca.commands.node_results import ListResults
from barca.commands.timeline import Timeline
from barca.commands.web_ui import Grid, Preview
from barca.errors import NotFound
from barca.server.queued_history import execute_with_queue
from barca.server.routes.shared import Json, Served
from barca.server.status_cache import StatusCache

router = APIRouter(tags=["web UI"])
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Referrer-Policy": "no-referrer",
}


async def _status_cache(request: Request) -> StatusCache:
    status_cache: StatusCache = request.app.state.status_cache
    return status_cache


CachedStatus = Annotated[StatusCache, Depends(_status_cache)]
NodeId = Annotated[str, Query(alias="id")]
"""The id is a query parameter, since proxies differ over a slash that is escaped in a path."""


@router.get("/", include_in_schema=False)
async def page(request: Request) -> Response:
    return await page_file(request, "index.html")


@router.get("/ui/{name:path}", include_in_schema=False)
async def page_file(request: Request, name: str) -> Response:
    if name not in _files():
        raise NotFound("the web UI has no such file", "Load the page again.")
    return _conditional_response(request, *_files()[name], _MEDIA_TYPES[Path(name).suffix], _PAGE_HEADERS)


@router.get("/state")
async def state(request: Request, status_cache: CachedStatus) -> Response:
    """Each node's state as it was last computed, and the progress of the running runs."""
    return _conditional_response(request, *await status_cache.state(), Json.media_type, {})


@router.get("/node")
async def node(status_cache: CachedStatus, node_id: NodeId) -> Json:
    """One node's entry of `barca status`, with its checks and its failure."""
    return Json(await status_cache.node(node_id))


@router.get("/node/sample")
async def sample(
    service: Served, node_id: NodeId, key: str = "", rows: Annotated[int, Query(ge=1, le=1000)] = 20
) -> Json:
    """The schema and first rows of a node's result, or of one key's."""
    return Json(
        await service.runners.execute_json(
            Preview(files=service.options.files, node=node_id, key=key, rows=rows)
        )
    )


@router.get("/node/results")
async def results(service: Served, node_id: NodeId, key: str = "") -> Json:
    """The results of a node or of one key that the cache can serve, newest first, each with its numbers."""
    return Json(await service.runners.execute_json(ListResults(node=node_id, key=key)))


@router.get("/node/partitions")
async def partitions(service: Served, node_id: NodeId, known: str = "") -> Json:
    """The state of every key. Pass an answer's `digest` as `known`, and the same keys are not sent again."""
    return Json(
        await service.runners.execute_json(Grid(files=service.options.files, node=node_id, known_keys=known))
    )


@router.get("/runs/{run_id}/timeline")
async def timeline(service: Served, run_id: str) -> Json:
    """When each node of a run was running, and its failures."""
    return Json(await execute_with_queue(service, Timeline(run_id=run_id)))


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Return the UI's files, each with its ETag. A request only picks from these, and never names a path."""
    folder = Path(__file__).parent.with_name("ui")
    found = {path: path.read_bytes() for path in folder.rglob("*") if path.suffix in _MEDIA_TYPES}
    return {
        path.relative_to(folder).as_posix(): (data, f'"{sha256(data).hexdigest()[:24]}"')
        for path, data in found.items()
    }


def _conditional_response(
    request: Request, body: bytes, etag: str, kind: str, headers: dict[str, str]
) -> Response:
    """Send the body, or 304 if the client already has it."""
    headers = headers | {"ETag": etag, "Cache-Control": "private, no-cache"}
    if etag in request.headers.get("if-none-match", ""):  # a proxy that compresses puts W/ before it
        return Response(status_code=304, headers=headers)
    return Response(body, media_type=kind, headers=headers)
