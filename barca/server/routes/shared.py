"""What every route uses: the service, bodies in, and JSON out."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Query, Request, Response

from barca.errors import BarcaError, UsageError
from barca.server.refusals import Refusal, status_of
from barca.server.service import Service

T = TypeVar("T")
MAX_BODY_BYTES = 1 << 20


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
Limit = Annotated[int | None, Query(ge=0, le=10**9)]
Everything = Annotated[bool, Query(alias="all")]


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def refusal(error: BarcaError) -> Json:
    return Json(error.envelope(), status_of(error))


async def body_of(request: Request, most: int = MAX_BODY_BYTES) -> bytes:
    """Starlette has such a limit too, but its refusal is plain text."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise Refusal(413, f"the request's body is over {most >> 20} MiB", "Send less at a time.")
    return bytes(body)


async def body_as(request: Request, kind: type[T], most: int = MAX_BODY_BYTES) -> T:
    """Whatever its content type says, since `curl -d` says a form."""
    try:
        return msgspec.json.decode(await body_of(request, most), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(
            f"the request's body is not valid: {error}", "Send JSON of the form that /openapi.json gives."
        ) from None


def takes(kind: type) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its body with `body_as`."""
    schema = msgspec.json.schema_components([kind])[1][kind.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def listed(text: str) -> list[str]:
    """A query parameter of names with commas between them."""
    return [name.strip() for name in text.split(",") if name.strip()]
