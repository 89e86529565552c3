"""Requests to a `barca serve`."""

import http.client
import json
import os
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib import request as urllib
from urllib.parse import urlsplit

import msgspec

from barca.client.resume_token import ResumeToken
from barca.commands.base import Command, ProjectCommand
from barca.commands.reports.wording import Document
from barca.commands.run import RunCommand
from barca.daemon.thin_client import BOOKMARK
from barca.errors import InfraError, NotFound, UsageError, rebuilt
from barca.settings.config import Settings
from barca.settings.server import ENV_HEADER, FLAG, TOKEN_FILE

T = TypeVar("T")
Hear = Callable[[Document], None]
_TIMEOUT_SECONDS = 120
"""Of silence. An event stream speaks more often than this."""
RETRY_SECONDS = 0.25
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Unreachable(InfraError):
    """The server did not answer, or a proxy answered for it. It may be restarting."""


class Server:
    def __init__(self, settings: Settings) -> None:
        assert settings.server
        self.address, self.url, self._settings = settings.server, settings.server.url, settings
        parts = urlsplit(self.url)
        self._headers = {ENV_HEADER: settings.env} if settings.env_is_named else {}
        if token := _token(settings, parts.hostname in _LOOPBACK):
            self._headers["Authorization"] = f"Bearer {token}"
        # No proxy and no redirect, so that the token goes only where the user said.
        self._opener = urllib.OpenerDirector()
        if parts.scheme == "https":
            files = (settings.environ.get(name) for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"))
            with self._explained():
                context = ssl.create_default_context(cafile=next(files), capath=next(files))
            self._opener.add_handler(urllib.HTTPSHandler(context=context))
        else:
            self._opener.add_handler(urllib.HTTPHandler())

    def announcement(self) -> str | None:
        """A URL that the user has just typed needs none."""
        return None if self.address.source == FLAG else f"server {self.url} ({self.address.source})"

    @contextmanager
    def open(
        self, method: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """An error that the server answers with is raised as it would be here."""
        headers = self._headers | {"Content-Type": "application/json"} | (headers or {})
        request = urllib.Request(self.url + path, body, headers, method=method)
        with self._explained(), self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            if response.status >= 300:
                raise self._refusal(response.status, response.read())
            yield response

    def request(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Any:
        data = None if body is None else json.dumps(msgspec.to_builtins(body)).encode()
        with self.open(method, path, data, headers) as response:
            try:
                return json.load(response)
            except ValueError:
                raise self._stranger(f"{method} {path} gave no JSON") from None

    def exchange(self, path: str, body: object, kind: type[T]) -> T:
        """For bodies of many records, which `request` would be slow over."""
        try:
            with self.open("POST", path, msgspec.json.encode(body)) as response:
                return msgspec.json.decode(response.read(), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, NotFound) as error:
            raise self._stranger(f"POST {path}: {getattr(error, 'message', error)}") from None

    def ask(self, question: Command[Any], hear: Hear) -> Document:
        answer = self.request("POST", f"/questions/{type(question).__name__}", question)
        if not (isinstance(answer, dict) and "report" in answer):
            raise self._stranger("its answer has no report")
        for event in answer["events"]:
            hear(event)
        report: Document = answer["report"]
        return report

    def patiently(self, attempt: Callable[[], T], hear: Hear) -> T:
        """Try until the server is back, for as long as BARCA_SERVER_RECONNECT allows."""
        seconds, deadline = self.address.reconnect_seconds, None
        while True:
            try:
                return attempt()
            except Unreachable:
                if deadline is None and seconds:
                    hear(note(f"lost the server {self.url}; waiting up to {seconds:g}s for it to come back"))
                deadline = deadline or time.monotonic() + seconds
                if time.monotonic() >= deadline:
                    raise
            time.sleep(RETRY_SECONDS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, OverflowError, http.client.HTTPException) as error:
            raise self._unreachable(str(getattr(error, "reason", None) or error)) from None

    def _unreachable(self, cause: str) -> Unreachable:
        fix = "" if self.address.source == FLAG else " To work without it, pass --local."
        return Unreachable(
            f"cannot reach the server {self.url}: {cause}", f"Check that `barca serve` is up there.{fix}"
        )

    def _stranger(self, cause: str) -> InfraError:
        return InfraError(
            f"{self.url} does not answer as this Barca's server would: {cause}",
            "Check the URL, its scheme and path prefix too, and that both sides have the same version.",
        )

    def _refusal(self, status: int, body: bytes) -> Exception:
        with suppress(ValueError, KeyError, TypeError):
            error = rebuilt(json.loads(body), {404: "NotFound", 409: "Conflict"}.get(status, ""))
            if status == 401:
                error.message = f"{self.url}: {error.message}"
            return error
        return (self._unreachable if status in (502, 503, 504) else self._stranger)(f"HTTP {status}")


def ask_server(
    settings: Settings, question: Command[Any], hear: Hear, flush: Callable[[], None], agent: bool = False
) -> Document:
    """`hear` is given the events of `narrating.py`. A `get` or `run` runs on the server."""
    server = Server(settings)
    if announcement := server.announcement():
        hear(note(announcement))
    if isinstance(question, ProjectCommand):
        question = msgspec.structs.replace(question, files=from_the_root(settings, question.files))
    if isinstance(question, RunCommand):
        from barca.client.runs import run_on_server

        bookmark = ResumeToken(settings.environ.get(BOOKMARK, ""))
        return run_on_server(server, question, bookmark, hear, flush, agent)
    return server.ask(question, hear)


def from_the_root(settings: Settings, files: Iterable[str]) -> list[str]:
    return [os.path.relpath(os.path.join(settings.cwd, file), settings.root) for file in files]


def note(text: str) -> Document:
    return {"type": "line", "line": f"[barca] {text}", "when": "always"}


def _token(settings: Settings, is_this_machine: bool) -> str:
    """The project's own token is never sent to another machine."""
    token = settings.environ.get("BARCA_TOKEN", "").strip()
    if not token and is_this_machine:
        with suppress(OSError, ValueError):
            token = Path(settings.root, TOKEN_FILE).read_text().strip()
    return checked_token(token)


def checked_token(token: str) -> str:
    if not (token.isascii() and token.isprintable()):
        raise UsageError("BARCA_TOKEN has characters that a header cannot carry", "Use printable ASCII.")
    return token
