"""What a server asks on its own behalf, since it opens no ledger itself."""

import time

from barca.commands.base import Command, CommandContext, ProjectCommand
from barca.commands.reports.wording import Document
from barca.errors import NotFound
from barca.planner.cache_reader import Need
from barca.planner.scope import Request, Scope
from barca.runtime.attempts import RunAttempt, earlier_attempt
from barca.runtime.backups import back_up_now_if_due
from barca.store import artifacts
from barca.store.eviction import meter
from barca.store.ledger.runs import Run


class CheckRun(ProjectCommand[Document], frozen=True, kw_only=True):
    """Refuses what a run would refuse before it looks at any key, and names the targets' nodes."""

    request: Request

    def execute(self, context: CommandContext) -> Document:
        with context.project(self.files) as project:
            scope = Scope(project.graph, self.request, project.cache.has_result)
        return {"nodes": [node.id for node in scope.targets.values()]}


class CloseRun(Command[Document], frozen=True, kw_only=True):
    """Records the end of a run that could not record it: one that never started, or was stopped.

    With no `status`, one that had begun keeps what the ledger says of it.
    """

    ticket: RunAttempt
    request: Request
    error: str
    status: str | None = None

    def execute(self, context: CommandContext) -> Document:
        with context.ledger() as ledger:
            now = time.time()
            if run := earlier_attempt(ledger, self.ticket.run_id):
                ledger.resume(run)
            else:
                target = ",".join(self.request.targets) or None
                job = self.ticket.schedule_id or target or "all"
                run = Run(
                    run_id="", command=self.request.command, target=target, job=job, files=[], started=now
                )
                run.status = "error"
                self.ticket.stamp(run)
                ledger.begin(run)
            run.status, run.error, run.finished = self.status or run.status, self.error, run.finished or now
            with ledger.writing() as transaction:
                ledger.commit(transaction)
        return {"status": run.status}


class Fetch(Command[Document], frozen=True, kw_only=True):
    """Makes sure that the artifact of one of these nodes is on this machine, and whole."""

    nodes: list[str]
    path: str
    key: str = ""

    def execute(self, context: CommandContext) -> Document:
        settings = context.settings
        with context.ledger() as ledger:
            ids = (each for node in reversed(self.nodes) for _, each in ledger.candidates(node, self.key))
            recorded = (ledger.record(each).artifact for each in ids)
            artifact = next((each for each in recorded if each.path == self.path), None)
            if artifact and settings.remote and not artifacts.intact(settings.root, artifact, thorough=True):
                from barca.store.remote.read_through import ReadThrough

                ReadThrough(settings, ledger).recover([(artifact, Need.WHOLE)])
            if not (artifact and artifacts.intact(settings.root, artifact, thorough=True)):
                raise NotFound(f"{self.path} has been evicted or changed", "Run the command again.")
        return {}


class Maintenance(Command[Document], frozen=True, kw_only=True):
    """What a command does as it ends, for a server that may go long without one."""

    last: bool = False

    def execute(self, context: CommandContext) -> Document:
        from barca.commands.gc import collect

        settings = context.settings
        with context.ledger() as ledger:
            if not ledger.exists:
                return {"size_bytes": 0, "limit_bytes": settings.max_size.bytes_at(settings.root)}
            back_up_now_if_due(settings, ledger, context.observer, self.last)
            limit = settings.max_size.bytes_at(ledger.folder)
            reading = meter.read(settings.root, settings.state_folder, ledger)
            size = reading.size
            over = limit is not None and size > limit and not reading.is_stuck(limit, settings.max_size.text)
            if over and not self.last:
                size = collect(
                    settings, ledger, settings.max_size, False, False, context.observer
                ).after_bytes
        return {"size_bytes": size, "limit_bytes": limit}
