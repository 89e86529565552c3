"""A result's own bytes, for a caller that loads it."""

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from barca.commands.maintenance import Fetch
from barca.server.routes.shared import Served

router = APIRouter(tags=["runs"])


@router.get("/artifact", response_class=Response, include_in_schema=False)
async def artifact(service: Served, node: str, path: str, key: str = "") -> Response:
    """Only a file that the ledger has for this node and key."""
    await service.ask(Fetch(nodes=[node], key=key, path=path))
    return FileResponse(f"{service.settings.root}/{path}", media_type="application/octet-stream")
