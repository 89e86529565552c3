"""What the routes share: the service, parsing queries and bodies, and JSON responses."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response

from barca.commands.base import Command, ProjectCommand
from barca.commands.remote import ROUTES
from barca.commands.report import Document
from barca.errors import BarcaError, UsageError
from barca.planner.selection import Selection
from barca.server.http_errors import HttpError, status_of
from barca.server.queued_history import execute_with_queue
from barca.server.service import Service

T = TypeVar("T")
C = TypeVar("C", bound=Command[Any])
F = TypeVar("F", bound=Callable[..., Any])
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


def error_response(error: BarcaError) -> Json:
    return Json(error.envelope(), status_of(error))


async def body_of(request: Request, most: int = MAX_BODY_BYTES) -> bytes:
    """Read the body, up to a limit. Starlette has such a limit too, but its error is plain text."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise HttpError(413, f"the request's body is over {most >> 20} MiB", "Send less at a time.")
    return bytes(body)


async def body_as(request: Request, kind: type[T], most: int = MAX_BODY_BYTES) -> T:
    """Decode the body as JSON whatever its content type, since `curl -d` calls it a form."""
    try:
        return msgspec.json.decode(await body_of(request, most), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(
            f"the request's body is not valid: {error}", "Send JSON of the form that /openapi.json gives."
        ) from None


def takes(kind: type) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads its body with `body_as`."""
    schema = msgspec.json.schema_components([kind])[1][kind.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def listed(text: str) -> list[str]:
    """Split a query parameter that has names with commas between them."""
    return [name.strip() for name in text.split(",") if name.strip()]


def command_route(router: APIRouter, kind: type[Command[Any]]) -> Callable[[F], F]:
    """Register a command's GET route, at the path where the client looks for it."""
    return router.get(ROUTES[kind].replace("}", ":path}"), openapi_extra=parameters_of(kind))


def parameters_of(kind: type[Command[Any]]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that uses `parse_query`. A route declares `limit` itself."""
    parameters = []
    for field in msgspec.structs.fields(kind):
        name = field.encode_name
        schema = (
            {"type": "string"} if field.type in (list[str], Selection) else msgspec.json.schema(field.type)
        )
        place = "path" if f"{{{name}}}" in ROUTES.get(kind, "") else "query"
        if name != "limit":
            parameters.append({"name": name, "in": place, "required": field.required, "schema": schema})
    return {"parameters": parameters}


def parse_query(request: Request, kind: type[C], **replaced: object) -> C:
    """Build a command from the URL's parameters. A list is comma-separated, or a JSON array."""
    given: dict[str, Any] = {**request.query_params, **request.path_params, **replaced}
    for field in msgspec.structs.fields(kind):
        if field.type == list[str] and given.get(field.encode_name, "").startswith('["'):
            with suppress(ValueError, RecursionError):
                given[field.encode_name] = json.loads(given[field.encode_name])
    try:
        return kind.parse(given, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"invalid parameter: {error}", "See /openapi.json.") from None


async def report_of(service: Service, command: Command[Any], notes: bool = False) -> Document:
    """Execute a command that runs no step. With `notes`, add what it would print on stderr to its report."""
    if isinstance(command, ProjectCommand):
        command = msgspec.structs.replace(command, files=service.served_files(command.files))
    events: list[Document] = []
    report = await execute_with_queue(service, command, events.extend)
    if notes:
        report["notes"] = [each["line"].removeprefix("[barca] ") for each in events if each["type"] == "line"]
    return report
