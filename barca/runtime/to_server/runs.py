"""`--server` on `get` and `run`: starting the run there, and following it to its end."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from barca.errors import BarcaError, InfraError, UsageError, rebuilt
from barca.runtime.questions.updating import Update
from barca.runtime.reports.wording import Document
from barca.runtime.to_server.client import RETRY_SECONDS, Hear, Server, Unreachable, note


def run_on_server(
    server: Server, update: Update, hear: Hear, flush: Callable[[], None], agent: bool
) -> Document:
    """The first Ctrl-C cancels the run and waits for it to stop. The second only stops waiting."""
    request = update.request
    if update.wanted.links:
        raise UsageError("-o url cannot go with --server", "Leave one of them out.")
    if request.dry_run:
        return server.ask(update, hear)
    body = {
        "command": request.command,
        "targets": request.targets,
        "files": update.files,
        "refresh": request.refresh,
        "refresh_all": request.refresh_all,
        "cascade": request.cascade,
        "partition": request.selection,
        "batch": request.batch,
        "values": update.wanted.values,
        "agent": agent,
    }

    def hear_at_once(event: Document) -> None:
        hear(event)
        flush()

    server.request("GET", "/health")  # while Ctrl-C can still end the wait for a server that is silent
    follower = None
    try:
        # Or Ctrl-C could leave a run on the server whose id nobody has.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            accepted = server.request("POST", "/runs", body)
            follower = _Follower(server, accepted["run_id"], hear_at_once)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        if accepted["status"] == "pending":
            hear_at_once(
                note(f"run {follower.run_id} is number {accepted['position']} in the server's queue")
            )
        return follower.follow()
    except KeyboardInterrupt:
        if follower is None:
            raise
        with suppress(UsageError):  # it has just ended
            server.request("DELETE", f"/runs/{follower.run_id}")
        return follower.follow()


class _Follower:
    def __init__(self, server: Server, run_id: str, hear: Hear) -> None:
        self._server, self.run_id, self._hear = server, run_id, hear
        self._path = f"/runs/{run_id}"
        self._last = ""

    def follow(self) -> Document:
        while (outcome := self._read()) is None:
            time.sleep(RETRY_SECONDS)  # a proxy may break the stream and nothing else
            try:
                self._server.patiently(lambda: self._server.request("GET", "/queue"), self._hear)
            except Unreachable as error:
                raise InfraError(
                    f"{error.message}, which has run {self.run_id}",
                    f"The run is not lost. See how it ends with `barca history {self.run_id} --server`.",
                ) from None
        if envelope := outcome.pop("envelope", None):
            failure: BarcaError = rebuilt(envelope)
            failure.report = outcome if "steps" in outcome else None
            raise failure
        if "steps" not in outcome:
            raise InfraError(
                f"run {self.run_id} ended as {outcome['status']}, and the server no longer has its report",
                f"See `barca history {self.run_id} --server`.",
            )
        return outcome

    def _read(self) -> Document | None:
        """None if the stream broke before the run's outcome."""
        with (
            suppress(Unreachable),
            self._server.open("GET", f"{self._path}/events?after={self._last}") as stream,
        ):
            place = self._last
            for line in stream:
                if line.startswith(b"id: "):
                    place = line[4:].strip().decode()
                elif line.startswith(b"data: ") and line.endswith(b"\n"):
                    event = json.loads(line[6:])
                    if event["type"] == "run_finished":
                        return dict(event["outcome"])
                    self._last = place
                    self._hear(event | {"lines": [event["line"]]} if event["type"] == "log" else event)
        return None
