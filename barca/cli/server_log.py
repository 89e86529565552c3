"""The log of `barca serve`: text on stderr, or with BARCA_LOG=json one JSON object per line on stdout."""

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from barca.cli.console import Console
from barca.cli.progress import Progress
from barca.commands.report import Document
from barca.errors import InfraError, UsageError
from barca.settings.config import Settings
from barca.text.formats import precise

if TYPE_CHECKING:
    from barca.server.queue import QueueEntry

_LEVELS = {"success": "info", "skipped": "warning", "cancelled": "warning"}


class ServerLog:
    def __init__(self, console: Console, settings: Settings) -> None:
        form = settings.environ.get("BARCA_LOG") or "text"
        if form not in ("text", "json"):
            raise UsageError(f"invalid BARCA_LOG={form!r}", "Make it json or text, or unset it.")
        self._console, self._progress = console, Progress(console)
        self._json, self._traced = form == "json", settings.telemetry is not None

    def say(self, text: str) -> None:
        self._write({"type": "line", "line": f"[barca] {text}"}, None)

    def show(self, entry: "QueueEntry", event: Document) -> None:
        request = entry.run.command.request
        if event["type"] == "run_finished":
            outcome = event["outcome"]
            cause = f": {outcome['envelope']['error']}" if "envelope" in outcome else ""
            what = ",".join(request.targets) or entry.run.attempt.schedule_id or "all"
            line = f"[barca] run {entry.run_id} ({request.command} {what}): {outcome['status']}{cause}"
            level = _LEVELS.get(outcome["status"], "error")
            event = {"type": "line", "line": line, "level": level, "node_id": outcome.get("failed_node")}
            self._write(event, entry.run_id)
        elif event["type"] in ("log", "bar") or event.get("when") == "always":
            self._write(event, entry.run_id)

    def _write(self, event: Document, run_id: str | None) -> None:
        if not self._json:
            self._progress.show(event)
            self._console.flush()
            return
        about = {"run_id": run_id, "node": event.get("node_id"), "stream": event.get("stream")}
        if run_id and self._traced:
            from barca.telemetry.datadog import trace_id

            about["dd.trace_id"] = str(trace_id(run_id))
        lines = event["lines"] if event["type"] == "log" else [event["line"].removeprefix("[barca] ")]
        is_warning = event["type"] == "line" and lines[0].startswith("warning: ")
        first = {"ts": precise(time.time()), "level": event.get("level", "warning" if is_warning else "info")}
        last = {name: value for name, value in about.items() if value}
        with suppress(InfraError):  # a log that cannot be written is no reason to stop serving
            objects = (first | {"msg": line} | last for line in lines)
            self._console.result("\n".join(json.dumps(each, separators=(",", ":")) for each in objects))
