"""The ASGI application: the routes behind the token check, and every error as a JSON envelope."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from barca import __version__
from barca.errors import BarcaError, InfraError, UsageError
from barca.server.auth import AuthMiddleware, Tokens
from barca.server.http_errors import HttpError
from barca.server.metrics import Metrics
from barca.server.routes import control, ledger, reports, runs, schedule, ui
from barca.server.routes.shared import Json, error_response
from barca.server.service import Service
from barca.server.status_cache import StatusCache

_ROUTERS = [
    control.router,
    runs.router,
    schedule.router,
    reports.router,
    ledger.router,
    ui.router,
]
_ENVELOPE = {
    "type": "object",
    "properties": {
        "error": {"type": "string"},
        "code": {"type": "integer"},
        "kind": {"type": "string"},
        "remediation": {"type": "string"},
    },
}


def make_app(service: Service, tokens: Tokens) -> FastAPI:
    error = {"description": "An error", "content": {"application/json": {"schema": _ENVELOPE}}}
    app = FastAPI(
        title="Barca",
        version=__version__,
        servers=[{"url": "."}],  # so that it holds behind any path prefix
        docs_url=None,  # those pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=Json,
        responses={"4XX": error, "5XX": error},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service, app.state.metrics = service, Metrics(service)
    app.state.status_cache = StatusCache(service)
    for router in _ROUTERS:
        app.include_router(router)
    for kind in (BarcaError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(AuthMiddleware, tokens=tokens, env=service.settings.env)
    described = app.openapi

    def with_token() -> dict[str, Any]:
        schemes = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        schema = described()
        return schema | {"components": schema.get("components", {}) | schemes, "security": [{"token": []}]}

    app.openapi = with_token  # type: ignore[method-assign]
    described()  # which builds every route, or each would be built in its first request
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    see = "See /openapi.json."
    if isinstance(error, BarcaError):
        return error_response(error)
    if isinstance(error, HTTPException):
        cause = f"{request.method} {request.scope['path'][:200]}: {error.detail}"
        response = error_response(HttpError(error.status_code, cause, see))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        faults = (f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
        return error_response(UsageError(f"invalid parameter {'; '.join(faults)}", see))
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    return error_response(
        InfraError("the server failed unexpectedly", "Its log has the cause: please report it.")
    )
