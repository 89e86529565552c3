"""A running server's parts, which its routes and background jobs share."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import Struct

from barca.commands.maintenance import Maintenance
from barca.commands.reports.wording import Document
from barca.errors import BarcaError, UsageError, join_truncated, unexpected
from barca.planner.declarations.cron import Zone
from barca.server.capacity import Capacity
from barca.server.queue import Queue
from barca.server.queue_store import QueueStore
from barca.server.refusals import Refusal
from barca.server.runner_client import RunnerClient
from barca.server.scheduler.scheduler import Scheduler
from barca.server.watching import watch
from barca.settings.config import Settings

UPKEEP_SECONDS = 60


class Options(Struct, frozen=True, kw_only=True):
    """The flags of `barca serve`, each already weighed against `barca.toml`."""

    host: str
    port: int
    files: list[str]  # relative to the project root
    read_only: bool
    drain_timeout: float
    max_runs: int
    run_timeout: tuple[float, str]  # and the setting that it came from
    capacity: tuple[int | None, str]
    schedule: bool
    watch: bool
    zone: Zone


class Service:
    def __init__(self, settings: Settings, options: Options, say: Callable[[str], None]) -> None:
        self.settings, self.options, self.say = settings, options, say
        self.started_at = time.time()
        folder = settings.state_path
        self.book = QueueStore(f"{folder}/queue.db", options.read_only)
        # An asker each, so that slow requests hold up neither a tick nor the end of a run.
        self.execute = RunnerClient(settings).execute
        self.queue = Queue(self.book, RunnerClient(settings), folder, options.max_runs, say)
        if total := options.capacity[0]:
            self.queue.capacity = Capacity(total, options.capacity[1])
        self.scheduler = Scheduler(settings, options, RunnerClient(settings), self.queue, say)
        self.cache: Document = {"size_bytes": None, "limit_bytes": None}
        self._jobs: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await self.scheduler.load()
        self.in_background(self.scheduler.run())  # its first turn comes before a resumed run can end
        if self.options.watch:
            self.in_background(watch(self.settings, self.options.files, self.scheduler.look_again))
        if not self.options.read_only:
            self.queue.resume()
            self.in_background(self._keep_up())

    def in_background(self, job: Coroutine[Any, Any, None]) -> None:
        """It is cancelled when the server starts to drain."""
        task = asyncio.create_task(self._guarded(job))
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)

    def start_draining(self) -> None:
        self.queue.draining = True
        for job in self._jobs:
            job.cancel()

    def check_writable(self) -> None:
        if self.options.read_only:
            raise Refusal(403, "this server is read-only", "Use one started without --read-only.")

    def deployed(self, files: list[str]) -> list[str]:
        """The files that a request is about. It cannot name any that the server does not serve."""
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

    async def upkeep(self, last: bool = False) -> None:
        def hear(events: list[Document]) -> None:
            for event in events:
                self.say(event["line"].removeprefix("[barca] "))

        try:
            self.cache = await self.execute(Maintenance(last=last), hear)
        except BarcaError as error:
            self.say(f"warning: the size limit and the backup were not seen to: {error.message}")

    async def _keep_up(self) -> None:
        while True:
            await self.upkeep()
            await asyncio.sleep(UPKEEP_SECONDS)

    async def _guarded(self, job: Coroutine[Any, Any, None]) -> None:
        try:
            await job
        except Exception:
            self.say(f"warning: {unexpected().message}")
