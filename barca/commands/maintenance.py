"""The commands that a server executes for its own purposes, since its process opens no ledger."""

import time

from msgspec import Struct

from barca.commands.alerts import send_alerts
from barca.commands.base import Command, CommandContext, ProjectCommand
from barca.errors import NotFound
from barca.planner.cache_reader import FetchMode
from barca.planner.scope import Request, Scope
from barca.runtime.attempts import RunAttempt, earlier_attempt
from barca.runtime.project import open_ledger
from barca.runtime.run import request_text
from barca.store import artifacts, disk_usage
from barca.store.backups.automatic import back_up_now_if_due
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run


class CheckRun(ProjectCommand[list[str]], frozen=True, kw_only=True):
    """Check a run's request before it is queued, and return the ids of its targets. It looks at no key."""

    request: Request

    def execute(self, context: CommandContext) -> list[str]:
        with context.project(self.files, self.request.params) as project:
            scope = Scope(project.graph, self.request, project.cache.has_result)
        return [node.id for node in scope.targets.values()]


class CloseRun(Command[str], frozen=True, kw_only=True):
    """Record the end of a run that could not do so itself, because it never started or was stopped.

    With no `status`, a run that had begun keeps the one in the ledger. Returns the final status.
    """

    attempt: RunAttempt
    request: Request
    files: list[str]
    job: str
    error: str
    status: str | None = None

    def execute(self, context: CommandContext) -> str:
        with open_ledger(context.settings) as ledger:
            run = self.apply(ledger)
            with ledger.writing() as transaction:
                ledger.commit(transaction)
            context.export_and_back_up(ledger)
        return run.status

    def apply(self, ledger: Ledger) -> Run:
        """Make the run the ledger's current one and give it this end, which the next commit stores."""
        now, request = time.time(), self.request
        if run := earlier_attempt(ledger, self.attempt.run_id):
            ledger.resume(run)
        else:
            target = ",".join(request.targets) or None
            run = Run(run_id="", command=request.command, target=target, job=self.job, files=[], started=now)
            run.status, run.request = "error", request_text(request, self.files)
            self.attempt.stamp(run)
            ledger.begin(run)
        run.status, run.error, run.finished = self.status or run.status, self.error, run.finished or now
        return run


class SendAlerts(Command[None], frozen=True, kw_only=True):
    """Send the alerts of a run that has ended. `end` is used if the ledger has none, as on a full disk."""

    end: CloseRun

    def execute(self, context: CommandContext) -> None:
        with open_ledger(context.settings) as ledger:
            run = earlier_attempt(ledger, self.end.attempt.run_id)
            if not (run and run.finished):
                run = self.end.apply(ledger)
            elif run.has_failed:
                ledger.resume(run)  # so that its log can be added to
            send_alerts(context, ledger, run, self.end.files)
            context.export_and_back_up(ledger)


class Fetch(Command[None], frozen=True, kw_only=True):
    """Make sure that an artifact of one of these nodes is a file on this machine, and intact."""

    nodes: list[str]
    path: str
    key: str = ""

    def execute(self, context: CommandContext) -> None:
        settings = context.settings
        with context.ledger() as ledger:
            ids = (each for node in reversed(self.nodes) for _, each in ledger.candidates(node, self.key))
            recorded = (ledger.record(each).artifact for each in ids)
            artifact = next((each for each in recorded if each.path == self.path), None)
            if artifact and settings.remote and not artifacts.intact(settings.root, artifact, thorough=True):
                from barca.store.remote.read_through import ReadThrough

                ReadThrough(settings, ledger).recover([(artifact, FetchMode.WHOLE)], fetch=True)
            if not (artifact and artifacts.intact(settings.root, artifact, thorough=True)):
                raise NotFound(f"{self.path} has been evicted or changed", "Run the command again.")
            disk_usage.write_out(settings.root, [artifact])


class CacheSize(Struct):
    size_bytes: int | None = None
    limit_bytes: int | None = None


class Maintenance(Command[CacheSize], frozen=True, kw_only=True):
    """Take a backup and apply the size limit, as a run would, for a server that may go long without one."""

    last: bool = False  # the server is stopping

    def execute(self, context: CommandContext) -> CacheSize:
        from barca.commands.gc import collect

        settings = context.settings
        with context.ledger() as ledger:
            if not ledger.exists:
                return CacheSize(0, settings.max_size.bytes_at(settings.root))
            back_up_now_if_due(settings, ledger, context.observer.note, self.last)
            limit = settings.max_size.bytes_at(ledger.folder)
            reading = disk_usage.read(settings.root, settings.state_folder, ledger)
            size = reading.size
            over = limit is not None and size > limit and not reading.is_stuck(limit, settings.max_size.text)
            if over and not self.last:
                size = collect(
                    settings, ledger, settings.max_size, False, False, context.observer
                ).after_bytes
        return CacheSize(size, limit)
