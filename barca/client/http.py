"""HTTP requests to a `barca serve`."""

import http.client
import json
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib import request as urllib
from urllib.error import URLError
from urllib.parse import urlsplit

import msgspec

from barca.errors import InfraError, NotFound, UsageError, rebuilt
from barca.settings.config import Settings
from barca.settings.server import ENV_HEADER, FLAG, TOKEN_FILE

T = TypeVar("T")
Document = dict[str, Any]
_TIMEOUT_SECONDS = 120
"""How long the server may stay silent. An event stream speaks more often than this."""
RETRY_SECONDS = 0.25
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Unreachable(InfraError):
    """The server did not answer, or a proxy answered for it. It may be restarting."""


class NotSent(Unreachable):
    """The request could not be sent, so the server has certainly not acted on it."""


class Server:
    """The configured server. An error that it answers with is raised as it would be here."""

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
            with self._translate_errors():
                context = ssl.create_default_context(cafile=next(files), capath=next(files))
            self._opener.add_handler(urllib.HTTPSHandler(context=context))
        else:
            self._opener.add_handler(urllib.HTTPHandler())

    def announce(self, note: Callable[[str], None]) -> None:
        """Tell the user which server this is, unless they have just typed its URL."""
        if self.address.source != FLAG:
            note(f"server {self.url} ({self.address.source})")

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
        timeout: float = _TIMEOUT_SECONDS,
    ) -> Iterator[http.client.HTTPResponse]:
        """Send a request, and yield its response to be read as a stream."""
        headers = self._headers | {"Content-Type": "application/json"} | (headers or {})
        request = urllib.Request(self.url + path, body, headers, method=method)
        with self._translate_errors(), self._opener.open(request, timeout=timeout) as response:
            if response.status >= 300:
                raise self._error_for(response.status, response.read())
            yield response

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: dict[str, str] | None = None,
        timeout: float = _TIMEOUT_SECONDS,
    ) -> Any:
        """Send `body` as JSON, and return the response's JSON."""
        data = None if body is None else json.dumps(msgspec.to_builtins(body)).encode()
        with self.open(method, path, data, headers, timeout) as response:
            try:
                return json.load(response)
            except ValueError:
                raise self._not_barca(f"{method} {path.partition('?')[0]} gave no JSON") from None

    def report(self, method: str, path: str, body: object, note: Callable[[str], None]) -> Document:
        """Request a command's report from a `path` with `notes=true`, and pass its notes to `note`."""
        report = self.request(method, path, body)
        if not (isinstance(report, dict) and "notes" in report):
            raise self._not_barca("its answer is not a command's report")
        for text in report.pop("notes"):
            note(text)
        return report

    def post_typed(self, path: str, body: object, kind: type[T]) -> T:
        """Post `body` and decode the response as `kind`. For many records, this is faster than `request`."""
        try:
            with self.open("POST", path, msgspec.json.encode(body)) as response:
                return msgspec.json.decode(response.read(), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, NotFound) as error:
            raise self._not_barca(f"POST {path}: {getattr(error, 'message', error)}") from None

    def until_reachable(self, attempt: Callable[[], T], note: Callable[[str], None]) -> T:
        """Repeat `attempt` until the server is back, for as long as BARCA_SERVER_RECONNECT allows."""
        seconds, deadline = self.address.reconnect_seconds, None
        while True:
            try:
                return attempt()
            except Unreachable:
                if deadline is None and seconds:
                    note(f"lost the server {self.url}; waiting up to {seconds:g}s for it to come back")
                deadline = deadline or time.monotonic() + seconds
                if time.monotonic() >= deadline:
                    raise
            time.sleep(RETRY_SECONDS)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, OverflowError, http.client.HTTPException) as error:
            # urllib raises URLError for a failure to connect or to send, and not for one to receive.
            kind = NotSent if isinstance(error, URLError) else Unreachable
            raise self._unreachable(str(getattr(error, "reason", None) or error), kind) from None

    def _unreachable(self, cause: str, kind: type[Unreachable] = Unreachable) -> Unreachable:
        fix = "" if self.address.source == FLAG else " To work without it, pass --local."
        return kind(
            f"cannot reach the server {self.url}: {cause}", f"Check that `barca serve` is up there.{fix}"
        )

    def _not_barca(self, cause: str) -> InfraError:
        return InfraError(
            f"{self.url} does not answer as this Barca's server would: {cause}",
            "Check the URL, its scheme and path prefix too, and that both sides have the same version.",
        )

    def _error_for(self, status: int, body: bytes) -> Exception:
        with suppress(ValueError, KeyError, TypeError):
            error = rebuilt(json.loads(body), {404: "NotFound", 409: "Conflict"}.get(status, ""))
            if status == 401:
                error.message = f"{self.url}: {error.message}"
            return error
        return (self._unreachable if status in (502, 503, 504) else self._not_barca)(f"HTTP {status}")


def _token(settings: Settings, is_this_machine: bool) -> str:
    """Return the bearer token. The one in the project's folder is never sent to another machine."""
    token = settings.environ.get("BARCA_TOKEN", "").strip()
    if not token and is_this_machine:
        with suppress(OSError, ValueError):
            token = Path(settings.root, TOKEN_FILE).read_text().strip()
    return checked_token(token)


def checked_token(token: str) -> str:
    if not (token.isascii() and token.isprintable()):
        raise UsageError("BARCA_TOKEN has characters that a header cannot carry", "Use printable ASCII.")
    return token
