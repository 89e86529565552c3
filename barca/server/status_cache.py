"""A cache of the project's status, for the web UI.

Computing the status takes a runner anything from milliseconds to seconds, so no request waits for it. The
last report is kept, and refreshed only while requests keep coming and a file has changed: the ledger, a
source, or something that a step read. The progress files of running runs are added to it, for the nodes
that are under way and those that have ended since the report was made.
"""

import asyncio
import os
import time
from contextlib import suppress
from hashlib import sha256

from msgspec import Raw, json, to_builtins

from barca.commands.report import Document
from barca.commands.web_ui import NO_NODES, Overview
from barca.errors import BarcaError, NotFound
from barca.planner.declarations.discovery import find_files
from barca.planner.observed import FILE, Fingerprints
from barca.runtime import progress_file
from barca.server.service import Service

_IDLE_SECONDS = 3
_CHECK_SECONDS = 0.25
_RETRY_SECONDS = 10
_MAX_AGE_SECONDS = 60
"""Keys that follow the calendar, and installed packages, change no file that is watched."""
_PAUSE_FACTOR = 5
"""A check, or a refresh during a run, is followed by a pause this many times as long as it took."""
_FIRST_WAIT_SECONDS = 0.025
"""How long the first request after an idle time waits, which is enough to refresh a small project."""


class StatusCache:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        self._folder = progress_file.folder_of(service.settings)
        self._report: Document = to_builtins(NO_NODES)
        self._nodes = Raw(b"[]")
        self._by_id: dict[str, Document] = {}
        self._error: Document | None = None
        self._version = ""
        self._runs: dict[str, Document] = {}
        self._reported: dict[str, dict[str, Document]] = {}  # by run, its ended nodes as the report has them
        self._file_states: object = None  # from before the last refresh began
        self._requested_at = self._stale_at = self._paused_until = 0.0
        self._refresher: asyncio.Task[None] | None = None
        self._checked = asyncio.Event()

    async def state(self) -> tuple[bytes, str]:
        """Return the body of `GET /state`, and its ETag."""
        await self._on_request()
        self._read_progress()
        service = self._service
        service.queue.refresh()
        body = json.encode(
            {
                "version": self._version,
                "project": os.fsencode(os.path.basename(self._settings.root)).decode(errors="replace"),
                "env": self._settings.env,
                "read_only": service.options.read_only,
                "started_at": service.started_at,
                "queue_paused": service.queue.paused_at is not None,
                "error": self._error,
                "load_errors": self._report["load_errors"],
                "nodes": self._nodes,
                "groups": self._report["groups"],
                "live": [run | {"nodes": self._live_nodes(run)} for run in self._runs.values()],
            }
        )
        return body, f'"{sha256(body).hexdigest()[:24]}"'

    async def node(self, node_id: str) -> Document:
        await self._on_request()
        if node_id not in self._report["details"]:
            raise NotFound(f"there is no node {node_id!r}", "Give an id from GET /state.")
        return dict(self._report["details"][node_id])

    def _live_nodes(self, run: Document) -> dict[str, Document]:
        """Return the progress and the state of each node of which a run knows more than the report."""
        reported = self._reported.get(run["run_id"], {})
        return {
            node_id: progress | {"state": live_state(self._by_id.get(node_id), progress)}
            for node_id, progress in run["nodes"].items()
            if progress != reported.get(node_id)
        }

    async def _on_request(self) -> None:
        """Start the refresher if it is idle. Only the very first request waits for a whole refresh."""
        self._requested_at = time.monotonic()
        if not self._refresher or self._refresher.done():
            self._checked.clear()
            self._refresher = asyncio.create_task(self._keep_fresh())
        elif self._version:
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._checked.wait(), _FIRST_WAIT_SECONDS if self._version else None)

    async def _keep_fresh(self) -> None:
        try:
            while True:
                began = time.monotonic()
                files = await asyncio.to_thread(self._read_file_states)
                pause = max(_CHECK_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began))
                running = self._read_progress()
                ended_nodes = {run_id: _ended_nodes(self._runs[run_id]) for run_id in running}
                states = files, ended_nodes, len(self._runs)
                changed = states != self._file_states or began > self._stale_at
                if changed and (not running or len(running) < len(self._runs) or began > self._paused_until):
                    self._file_states = files, ended_nodes, len(running)
                    await self._refresh(ended=self._runs.keys() - running)
                    self._reported = ended_nodes  # a run commits before it writes its progress
                self._checked.set()
                await asyncio.sleep(pause)
                if time.monotonic() > self._requested_at + _IDLE_SECONDS:
                    return
        finally:
            self._checked.set()

    async def _refresh(self, ended: set[str]) -> None:
        """Fetch a new report. After an error the last nodes stay, so that a typo does not blank the page."""
        began, good_for = time.monotonic(), _MAX_AGE_SECONDS
        try:
            self._report = await self._service.runners.execute_json(
                Overview(files=self._service.options.files)
            )
            self._nodes, self._error = Raw(json.encode(self._report["nodes"])), None
            self._by_id = {node["id"]: node for node in self._report["nodes"]}
        except BarcaError as error:
            self._error, good_for = error.envelope(), _RETRY_SECONDS
        for run_id in ended:
            self._runs.pop(run_id, None)
        now = time.monotonic()
        self._version = os.urandom(6).hex()
        self._stale_at, self._paused_until = now + good_for, now + _PAUSE_FACTOR * (now - began)

    def _read_progress(self) -> set[str]:
        """Return the ids of the running runs.

        One that has ended is listed until the nodes show its results.
        """
        found = progress_file.read_progress_files(self._folder)
        for run_id, run in self._runs.items():
            run["ended"] = run_id not in found
        self._runs |= {run_id: run | {"ended": False} for run_id, run in found.items() if run}
        return self._runs.keys() & found

    def _read_file_states(self) -> object:
        settings, sources = self._settings, []
        with suppress(OSError):  # on a disk that is read-only, no run can be running
            os.mkdir(self._folder)
        with suppress(BarcaError, OSError):
            files = [os.path.join(settings.root, file) for file in self._service.options.files]
            sources = list(find_files(settings, files))
        own = ["barca.toml", f"{settings.state_folder}/ledger/data.mdb"]
        items = {*((FILE, name) for name in (*own, *sources)), *map(tuple, self._report["watched"])}
        fingerprints = Fingerprints(settings.root, settings.environ, lambda _: None)
        return {item: fingerprints.state(*item) for item in items}


def _ended_nodes(run: Document) -> dict[str, Document]:
    """Return the progress of the nodes that a run is neither running nor about to run."""
    nodes = run["nodes"].items()
    return {name: each for name, each in nodes if live_state(None, each) not in ("running", "waiting")}


def live_state(node: Document | None, progress: Document) -> str | None:
    """Return a node's state from a run's progress, or None if the run does not decide it."""
    unfinished = progress["done"] + progress["failed"] < progress["total"]
    if progress["running"] or (unfinished and progress["started"] and not progress["blocked"]):
        return "running"
    if progress["failed"]:
        return "failed"
    if unfinished:
        return "blocked" if progress["blocked"] else "waiting"
    if progress["not_ready"]:
        return "not_ready"
    if progress["check_failed"]:
        return "check_failed"
    if not node or (node["partitioned"] and progress["total"] != (node["keys"] or {}).get("total")):
        return None  # the run may cover only some keys
    return "cached" if node["kind"] == "asset" else "always_runs"
