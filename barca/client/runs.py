"""`get --server` and `run --server`: starting a run on the server, and following it to its end."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from barca.client.http import RETRY_SECONDS, Document, NotSent, Server, Unreachable
from barca.errors import BarcaError, InfraError, UsageError, rebuilt
from barca.settings.server import KEY_HEADER

_READ_BYTES = 1 << 16
_CANCEL_SECONDS = 5
"""How long Ctrl-C waits to learn the id of a run that the server has not acknowledged yet."""


class RunFollower:
    """Follows one run. `emit` is given its events, and `flush` is called when they should be shown."""

    def __init__(self, server: Server, emit: Callable[[Document], None], flush: Callable[[], None]) -> None:
        self._server, self._emit, self._flush = server, emit, flush
        self._run_id = self._last_event = ""

    def run(self, request: object, idempotency_key: str, is_retry: bool) -> Document:
        """Start the run and return its report. Ctrl-C cancels the run, and a second one only stops waiting.

        Sending the request again with the same `idempotency_key` starts no second run. `is_retry` says
        that a runner was lost while it followed this run, so the run's events are shown from the start.
        """
        headers = {KEY_HEADER: idempotency_key or os.urandom(16).hex()}
        submit = partial(self._server.request, "POST", "/runs", request, headers)
        try:
            if is_retry:
                self._note("the local engine was lost, so the run is shown again from its start")
            self._start(submit, is_retry)
            return self._follow()
        except KeyboardInterrupt:
            with suppress(BarcaError):
                self._run_id = self._run_id or submit(timeout=_CANCEL_SECONDS)["run_id"]
            if not self._run_id:
                self._note("the server may have accepted the run: see `barca queue --server`")
                raise
            with suppress(UsageError):  # it has just ended
                self._server.request("DELETE", f"/runs/{self._run_id}")
            return self._follow()

    def _start(self, submit: Callable[[], Document], is_retry: bool) -> None:
        """Queue the run. A server that is down is an error at once, unless it may already have the run."""
        try:
            accepted = submit()
        except Unreachable as first:
            if isinstance(first, NotSent) and not is_retry:
                raise
            try:
                accepted = self._server.until_reachable(submit, self._note)
            except Unreachable as error:
                raise InfraError(
                    f"{error.message}, which may have accepted the run",
                    "Once it is back, see `barca queue --server` and `barca history --server`.",
                ) from None
        self._run_id = accepted["run_id"]
        if position := accepted["position"]:
            self._note(f"run {self._run_id} is number {position} in the server's queue")

    def _follow(self) -> Document:
        run_id = self._run_id
        while (outcome := self._read_events()) is None:
            time.sleep(RETRY_SECONDS)  # a proxy may break the stream and nothing else
            try:
                self._server.until_reachable(lambda: self._server.request("GET", "/queue"), self._note)
            except Unreachable as error:
                raise InfraError(
                    f"{error.message}, which has run {run_id}",
                    f"The run is not lost. See how it ends with `barca history {run_id} --server`.",
                ) from None
        if envelope := outcome.pop("envelope", None):
            failure = rebuilt(envelope)
            failure.report = outcome if "steps" in outcome else None
            raise failure
        if "steps" not in outcome:
            raise InfraError(
                f"run {run_id} ended as {outcome['status']}, and the server no longer has its report",
                f"See `barca history {run_id} --server`.",
            )
        return outcome

    def _read_events(self) -> Document | None:
        """Show the run's server-sent events, and return its outcome, or None if the stream broke first."""
        outcome, unread = None, bytearray()
        path = f"/runs/{self._run_id}/events?after={self._last_event}"
        with suppress(Unreachable), self._server.open("GET", path) as stream:
            while not outcome and (data := stream.read1(_READ_BYTES)):
                unread += data
                if b"\n" in data:
                    complete, _, unread = unread.rpartition(b"\n\n")
                    outcome = self._show(complete)
                    self._flush()
        return outcome

    def _show(self, events: bytearray) -> Document | None:
        for line in events.split(b"\n"):
            if line.startswith(b"id: "):
                self._last_event = line[4:].decode()
            elif line.startswith(b"data: "):
                event = json.loads(line[6:])
                if event["type"] == "run_finished":
                    return dict(event["outcome"])
                self._emit(event | {"lines": [event["line"]]} if event["type"] == "log" else event)
        return None

    def _note(self, text: str) -> None:
        self._emit({"type": "line", "line": f"[barca] {text}", "when": "always"})
        self._flush()
