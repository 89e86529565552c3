"""The parts of a running server, which its routes and background jobs share."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any

from barca.commands.maintenance import CacheSize, Maintenance
from barca.commands.report import Document
from barca.errors import BarcaError, UsageError, join_truncated, unexpected
from barca.server.capacity import Capacity
from barca.server.http_errors import HttpError
from barca.server.options import Options
from barca.server.queue import Queue
from barca.server.queue_store import QueueStore
from barca.server.runner_client import RunnerClient
from barca.server.scheduler.scheduler import Scheduler
from barca.server.scheduler.watch import watch
from barca.settings.config import Settings

MAINTENANCE_SECONDS = 60


class Service:
    def __init__(self, settings: Settings, options: Options, log: Callable[[str], None]) -> None:
        self.settings, self.options, self.log = settings, options, log
        self.started_at = time.time()
        folder = settings.state_path
        self.queue_store = QueueStore(f"{folder}/queue.db", options.read_only)
        # Each has a client of its own, so that slow requests delay neither a tick nor the end of a run.
        self.runners = RunnerClient(settings)
        total, source = options.capacity
        capacity = Capacity(total, source) if total else None
        self.queue = Queue(self.queue_store, RunnerClient(settings), folder, options.max_runs, capacity, log)
        self.scheduler = Scheduler(settings, options, RunnerClient(settings), self.queue, log)
        self.cache_size = CacheSize()
        self._jobs: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await self.scheduler.load()
        self.in_background(self.scheduler.run())  # it decides its first ticks before a resumed run can end
        if self.options.watch:
            self.in_background(watch(self.settings, self.options.files, self.scheduler.wake))
        if not self.options.read_only:
            self.queue.resume()
            self.in_background(self._maintain_forever())

    def in_background(self, job: Coroutine[Any, Any, None]) -> None:
        """Run a job until the server starts to drain."""
        task = asyncio.create_task(self._logging_errors(job))
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)

    def start_draining(self) -> None:
        self.queue.draining = True
        for job in self._jobs:
            job.cancel()

    def check_writable(self) -> None:
        if self.options.read_only:
            raise HttpError(403, "this server is read-only", "Use one started without --read-only.")

    def served_files(self, files: list[str]) -> list[str]:
        """Return the files that a request names, or all that are served. It cannot name any outside those."""
        root = self.settings.root
        served = [os.path.realpath(os.path.join(root, each)) for each in self.options.files or ["."]]
        for file in files:
            path = "" if "\0" in file else os.path.realpath(os.path.join(root, file))
            if not any(f"{path}/".startswith(f"{each.rstrip('/')}/") for each in served):
                raise UsageError(
                    f"{file!r} is not among the server's files",
                    f"Leave it out, or name one in: {join_truncated(self.options.files or ['its project'])}.",
                )
        return files or self.options.files

    async def maintain(self, last: bool = False) -> None:
        """Take a backup and apply the size limit. `last` says that the server is stopping."""

        def log_notes(events: list[Document]) -> None:
            for event in events:
                self.log(event["line"].removeprefix("[barca] "))

        try:
            self.cache_size = await self.runners.execute(Maintenance(last=last), log_notes)
        except BarcaError as error:
            self.log(f"warning: cache eviction and backup failed: {error.message}")

    async def _maintain_forever(self) -> None:
        while True:
            await self.maintain()
            await asyncio.sleep(MAINTENANCE_SECONDS)

    async def _logging_errors(self, job: Coroutine[Any, Any, None]) -> None:
        try:
            await job
        except Exception:
            self.log(f"warning: {unexpected().message}")
