"""The project's state, kept ready for the web UI.

Working it out takes a runner anything from milliseconds to seconds, so no request waits for that.
The last answer is kept, and asked for again only while someone is looking and a file has changed:
the ledger, a source, or something that a step read. Runs' beacons are laid over it.
"""

import asyncio
import os
import time
from contextlib import suppress
from hashlib import sha256

from msgspec import Raw, json, to_builtins

from barca.commands.reports.wording import Document
from barca.commands.web_ui import NO_NODES, Overview
from barca.errors import BarcaError, NotFound
from barca.planner.declarations.discovery import find_files
from barca.planner.observed import FILE, Fingerprints
from barca.runtime import progress_file
from barca.server.service import Service

_LOOKING_SECONDS = 3
_CHECK_SECONDS = 0.25
_RETRY_SECONDS = 10
_OLDEST_SECONDS = 60
"""Keys that follow the calendar, and installed packages, change no file that is watched."""
_REST = 5
"""Checking, and refreshing during a run, rest this many times their own cost."""
_WAKING_SECONDS = 0.025
"""After a time with nobody looking, enough for a small project to be fresh in the first answer."""


class StatusCache:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        self._folder = progress_file.folder_of(service.settings)
        self._report: Document = to_builtins(NO_NODES)
        self._nodes = Raw(b"[]")
        self._error: Document | None = None
        self._version = ""
        self._runs: dict[str, Document] = {}
        self._signs: object = None  # of the files, from before the last refresh began
        self._looked_at = self._stale_at = self._rested_at = 0.0
        self._keeper: asyncio.Task[None] | None = None
        self._checked = asyncio.Event()

    async def state(self) -> tuple[bytes, str]:
        """As JSON, with its ETag."""
        await self._look()
        self._read_beacons()
        service = self._service
        if service.options.read_only:
            service.queue.observe()
        body = json.encode(
            {
                "version": self._version,
                "project": os.fsencode(os.path.basename(self._settings.root)).decode(errors="replace"),
                "env": self._settings.env,
                "read_only": service.options.read_only,
                "queue_paused": service.queue.paused_at is not None,
                "error": self._error,
                "load_errors": self._report["load_errors"],
                "nodes": self._nodes,
                "groups": self._report["groups"],
                "live": list(self._runs.values()),
            }
        )
        return body, f'"{sha256(body).hexdigest()[:24]}"'

    async def node(self, node_id: str) -> Document:
        await self._look()
        if node_id not in self._report["details"]:
            raise NotFound(f"there is no node {node_id!r}", "Give an id from GET /state.")
        return dict(self._report["details"][node_id])

    async def _look(self) -> None:
        self._looked_at = time.monotonic()
        if not self._keeper or self._keeper.done():
            self._checked.clear()
            self._keeper = asyncio.create_task(self._keep_fresh())
        elif self._version:
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._checked.wait(), _WAKING_SECONDS if self._version else None)

    async def _keep_fresh(self) -> None:
        try:
            while True:
                began = time.monotonic()
                files = await asyncio.to_thread(self._signs_now)
                pause = max(_CHECK_SECONDS, _REST * (time.monotonic() - began))
                going = self._read_beacons()
                signs = files, going, len(self._runs)
                changed = signs != self._signs or began > self._stale_at
                if changed and (not going or len(going) < len(self._runs) or began > self._rested_at):
                    self._signs = files, going, len(going)
                    await self._refresh(ended=self._runs.keys() - going)
                self._checked.set()
                await asyncio.sleep(pause)
                if time.monotonic() > self._looked_at + _LOOKING_SECONDS:
                    return
        finally:
            self._checked.set()

    async def _refresh(self, ended: set[str]) -> None:
        """After an error the last nodes stay, so that a slip in an editor does not blank the page."""
        began, good_for = time.monotonic(), _OLDEST_SECONDS
        try:
            self._report = await self._service.execute(Overview(files=self._service.options.files))
            self._nodes, self._error = Raw(json.encode(self._report["nodes"])), None
        except BarcaError as error:
            self._error, good_for = error.envelope(), _RETRY_SECONDS
        for run_id in ended:
            self._runs.pop(run_id, None)
        now = time.monotonic()
        self._version = os.urandom(6).hex()
        self._stale_at, self._rested_at = now + good_for, now + _REST * (now - began)

    def _read_beacons(self) -> set[str]:
        """The runs that are going. One that has ended stays until the nodes have its results."""
        found = progress_file.read_progress_files(self._folder)
        for run_id, run in self._runs.items():
            run["ended"] = run_id not in found
        self._runs |= {run_id: run | {"ended": False} for run_id, run in found.items() if run}
        return self._runs.keys() & found

    def _signs_now(self) -> object:
        settings, sources = self._settings, []
        with suppress(OSError):  # on a disk that is read-only, no run is going either
            os.mkdir(self._folder)
        with suppress(BarcaError, OSError):
            files = [os.path.join(settings.root, file) for file in self._service.options.files]
            sources = list(find_files(settings, files))
        own = ["barca.toml", f"{settings.state_folder}/ledger/data.mdb"]
        items = {*((FILE, name) for name in (*own, *sources)), *map(tuple, self._report["watched"])}
        fingerprints = Fingerprints(settings.root, settings.environ, lambda _: None)
        return {item: fingerprints.state(*item) for item in items}
