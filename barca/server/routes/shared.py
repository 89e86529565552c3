"""What every route uses: the service, bodies in, and JSON out."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Query, Request, Response

from barca.errors import BarcaError, UsageError
from barca.server.refusals import status_of
from barca.server.service import Service

T = TypeVar("T")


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


async def body_as(request: Request, kind: type[T]) -> T:
    """Whatever its content type says, since `curl -d` says a form."""
    try:
        return msgspec.json.decode(await request.body(), type=kind)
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
