"""`--server` on `get` and `run`: starting the run there, and following it to its end."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from barca.client.http import RETRY_SECONDS, Hear, Server, Unreachable, note
from barca.client.resume_token import ResumeToken
from barca.commands.reports.wording import Document
from barca.commands.run import RunCommand
from barca.daemon.rpc import READ_BYTES
from barca.errors import BarcaError, InfraError, UsageError, rebuilt
from barca.settings.server import KEY_HEADER


def run_on_server(
    server: Server,
    update: RunCommand,
    bookmark: ResumeToken,
    hear: Hear,
    flush: Callable[[], None],
    agent: bool,
) -> Document:
    """The first Ctrl-C cancels the run and waits for it to stop. The second only stops waiting."""
    request = update.request
    if update.output.links:
        raise UsageError("-o url cannot go with --server", "Leave one of them out.")
    if request.dry_run:
        return server.ask(update, hear)
    body = update.to_request(agent)
    follower = _Follower(server, bookmark, hear, flush)
    try:
        if not bookmark.run_id:
            follower.start(body)
        return follower.follow()
    except KeyboardInterrupt:
        if not bookmark.run_id:
            raise
        with suppress(UsageError):  # it has just ended
            server.request("DELETE", f"/runs/{bookmark.run_id}")
        return follower.follow()


class _Follower:
    def __init__(self, server: Server, bookmark: ResumeToken, hear: Hear, flush: Callable[[], None]) -> None:
        self._server, self._bookmark, self._hear, self._flush = server, bookmark, hear, flush

    def start(self, body: object) -> None:
        """A server that is down is an error at once. One that may have the run is waited for."""
        bookmark, ask = self._bookmark, partial(self._ask_for, body)
        if not bookmark.is_taken_over:
            health = self._server.request("GET", "/health")  # while Ctrl-C can still end the wait for it
            bookmark.key_is_heeded = isinstance(health, dict) and "idempotency_keys" in health
            bookmark.save()
        elif not bookmark.key_is_heeded:
            raise InfraError(
                f"the engine was lost as it asked {self._server.url}, which may have accepted the run",
                "See `barca queue --server` and `barca history --server`.",
            )
        try:
            accepted = self._server.patiently(ask, self._say) if bookmark.key_is_heeded else ask()
        except Unreachable as error:
            raise InfraError(
                f"{error.message}, which may have accepted the run",
                "Once it is back, see `barca queue --server` and `barca history --server`.",
            ) from None
        if position := accepted["position"]:
            self._say(note(f"run {accepted['run_id']} is number {position} in the server's queue"))

    def follow(self) -> Document:
        run_id = self._bookmark.run_id
        if self._bookmark.ended:  # so stdout may have the start of its report already
            raise InfraError(
                f"the engine was lost as it showed the end of run {run_id}",
                f"See `barca history {run_id} --server`.",
            )
        while (outcome := self._read()) is None:
            time.sleep(RETRY_SECONDS)  # a proxy may break the stream and nothing else
            try:
                self._server.patiently(lambda: self._server.request("GET", "/queue"), self._say)
            except Unreachable as error:
                raise InfraError(
                    f"{error.message}, which has run {run_id}",
                    f"The run is not lost. See how it ends with `barca history {run_id} --server`.",
                ) from None
        self._bookmark.ended = True
        self._bookmark.save()
        if envelope := outcome.pop("envelope", None):
            failure: BarcaError = rebuilt(envelope)
            failure.report = outcome if "steps" in outcome else None
            raise failure
        if "steps" not in outcome:
            raise InfraError(
                f"run {run_id} ended as {outcome['status']}, and the server no longer has its report",
                f"See `barca history {run_id} --server`.",
            )
        return outcome

    def _ask_for(self, body: object) -> Document:
        """Ctrl-C has to wait, or it could leave a run on the server whose id nobody has."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            accepted: Document = self._server.request("POST", "/runs", body, {KEY_HEADER: self._bookmark.key})
            self._bookmark.run_id = accepted["run_id"]
            self._bookmark.save()
            return accepted
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _say(self, event: Document) -> None:
        self._hear(event)
        self._flush()

    def _read(self) -> Document | None:
        """None if the stream broke before the run's outcome. Events that come together are shown together."""
        bookmark, outcome, unread = self._bookmark, None, bytearray()
        path = f"/runs/{bookmark.run_id}/events?after={bookmark.last_event}"
        with suppress(Unreachable), self._server.open("GET", path) as stream:
            while not outcome and (data := stream.read1(READ_BYTES)):
                unread += data
                if b"\n" in data:
                    whole, _, unread = unread.rpartition(b"\n\n")
                    outcome = self._show(whole)
                    self._flush()
                    bookmark.save()
        return outcome

    def _show(self, events: bytearray) -> Document | None:
        for line in events.split(b"\n"):
            if line.startswith(b"id: "):
                self._bookmark.last_event = line[4:].decode()
            elif line.startswith(b"data: "):
                event = json.loads(line[6:])
                if event["type"] == "run_finished":
                    return dict(event["outcome"])
                self._hear(event | {"lines": [event["line"]]} if event["type"] == "log" else event)
        return None
