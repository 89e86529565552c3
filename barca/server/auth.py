"""Authentication by bearer token.

There is no cookie, so a browser sends nothing by itself, and another site cannot make it act.
"""

import hmac
import os
import secrets
import time
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from barca.client.http import checked_token
from barca.errors import UsageError
from barca.server.http_errors import HttpError
from barca.server.routes.shared import error_response
from barca.settings.config import Settings
from barca.settings.server import ENV_HEADER, TOKEN_FILE

LINK_SECONDS = 600
_LINK_PREFIX = "link."
_OPEN = ("/health", "/metrics", "/")
_PAGE_FILES = "/ui/"
"""The web UI's own files, which hold nothing of the project."""


class Tokens:
    """The server's token, and the one in the link to the web UI that it logs.

    A token that the user chose stays out of the log. The link then has its own, which works only from this
    machine and expires unless it is used.
    """

    def __init__(self, settings: Settings) -> None:
        given = checked_token(settings.environ.get("BARCA_TOKEN", "").strip())
        self._file = None if given else Path(settings.root, TOKEN_FILE)
        self._token = _project_token(self._file, secrets.token_urlsafe(32)) if self._file else given
        self.for_link = _LINK_PREFIX + secrets.token_urlsafe(32) if given else self._token
        self._link_until = time.monotonic() + LINK_SECONDS

    def restore(self) -> None:
        if self._file:
            _project_token(self._file, self._token)

    def admit(self, authorization: str, from_here: bool) -> bool:
        """Return whether an `Authorization` header has a valid token."""
        scheme, _, sent = authorization.partition(" ")
        offered = sent.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        link_works = from_here and time.monotonic() < self._link_until
        if link_works and hmac.compare_digest(offered, self.for_link.encode()):
            self._link_until = float("inf")
            return True
        return hmac.compare_digest(offered, self._token.encode())


class AuthMiddleware:
    """Checks the token before any route, so new routes are closed and no stranger's body is read."""

    def __init__(self, app: ASGIApp, tokens: Tokens, env: str) -> None:
        self._app, self._tokens, self._env = app, tokens, env

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        admitted = self._tokens.admit(headers.get("authorization", ""), _is_from_here(scope))
        scope.setdefault("state", {})["admitted"] = admitted
        app = self._app
        if not (admitted or path in _OPEN or path.startswith(_PAGE_FILES)):
            app = error_response(_refusal(headers.get("authorization", "")))
            app.headers["WWW-Authenticate"] = "Bearer"
        elif admitted and headers.get(ENV_HEADER, self._env) != self._env:
            cause = f"the server's environment is {self._env}, not {headers[ENV_HEADER]}"
            app = error_response(
                UsageError(cause, f"Pass --env {self._env}, or use that environment's server.")
            )
        await app(scope, receive, send)


def _refusal(authorization: str) -> HttpError:
    if authorization.startswith(f"Bearer {_LINK_PREFIX}"):
        return HttpError(
            401,
            "this sign-in link is no longer valid",
            "A link works until its server restarts, only on the server's machine, and if it is first used "
            f"within {LINK_SECONDS // 60} minutes. Open the newest one, or give the server's BARCA_TOKEN.",
        )
    fix = f"Set BARCA_TOKEN to the server's, which is in its {TOKEN_FILE} unless it was given one."
    return HttpError(401, "the bearer token is missing or wrong", fix)


def _is_from_here(scope: Scope) -> bool:
    """Return whether the client is on this machine.

    Behind a local proxy, `X-Forwarded-For` names the client.
    """
    client, server = scope["client"], scope["server"]
    return bool(client and server and client[0] == server[0])


def _project_token(path: Path, new: str) -> str:
    """Return the token in the file, after writing `new` to one that is missing or that others could read."""
    if not (path.is_file() and path.stat().st_mode & 0o077 == 0 and path.read_bytes().strip()):
        path.unlink(missing_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f"{new}\n")
    return checked_token(path.read_text(errors="replace").strip())
